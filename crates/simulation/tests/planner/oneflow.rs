//! A model of OneFlow, with the states that block scaling, and of the pace at which the controller reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::{Moment, PoolName, Time, VmId, VmState};
use oneburst_onegate::ServiceState;
use oneburst_onegate::oneflow::{Role, Service};
use oneburst_planner::{Action, Outcome, Plan, Snapshot};
use oneburst_simulation::cloud::{Cloud, Fault, Provider, SERVICE};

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
    inspect: BTreeSet<VmId>,
    newest_vm: Option<VmId>,
    hurried_until: Time,
    last_read: Option<Service>,
}

impl OneFlow {
    pub fn new(config: &Config) -> Self {
        Self {
            roles: config.pools.keys().cloned().collect(),
            phase: ServiceState::Running,
            warnings: BTreeSet::new(),
            role_left_out: None,
            inspect: BTreeSet::new(),
            newest_vm: None,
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

    fn hurry(&mut self, now: Time) {
        self.hurried_until = now + HURRY;
    }

    /// The service as OneGate lists it, with no VM's own record.
    fn service(&self, cloud: &Cloud, now: Time) -> Service {
        let role = |pool: &PoolName| {
            let vms: Vec<_> = cloud.vms.iter().filter(|(_, vm)| vm.pool == *pool).map(|(id, _)| *id).collect();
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

impl Provider for OneFlow {
    /// Changes the service's state as its VMs have changed theirs.
    fn follow(&mut self, cloud: &mut Cloud, now: Time) {
        let vms = &mut cloud.vms;
        let newest = vms.keys().next_back().copied();
        if newest > self.newest_vm {
            self.newest_vm = newest;
            self.phase = ServiceState::Scaling;
        }
        for vm in vms.values() {
            match (vm.state, self.phase) {
                (VmState::Running, _) if vm.is_state_new && vm.guest.booted_at == now => {
                    self.warnings.remove(&vm.pool);
                }
                (VmState::BootFailure, ServiceState::Scaling) if now.since(vm.since) > FAILED_BOOT_WINDOW => {
                    self.phase = ServiceState::FailedScaling;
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

    /// At rest the service is listed seldom, and only the records of the VMs that the planner asks for are read.
    fn read(&mut self, cloud: &Cloud, snapshot: &mut Snapshot, now: Time) {
        let is_down = cloud.is_down(&None);
        let is_garbled = cloud.has(Fault::ListingGarbled);
        let mut known = self.last_read.take().filter(|_| snapshot.cloud.is_some());
        let is_at_rest = |known: &Service| {
            known.state == ServiceState::Running
                && known.complete
                && Moment(now.0).since(known.read_at) < LISTING_INTERVAL_AT_REST
        };
        let is_listed = !known.as_ref().is_some_and(is_at_rest) || now <= self.hurried_until || snapshot.cloud_failed;
        if is_listed {
            snapshot.cloud_failed = is_down;
        }
        if is_down || (!is_listed && self.inspect.is_empty()) {
            self.last_read = known;
            return;
        }
        if is_listed {
            let mut service = self.service(cloud, now);
            if is_garbled {
                service.complete = false;
                service.roles.values_mut().for_each(|role| role.vms.truncate(role.vms.len() / 2));
            }
            if let Some(role) = self.role_left_out.take() {
                service.roles.remove(role.as_str());
            }
            if known.as_ref().is_none_or(|known| (known.state, &known.roles) != (service.state, &service.roles)) {
                self.hurry(now);
            }
            service.details = known.map(|known| known.details).unwrap_or_default();
            service.details.retain(|id, _| cloud.vms.contains_key(id));
            known = Some(service);
        }
        let Some(mut service) = known else { return };
        let inspect = std::mem::take(&mut self.inspect);
        for (id, vm) in
            cloud.vms.iter().filter(|(id, _)| service.state != ServiceState::Running || inspect.contains(id))
        {
            service.details.insert(*id, cloud.detail(vm, now));
        }
        snapshot.cloud = Some(service.listing());
        self.last_read = Some(service);
    }

    fn note_plan(&mut self, plan: &Plan, now: Time) {
        self.inspect.clone_from(&plan.inspect);
        if plan.read_cloud_soon {
            self.hurry(now);
        }
    }

    fn send(&mut self, cloud: &mut Cloud, action: &Action, now: Time) -> Outcome {
        self.hurry(now);
        let Action::Grow { pool, from, to, .. } = action else { return cloud.act(action, now) };
        if !self.service(cloud, now).takes_scale(pool.as_str(), *from, *to) {
            return Outcome::Skipped("the service has changed since the plan was made".into());
        }
        let outcome = cloud.grow(pool, &None, to - from, now);
        match outcome {
            Outcome::Done | Outcome::Unknown(_) => self.phase = ServiceState::Scaling,
            Outcome::Failed(_) => self.phase = ServiceState::FailedScaling,
            Outcome::Skipped(_) => {}
        }
        outcome
    }
}
