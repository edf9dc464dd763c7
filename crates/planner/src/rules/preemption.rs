//! Has a pool grow before a job is preempted.
//!
//! Slurm preempts as soon as an urgent job finds no free node, and knows nothing of VMs to come. So a partition's
//! `PreemptMode` is switched off while its pools can grow, and on again as soon as VMs cannot help an urgent job:
//! it can get none, or it needs a licence, a named node or a reservation that one of the partition's jobs has.

use std::collections::{BTreeMap, HashMap};

use oneburst_model::Moment;
use oneburst_model::cloud::Intake;
use oneburst_slurm::{Job, JobId, JobState, Partition, Request};

use crate::action::Action;
use crate::demand::{Demand, Wait};
use crate::draft::Draft;
use crate::memory::Memory;
use crate::view::{Phase, PoolView, SubpoolView, View};

pub(crate) fn prefer_growing(view: &View, preemptible: &BTreeMap<String, String>, demand: &Demand, draft: &mut Draft) {
    let earlier_claims = std::mem::take(&mut draft.memory.licence_claims);
    for partition in &view.queue.partitions {
        let Some(mode) = preemptible.get(&partition.name) else { continue };
        let contest = Contest::in_partition(view, partition, demand);
        let claim = contest.claim_on_licences(view, &earlier_claims);
        if let Some(job) = claim {
            draft.memory.licence_claims.insert(job, earlier_claims.get(&job).copied().unwrap_or(view.now));
        }
        let reason = reason_not_to_grow(view, partition, &draft.memory)
            .or(claim.map(|_| "a job of a higher tier needs a licence that one of its jobs has"))
            .or_else(|| contest.reason_that_vms_cannot_help());
        let (mode, reason) = match (reason, partition.is_preemptible) {
            (Some(reason), false) => (mode.as_str(), reason),
            (None, true) => ("off", "its pools can grow instead"),
            _ => continue,
        };
        draft.step(Action::SetPreemptMode { partition: partition.name.clone(), mode: mode.to_owned() }, reason);
    }
}

fn reason_not_to_grow(view: &View, partition: &Partition, memory: &Memory) -> Option<&'static str> {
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
    } else {
        (!is_open || !view.pools.iter().any(can_grow)).then_some("its pools cannot grow now")
    }
}

/// A partition's running jobs, and the waiting jobs that could preempt them.
struct Contest<'a> {
    running: Vec<&'a Job>,
    /// Each with what it waits for, in order of priority.
    urgent: Vec<(&'a Job, &'a Wait)>,
}

impl<'a> Contest<'a> {
    fn in_partition(view: &View<'a>, partition: &Partition, demand: &'a Demand) -> Self {
        let queue = view.queue;
        let higher: Vec<_> = queue.partitions.iter().filter(|it| it.priority_tier > partition.priority_tier).collect();
        let is_urgent = |job: &&Job| higher.iter().any(|higher| job.request.partitions.contains(&higher.name));
        let by_id: HashMap<_, _> = queue.jobs.iter().filter(is_urgent).map(|job| (job.id, job)).collect();
        let runs_there =
            |job: &&Job| job.state == JobState::Running && job.request.partitions.contains(&partition.name);
        Self {
            running: queue.jobs.iter().filter(runs_there).collect(),
            urgent: demand.waits.iter().filter_map(|(id, wait)| Some((*by_id.get(id)?, wait))).collect(),
        }
    }

    fn reason_that_vms_cannot_help(&self) -> Option<&'static str> {
        self.urgent.iter().find_map(|(job, wait)| {
            let Request { required_nodes, reservation, .. } = &*job.request;
            let has_a_named_node = |other: &&Job| other.nodes.iter().any(|node| required_nodes.contains(node));
            match wait {
                Wait::Full { .. } => Some("a job of a higher tier cannot get VMs"),
                Wait::NamedNodes | Wait::Starting | Wait::Stalled(_)
                    if !required_nodes.is_empty() && self.running.iter().any(has_a_named_node) =>
                {
                    Some("a job of a higher tier names a node that one of its jobs has")
                }
                Wait::Reservation(..) if self.running.iter().any(|other| other.request.reservation == *reservation) => {
                    Some("a job of a higher tier waits for room in a reservation that one of its jobs is in")
                }
                _ => None,
            }
        })
    }

    /// The first urgent job that lacks licences, and would have them if the running jobs were preempted. One with an
    /// `earlier` claim may be waiting for VMs by now.
    fn claim_on_licences(&self, view: &View, earlier: &BTreeMap<JobId, Moment>) -> Option<JobId> {
        if !view.queue.scheduling.reclaims_licences {
            return None;
        }
        let mut held: HashMap<&str, u32> = HashMap::new();
        for (name, count) in self.running.iter().flat_map(|job| &job.request.licences) {
            *held.entry(name).or_default() += count;
        }
        let free = |request: &Request, name: &str| {
            let licence = view.queue.licences.iter().find(|licence| licence.name == name);
            licence.map_or(0, |it| it.free.saturating_sub(if request.reservation.is_some() { 0 } else { it.reserved }))
        };
        let has_enough = |request: &Request, more: &HashMap<&str, u32>| {
            let is_enough = |(name, count): &(String, u32)| {
                free(request, name) + more.get(name.as_str()).copied().unwrap_or(0) >= *count
            };
            let mut licences = request.licences.iter();
            if request.any_licence { licences.any(is_enough) } else { licences.all(is_enough) }
        };
        let claims = |(job, wait): &&(&Job, &Wait)| {
            let is_eligible = matches!(wait, Wait::Licence(_)) || (earlier.contains_key(&job.id) && job.priority > 0);
            is_eligible && !has_enough(&job.request, &HashMap::new()) && has_enough(&job.request, &held)
        };
        self.urgent.iter().find(claims).map(|(job, _)| job.id)
    }
}
