//! Gives the VMs that wait for a host more time for as long as the scheduler's queue moves.
//!
//! A stock scheduler places one VM on a host in each round, and begins the next round when that VM runs. So with a slow
//! copy of the disk, the last VM of a request can wait many times `boot_timeout` in a cloud that has room for them all.

use std::collections::BTreeMap;

use oneburst_model::VmState;
use oneburst_model::cloud::Placement;

use crate::memory::Memory;
use crate::view::{Phase, View, Worker};

pub(crate) fn note_moving_queues(view: &View, memory: &mut Memory) {
    let is_moving = |worker: &&Worker| {
        let stage = memory.vms.get(&worker.id).and_then(|vm| vm.boot_stage);
        let has_just_advanced = stage.is_some_and(|(_, at)| at == view.now);
        worker.phase == Phase::Starting && (worker.state() == Some(VmState::Booting) || has_just_advanced)
    };
    // The scheduler goes by id. A VM that later ones overtake does not fit, and gains nothing from their progress.
    let mut oldest_moving = BTreeMap::new();
    for worker in view.workers().filter(is_moving) {
        let oldest = oldest_moving.entry(worker.cloud).or_insert(u32::MAX);
        *oldest = worker.cloud_id().min(*oldest);
    }
    for worker in view.workers() {
        let may_be_in_line = matches!(worker.placement(), Some(Placement::Queued | Placement::Unexplained));
        if may_be_in_line && oldest_moving.get(&worker.cloud).is_some_and(|oldest| *oldest < worker.cloud_id()) {
            memory.vm(worker.id).note_progress(view.now);
        }
    }
}
