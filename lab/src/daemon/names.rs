//! What a VM is called, and which VM a name means.

use anyhow::{Context, Result};
use oneburst_emulator::VmInfo;
use oneburst_model::{CONTROLLER_ROLE, VmId, VmState};

const CONTROLLER_HOST: &str = "slurm-one-controller";

/// VMs' ids repeat between clouds, so the lab adds this for each cloud before a VM's own.
const IDS_OF_A_CLOUD: u32 = 100_000;

pub fn lab_id(nth: usize, id: VmId) -> VmId {
    VmId(nth as u32 * IDS_OF_A_CLOUD + id.0)
}

/// Which cloud a VM is in, and its id there.
pub fn place_of(id: VmId) -> (usize, VmId) {
    ((id.0 / IDS_OF_A_CLOUD) as usize, VmId(id.0 % IDS_OF_A_CLOUD))
}

/// The name that the VM's agent will give it.
pub fn host_name(role: &str, vm_name: &str, id: VmId) -> String {
    if role == CONTROLLER_ROLE {
        CONTROLLER_HOST.to_owned()
    } else {
        oneburst_model::host_name(vm_name).unwrap_or_else(|| format!("{role}-{id}"))
    }
}

/// Host names can come round again, so a live VM goes before a dead one, and a newer before an older.
pub fn find<'a>(vms: &'a [VmInfo], typed: &str) -> Result<&'a VmInfo> {
    let is_meant = |vm: &&VmInfo| match typed.parse::<VmId>() {
        Ok(id) => vm.id == id,
        Err(_) if typed == CONTROLLER_ROLE => vm.role == CONTROLLER_ROLE,
        Err(_) => host_name(&vm.role, &vm.name, vm.id) == typed,
    };
    let found = vms.iter().filter(is_meant).max_by_key(|vm| (vm.state != VmState::Done, vm.id));
    found.with_context(|| format!("there is no VM {typed:?}: give `controller`, or an id or host name from `vms`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vm(id: u32, role: &str, name: &str, state: VmState) -> VmInfo {
        VmInfo {
            created: Default::default(),
            ended: None,
            id: VmId(id),
            service: None,
            role: role.to_owned(),
            name: name.to_owned(),
            first_name: name.to_owned(),
            images: Vec::new(),
            address: [10, 77, 0, 2].into(),
            size: Default::default(),
            state,
            state_name: String::new(),
            attributes: Default::default(),
        }
    }

    #[test]
    fn a_vm_is_found_by_role_id_or_host_name_and_the_live_one_wins() {
        let vms = [
            vm(1, "controller", "controller_0_(service_1)", VmState::Running),
            vm(2, "worker", "worker_0_(service_1)", VmState::Done),
            vm(3, "worker", "twin", VmState::Running),
            vm(4, "worker", "twin", VmState::Done),
            vm(5, "gpu", "()", VmState::Running),
        ];
        let cases = [
            ("controller", 1),
            ("slurm-one-controller", 1),
            ("worker-0--service-1", 2),
            ("twin", 3),
            ("4", 4),
            ("gpu-5", 5),
        ];
        for (typed, id) in cases {
            assert_eq!(find(&vms, typed).unwrap().id, VmId(id), "{typed}");
        }
        assert!(find(&vms, "worker").is_err());
    }
}
