//! Reads OneGate into the planner's terms.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use oneburst_appliance::{printable, record};
use oneburst_cluster::CONTROLLER_ROLE;
use oneburst_onegate::{Client, Result, Service, Vm, VmId, VmState, plain_message};
use oneburst_slurm::WORKER_PORT;
use tokio::net::TcpStream;

use crate::snapshot::{Cloud, Detail, Role};
use crate::time::Time;

/// Long enough for one lost packet to be sent again.
const GUEST_PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone)]
pub struct CloudReader {
    gate: Client,
}

impl CloudReader {
    /// The next reading is its own retry.
    pub fn new(gate: &Client) -> Self {
        Self { gate: gate.with_patience(Duration::from_secs(10), 0) }
    }

    /// Which VMs there are, and nothing about any of them.
    pub async fn listing(&self) -> Result<Cloud> {
        let read_at = Time::now();
        Ok(self.to_cloud(&self.gate.service().await?, read_at))
    }

    /// The listing with every VM's details. It is costly.
    pub async fn everything(&self) -> Result<Cloud> {
        let read_at = Time::now();
        let service = self.gate.service_extended().await?;
        let vms = service.roles.iter().flat_map(|role| &role.members).filter_map(|member| member.vm.as_ref());
        let details = join_all(vms.map(async |vm| (vm.id, detail(vm, read_at).await))).await;
        Ok(Cloud { details: details.into_iter().collect(), ..self.to_cloud(&service, read_at) })
    }

    /// `None` if nothing was learned.
    pub async fn detail(&self, id: VmId) -> Option<(VmId, Detail)> {
        let read_at = Time::now();
        match self.gate.vm(id).await {
            Ok(vm) => Some((id, detail(&vm, read_at).await)),
            // The listing will show that, and unlike this answer it can be taken back.
            Err(error) => {
                tracing::debug!("{error}");
                None
            }
        }
    }

    fn to_cloud(&self, service: &Service, read_at: Time) -> Cloud {
        let (mut roles, mut unfit_roles) = (BTreeMap::new(), Vec::new());
        for role in service.roles.iter().filter(|role| !role.name.eq_ignore_ascii_case(CONTROLLER_ROLE)) {
            let vms = role.members.iter().map(|member| member.id).filter(|id| *id != self.gate.vm_id()).collect();
            match role.name.parse() {
                Ok(pool) => drop(roles.insert(pool, Role { state: role.state, cardinality: role.cardinality, vms })),
                Err(error) => unfit_roles.push(format!("the role {error}")),
            }
        }
        // A listing without the VM that asked for it cannot be a true one.
        let lists_us = service.roles.iter().flat_map(|role| &role.members).any(|member| member.id == self.gate.vm_id());
        let complete = lists_us && service.roles.iter().all(|role| role.unreadable == 0);
        Cloud {
            read_at,
            service: service.id,
            state: service.state,
            complete,
            roles,
            unfit_roles,
            details: BTreeMap::new(),
        }
    }
}

async fn detail(vm: &Vm, read_at: Time) -> Detail {
    let note = match vm.state {
        VmState::Pending => vm.scheduler_message().map(plain_message),
        VmState::BootFailure => vm.attribute("ERROR").map(plain_message),
        _ => vm.attribute(record::PROBLEM).map(str::to_owned),
    };
    Detail {
        read_at,
        state: vm.state,
        ready: vm.is_ready(),
        guest_answers: matches!(vm.state, VmState::Lost | VmState::BootFailure) && slurmd_answers(vm).await,
        // Any VM of the service can write these. They are only ever shown, as one line of text.
        note: note.as_deref().map(printable),
    }
}

async fn slurmd_answers(vm: &Vm) -> bool {
    let connect = |address| tokio::time::timeout(GUEST_PATIENCE, TcpStream::connect((address, WORKER_PORT)));
    join_all(vm.addresses.iter().copied().map(connect)).await.iter().any(|outcome| matches!(outcome, Ok(Ok(_))))
}
