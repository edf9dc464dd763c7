//! Has a pool grow before a job is preempted.
//!
//! Slurm preempts as soon as an urgent job finds no free node, and knows nothing of VMs to come. So a partition's
//! `PreemptMode` is switched off while its pools can grow, and on again as soon as an urgent job cannot get VMs.

use std::collections::{BTreeMap, HashSet};

use oneburst_model::cloud::Intake;
use oneburst_slurm::Partition;

use crate::action::Action;
use crate::demand::{Demand, Wait};
use crate::draft::Draft;
use crate::memory::Memory;
use crate::view::{Phase, PoolView, SubpoolView, View};

pub(crate) fn prefer_growing(view: &View, preemptible: &BTreeMap<String, String>, demand: &Demand, draft: &mut Draft) {
    for partition in &view.queue.partitions {
        let Some(mode) = preemptible.get(&partition.name) else { continue };
        let (mode, reason) = match (reason_to_preempt(view, partition, demand, &draft.memory), partition.is_preemptible)
        {
            (Some(reason), false) => (mode.as_str(), reason),
            (None, true) => ("off", "its pools can grow instead"),
            _ => continue,
        };
        draft.step(Action::SetPreemptMode { partition: partition.name.clone(), mode: mode.to_owned() }, reason);
    }
}

fn reason_to_preempt(view: &View, partition: &Partition, demand: &Demand, memory: &Memory) -> Option<&'static str> {
    let is_open = view.listing_is_current && matches!(view.cloud.intake, Intake::Open { .. } | Intake::Busy { .. });
    let can_grow = |pool: &PoolView| {
        let is_booting = pool.workers.iter().any(|it| it.phase == Phase::Starting && it.is_cloud_readable);
        let gives =
            |it: &SubpoolView| memory.failure(&it.name).is_none() && (it.on_offer(memory, view.now) > 0 || is_booting);
        let gets_new_vms = (pool.room() > 0 || is_booting) && pool.subpools.iter().any(gives);
        pool.is_in(partition) && pool.is_scaling() && (gets_new_vms || pool.headroom() > pool.room())
    };
    if !view.config.grow_before_preempting {
        Some("grow_before_preempting is off")
    } else if !is_open || !view.pools.iter().any(can_grow) {
        Some("its pools cannot grow now")
    } else {
        is_urgent_job_stuck(view, partition, demand).then_some("a job of a higher tier cannot get VMs")
    }
}

fn is_urgent_job_stuck(view: &View, partition: &Partition, demand: &Demand) -> bool {
    let stuck: HashSet<_> = demand.waits.iter().filter(|it| matches!(it.1, Wait::Full { .. })).map(|it| it.0).collect();
    let higher: Vec<_> = view.queue.partitions.iter().filter(|it| it.priority_tier > partition.priority_tier).collect();
    let mut jobs = view.queue.jobs.iter().filter(|job| stuck.contains(&job.id));
    jobs.any(|job| higher.iter().any(|higher| job.request.partitions.contains(&higher.name)))
}
