//! A model of OneFlow, with the states that block scaling, and of the pace at which the controller reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::{Moment, PoolName, Time, VmId, VmState};
use oneburst_onegate::ServiceState;
use oneburst_onegate::oneflow::{Role, Service};
use oneburst_planner::Snapshot;

use super::{Cloud, Fault, Provider, SERVICE, Vms};

const FAILED_BOOT_WINDOW: Duration = Duration::from_secs(30);
const LISTING_INTERVAL_AT_REST: Duration = Duration::from_secs(21);
/// After a change or a request, the service is listed at every turn for this long.
const HURRY: Duration = Duration::from_secs(10);

pub struct OneFlow {
    /// The service's roles. At first they are the pools of the configuration.
    pub roles: BTreeSet<PoolName>,
    pub phase: ServiceState,
    pub warnings: BTreeSet<PoolName>,
    /// A role that the next listing lacks, although it claims to be complete.
    pub role_left_out: Option<PoolName>,
    /// The VMs whose own records the controller reads.
    pub(super) inspect: BTreeSet<VmId>,
    hurried_until: Time,
    last_read: Option<Service>,
}

impl OneFlow {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            roles: config.pools.keys().cloned().collect(),
            phase: ServiceState::Running,
            warnings: BTreeSet::new(),
            role_left_out: None,
            inspect: BTreeSet::new(),
            hurried_until: Time::default(),
            last_read: None,
        }
    }

    pub fn state(&self) -> ServiceState {
        if self.phase == ServiceState::Running && !self.warnings.is_empty() {
            ServiceState::Warning
        } else {
            self.phase
        }
    }

    pub fn hurry(&mut self, now: Time) {
        self.hurried_until = now + HURRY;
    }

    pub(super) fn begin_scaling(&mut self) {
        self.phase = ServiceState::Scaling;
    }

    pub(super) fn fail_scaling(&mut self) {
        self.phase = ServiceState::FailedScaling;
    }

    /// Changes the service's state as its VMs have changed theirs.
    pub(super) fn follow(&mut self, vms: &mut Vms, now: Time) {
        for vm in vms.values() {
            match (vm.state, self.phase) {
                (VmState::Running, _) if vm.is_state_new && vm.guest.booted_at == now => {
                    self.warnings.remove(&vm.pool);
                }
                (VmState::BootFailure, ServiceState::Scaling) if now.since(vm.since) > FAILED_BOOT_WINDOW => {
                    self.fail_scaling();
                }
                (VmState::BootFailure | VmState::PoweredOff | VmState::Lost, ServiceState::Running)
                    if vm.is_state_new =>
                {
                    self.warnings.insert(vm.pool.clone());
                }
                _ => {}
            }
        }
        if self.phase == ServiceState::Scaling && vms.values().all(|vm| vm.ready || vm.state == VmState::Done) {
            self.phase = ServiceState::Running;
        }
        if self.phase == ServiceState::Running {
            vms.retain(|_, vm| vm.state != VmState::Done);
        }
    }

    /// The service as OneGate lists it, with no VM's own record.
    pub(super) fn service(&self, vms: &Vms, now: Time) -> Service {
        let role = |pool: &PoolName| {
            let vms: Vec<_> = vms.iter().filter(|(_, vm)| vm.pool == *pool).map(|(id, _)| *id).collect();
            let state = if self.warnings.contains(pool) { ServiceState::Warning } else { self.phase };
            (pool.to_string(), Role { state, cardinality: vms.len() as u32, vms })
        };
        let roles = self.roles.iter().map(role).collect();
        Service {
            read_at: Moment(now.0),
            id: SERVICE,
            state: self.state(),
            complete: true,
            roles,
            details: BTreeMap::new(),
        }
    }
}

/// At rest the service is listed seldom, and only the records of the VMs that the planner asks for are read.
pub(super) fn read(cloud: &mut Cloud, snapshot: &mut Snapshot, now: Time) {
    let is_down = cloud.is_down(&None);
    let is_garbled = cloud.has(Fault::ListingGarbled);
    let Provider::OneFlow(oneflow) = &mut cloud.provider else { return };
    let mut known = oneflow.last_read.take().filter(|_| snapshot.cloud.is_some());
    let is_at_rest = |known: &Service| {
        known.state == ServiceState::Running
            && known.complete
            && Moment(now.0).since(known.read_at) < LISTING_INTERVAL_AT_REST
    };
    let is_listed = !known.as_ref().is_some_and(is_at_rest) || now <= oneflow.hurried_until || snapshot.cloud_failed;
    if is_listed {
        snapshot.cloud_failed = is_down;
    }
    if is_down || (!is_listed && oneflow.inspect.is_empty()) {
        oneflow.last_read = known;
        return;
    }
    if is_listed {
        let mut service = oneflow.service(&cloud.vms, now);
        if is_garbled {
            service.complete = false;
            service.roles.values_mut().for_each(|role| role.vms.truncate(role.vms.len() / 2));
        }
        if let Some(role) = oneflow.role_left_out.take() {
            service.roles.remove(role.as_str());
        }
        if known.as_ref().is_none_or(|known| (known.state, &known.roles) != (service.state, &service.roles)) {
            oneflow.hurry(now);
        }
        service.details = known.map(|known| known.details).unwrap_or_default();
        service.details.retain(|id, _| cloud.vms.contains_key(id));
        known = Some(service);
    }
    let Some(mut service) = known else { return };
    let inspect = std::mem::take(&mut oneflow.inspect);
    for (id, vm) in cloud.vms.iter().filter(|(id, _)| service.state != ServiceState::Running || inspect.contains(id)) {
        service.details.insert(*id, cloud.detail(vm, now));
    }
    snapshot.cloud = Some(service.listing());
    if let Provider::OneFlow(oneflow) = &mut cloud.provider {
        oneflow.last_read = Some(service);
    }
}
