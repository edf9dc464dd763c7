//! What the emulator is set up with: the cloud's settings, and the services to instantiate.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::time::Duration;

use oneburst_model::{ServiceId, VmId};
use oneburst_onegate::is_name_char;
use serde::{Deserialize, Serialize};

use super::Refusal;

#[derive(Clone, Debug)]
pub struct Settings {
    /// `ONEGATE_ENDPOINT` in every context: where the guests reach the router.
    pub endpoint: String,
    /// The addresses to lease.
    pub leases: RangeInclusive<Ipv4Addr>,
    pub mask: Ipv4Addr,
    pub gateway: Option<Ipv4Addr>,
    pub first_service_id: ServiceId,
    pub first_vm_id: VmId,
    /// Ids to skip, as if other users' VMs had them.
    pub taken_vm_ids: BTreeSet<VmId>,
    /// How long a scale call takes for each VM that it creates. Real servers take about 125 ms.
    pub creation_time: Duration,
    /// How many hosts there are. Each has room for any number of VMs, which go to the first that they allow.
    pub hosts: u32,
    /// How long a new VM is pending before the scheduler looks at it.
    pub scheduler_delay: Duration,
    /// Whether one VM is deployed at a time, as the stock scheduler does on one host. The next waits until it runs.
    pub is_scheduler_paced: bool,
    /// How long the copy of each VM's boot disk to its host takes.
    pub prolog_time: Duration,
    /// How long any other copy of a disk takes. A stock cloud takes about nine seconds.
    pub copy_time_per_gib: Duration,
    /// Whether the network has `METHOD=dhcp`, with which a guest need not have the address that oned has leased.
    pub uses_dhcp: bool,
    /// How long a guest has to shut down before its VM counts as running again.
    pub shutdown_timeout: Duration,
    /// How long a boot, a shutdown or a terminate takes to fail under a fault.
    pub failure_delay: Duration,
    /// How long OneFlow must hear nothing before it looks at the VMs that it waits for.
    pub wait_timeout: Duration,
    /// How often OneFlow restores `min_vms`.
    pub autoscaler_interval: Duration,
    /// How long `gate-slow` holds an answer.
    pub slow_delay: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            endpoint: "http://127.0.0.1:5030".into(),
            leases: Ipv4Addr::new(192, 0, 2, 2)..=Ipv4Addr::new(192, 0, 2, 254),
            mask: Ipv4Addr::new(255, 255, 255, 0),
            gateway: None,
            first_service_id: ServiceId(1),
            first_vm_id: VmId(1),
            taken_vm_ids: BTreeSet::new(),
            creation_time: Duration::from_millis(5),
            hosts: 2,
            scheduler_delay: Duration::ZERO,
            is_scheduler_paced: false,
            prolog_time: Duration::ZERO,
            copy_time_per_gib: Duration::from_millis(1),
            uses_dhcp: false,
            shutdown_timeout: Duration::from_secs(300),
            failure_delay: Duration::from_secs(2),
            wait_timeout: Duration::from_secs(30),
            autoscaler_interval: Duration::from_secs(90),
            slow_delay: Duration::from_secs(16),
        }
    }
}

/// A VM's virtual hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub cpus: u32,
    pub memory_mib: u64,
    pub gpus: u32,
}

impl Default for Size {
    fn default() -> Self {
        Self { cpus: 1, memory_mib: 1024, gpus: 0 }
    }
}

/// A service template with its inputs filled in. It holds passwords, and so has no `Debug`.
#[derive(Clone)]
pub struct ServiceSpec {
    pub name: String,
    /// `deployment: "straight"`. Without it `parents` are ignored.
    pub straight: bool,
    /// `ready_status_gate`: a VM is up when it has `READY=YES`, not when the hypervisor runs it.
    pub ready_gate: bool,
    /// Copied into the context of every VM.
    pub inputs: BTreeMap<String, String>,
    pub roles: Vec<RoleSpec>,
}

impl ServiceSpec {
    /// A service with straight deployment and the READY gate.
    pub fn new(name: &str, roles: Vec<RoleSpec>) -> Self {
        Self { name: name.into(), straight: true, ready_gate: true, inputs: BTreeMap::new(), roles }
    }

    pub(super) fn validate(&self) -> Result<(), Refusal> {
        let mut ordered = BTreeSet::new();
        for (index, role) in self.roles.iter().enumerate() {
            let problem = if role.name.is_empty() || !role.name.chars().all(is_name_char) {
                "has a name that is not letters, digits and `_`"
            } else if self.roles[..index].iter().any(|earlier| earlier.name == role.name) {
                "is defined twice"
            } else if role.min_vms.is_some_and(|min| role.cardinality < min) {
                "has a cardinality below its min_vms"
            } else if role.max_vms.is_some_and(|max| role.cardinality > max) {
                "has a cardinality above its max_vms"
            } else {
                continue;
            };
            return Err(Refusal::InvalidTemplate { role: role.name.clone(), problem });
        }
        while let Some(next) = self
            .roles
            .iter()
            .find(|role| !ordered.contains(&role.name) && role.parents.iter().all(|parent| ordered.contains(parent)))
        {
            ordered.insert(&next.name);
        }
        match self.roles.iter().find(|role| !ordered.contains(&role.name)) {
            Some(role) => Err(Refusal::InvalidTemplate {
                role: role.name.clone(),
                problem: "has a parent that does not exist or depends on it",
            }),
            None => Ok(()),
        }
    }
}

#[derive(Clone)]
pub struct RoleSpec {
    pub name: String,
    pub cardinality: u32,
    pub size: Size,
    /// Laid over the usual variables and the service's inputs. Unless `TOKEN` stays `YES`, a VM gets no token.
    pub context: BTreeMap<String, String>,
    /// What each VM's `USER_TEMPLATE` starts with, such as a preset `READY`.
    pub attributes: BTreeMap<String, String>,
    /// May use `$SERVICE_ID`, `$SERVICE_NAME`, `$ROLE_NAME` and `$VM_NUMBER`.
    pub name_template: String,
    pub parents: Vec<String>,
    pub cooldown: Duration,
    pub min_vms: Option<u32>,
    pub max_vms: Option<u32>,
    /// Why oned refuses to make a VM of it. OneFlow finds that out only when it tries.
    pub defect: Option<String>,
    /// The ids of its disks' images, the boot disk's first.
    pub images: Vec<u32>,
    /// The `TARGET` of each of those disks that has one.
    pub targets: Vec<Option<String>>,
    /// The size of each disk that is made for the VM, from no image.
    pub volatile_mib: Vec<u64>,
    /// The id of its last NIC's network. That matters only if it is a reservation.
    pub network: Option<u32>,
    /// The id of the user whose VMs these are. 0 is the administrator.
    pub owner: u32,
    /// The fields of its `BACKUP_CONFIG`.
    pub backup_config: BTreeMap<String, String>,
    /// The fields of each `SCHED_ACTION`. Only backups are carried out.
    pub scheduled_actions: Vec<BTreeMap<String, String>>,
}

impl RoleSpec {
    /// A role with OneFlow's defaults, which include a cooldown of five minutes.
    pub fn new(name: &str, cardinality: u32) -> Self {
        Self {
            name: name.into(),
            cardinality,
            size: Size::default(),
            context: BTreeMap::new(),
            attributes: BTreeMap::new(),
            name_template: "$ROLE_NAME_$VM_NUMBER_(service_$SERVICE_ID)".into(),
            parents: Vec::new(),
            cooldown: Duration::from_secs(300),
            min_vms: None,
            max_vms: None,
            defect: None,
            images: Vec::new(),
            targets: Vec::new(),
            volatile_mib: Vec::new(),
            network: None,
            owner: 0,
            backup_config: BTreeMap::new(),
            scheduled_actions: Vec::new(),
        }
    }
}
