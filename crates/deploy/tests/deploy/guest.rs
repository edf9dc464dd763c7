//! Stands in for the agents, as far as a workstation can tell. A disk's contents are one text.

use std::path::Path;

use oneburst_cluster::Config;
use oneburst_emulator::{Emulator, MemoryStorage, VmSpec, Volume};
use oneburst_model::encoding::{decode, encode};
use oneburst_model::persistent_state::{ANSWER, Answer, IN_USE_VARIABLE, STOP_VARIABLE};
use oneburst_model::rollout::{self, Rollout};
use oneburst_opennebula::direct::Deployment;

pub const FORMATTED: &str = "formatted";

/// The state disk and the home disk, as that VM reads them.
pub fn data_volumes(vm: &VmSpec) -> Vec<Volume> {
    vm.disks.iter().filter(|disk| disk.persistent_mib.is_some()).map(|disk| disk.volume(vm.id)).collect()
}

/// Formats blank disks if it may, and reports READY. Says whether it has.
pub fn start(emulator: &Emulator, storage: &MemoryStorage, vm: &VmSpec) -> bool {
    for volume in data_volumes(vm).into_iter().filter(|volume| storage.read(*volume).is_none()) {
        if vm.context.get(IN_USE_VARIABLE).is_some() {
            let refusal = Answer::Refused("a disk has held data and is blank".to_owned());
            emulator.set_attribute(vm.id, ANSWER, &encode(&refusal)).ok();
            return false;
        }
        storage.write(volume, FORMATTED);
    }
    emulator.set_attribute(vm.id, "READY", "YES").is_ok()
}

/// Refuses any file that has `MaxJobCount`, overrides `pools.worker.max`, passes every trial, and has no job to wait for.
pub fn follow_context(emulator: &Emulator, vm: &VmSpec) {
    let Ok(config) = Config::layered_with_text(vm.context.iter(), Path::new("config.toml"), None) else { return };
    let rollout = Rollout {
        change: vm.context.get(rollout::CHANGE_VARIABLE).unwrap_or_default().to_owned(),
        refusal: config.slurm.get("MaxJobCount").map(|_| "slurmctld does not start".to_owned()),
        local_keys: vec!["pools.worker.max".to_owned()],
        overridden_keys: None,
        has_replaced_root_keys: true,
    };
    emulator.set_attribute(vm.id, rollout::ATTRIBUTE, &encode(&rollout)).ok();
    let Some(deployment) = vm.context.get(Deployment::VARIABLE).and_then(decode::<Deployment>) else { return };
    let answer = match (vm.context.get(STOP_VARIABLE), deployment.upgrade) {
        (Some(order), _) => Answer::Stopping { order: order.to_owned(), running_jobs: 0, workers: 0 },
        (None, Some(upgrade)) if !upgrade.is_committed => Answer::TrialPassed,
        _ => Answer::Working,
    };
    emulator.set_attribute(vm.id, ANSWER, &encode(&answer)).ok();
}
