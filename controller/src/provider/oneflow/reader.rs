//! Reads the service and its VMs from OneGate.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_model::cloud::VmDetail;
use oneburst_model::{CONTROLLER_ROLE, Moment, VmId, VmState, printable, record};
use oneburst_onegate as onegate;
use oneburst_onegate::oneflow::{Role, Service};
use oneburst_onegate::{Client, Result, Vm, plain_message};

use crate::provider::placement;

const READ_LIMIT: Duration = Duration::from_secs(10);

pub struct Reader {
    /// Tries once, since the next reading is its own retry.
    gate: Client,
    retrying_gate: Client,
}

impl Reader {
    pub fn new(gate: &Client) -> Self {
        Self { gate: gate.with_patience(READ_LIMIT, 0), retrying_gate: gate.clone() }
    }

    /// Which VMs there are, and nothing about any of them.
    pub async fn service(&self) -> Result<Service> {
        let read_at = clock::steady();
        Ok(self.convert(&self.gate.service().await?, read_at))
    }

    pub async fn service_with_retries(&self) -> Result<Service> {
        let read_at = clock::steady();
        Ok(self.convert(&self.retrying_gate.service().await?, read_at))
    }

    /// Reads OneGate's extended view, which is costly.
    pub async fn service_with_details(&self) -> Result<Service> {
        let read_at = clock::steady();
        let service = self.gate.service_extended().await?;
        let vms = service.roles.iter().flat_map(|role| &role.members).filter_map(|member| member.vm.as_ref());
        let details = vms.map(|vm| (vm.id, detail(vm, read_at))).collect();
        Ok(Service { details, ..self.convert(&service, read_at) })
    }

    /// One VM's record, or `None` if it cannot be read.
    pub async fn detail(&self, id: VmId) -> Option<(VmId, VmDetail)> {
        let read_at = clock::steady();
        match self.gate.vm(id).await {
            Ok(vm) => Some((id, detail(&vm, read_at))),
            // If the VM has gone the listing will show that, and unlike this answer a listing can be taken back.
            Err(error) => {
                tracing::debug!("{error}");
                None
            }
        }
    }

    fn convert(&self, service: &onegate::Service, read_at: Moment) -> Service {
        let own_id = self.gate.vm_id();
        let convert_role = |role: &onegate::Role| {
            let vms = role.members.iter().map(|member| member.id).filter(|id| *id != own_id).collect();
            (role.name.clone(), Role { state: role.state, cardinality: role.cardinality, vms })
        };
        let roles = service.roles.iter().filter(|role| !role.name.eq_ignore_ascii_case(CONTROLLER_ROLE));
        // A listing without the VM that asked for it cannot be a true one.
        let lists_us = service.roles.iter().flat_map(|role| &role.members).any(|member| member.id == own_id);
        Service {
            read_at,
            id: service.id,
            state: service.state,
            complete: lists_us && service.roles.iter().all(|role| role.unreadable == 0),
            roles: roles.map(convert_role).collect(),
            details: BTreeMap::new(),
        }
    }
}

fn detail(vm: &Vm, read_at: Moment) -> VmDetail {
    let note = match vm.state {
        VmState::Pending => vm.scheduler_message().map(plain_message),
        VmState::BootFailure => vm.attribute("ERROR").map(plain_message),
        _ => vm.attribute(record::PROBLEM).map(str::to_owned),
    };
    VmDetail {
        read_at,
        state: vm.state,
        ready: vm.is_ready(),
        runs_worker_agent: [record::HARDWARE, record::PROBLEM].iter().any(|key| vm.attribute(key).is_some()),
        is_in_an_operation: vm.is_in_an_operation,
        // Any VM of the service can write a note. It is only ever shown, as one line of text.
        note: note.as_deref().map(printable),
        placement: placement(note.as_deref()),
        place: None,
        addresses: vm.addresses.clone(),
    }
}
