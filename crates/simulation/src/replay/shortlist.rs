//! Chooses the waiting jobs that the planner is shown.
//!
//! A plan takes time for each job in the queue, and a replay makes a few plans for each job. With the whole queue, a
//! replay on too few VMs would take time in the square of its jobs. But a waiting job changes a plan in only two ways:
//! it fits in what its pools have to spare, or it is the first that does not, and so keeps their idle VMs. The planner
//! is shown those jobs, and of the first kind only more than enough to fill the spare room.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_slurm::Resources;

use crate::World;
use crate::hardware::{Hardware, PoolHardware};
use crate::slurm::{BACKFILL_DEPTH, Need};
use crate::trace::TraceJob;

/// The jobs that are shown would fill the spare room this many times, since the planner may pass some over.
const MARGIN: f64 = 2.0;

pub(super) struct Shortlist {
    /// Each set of pools that some job can use, by their places in the hardware. Jobs with the same set form a class.
    classes: Vec<Vec<usize>>,
    /// For each job of the history, unless it is too large to be submitted.
    jobs: Vec<Option<Candidate>>,
}

struct Candidate {
    class: usize,
    need: Need,
    /// The CPUs that it keeps from other jobs, which may be more than it uses if it takes much memory, or GPUs.
    cpus_taken: f64,
    /// For how much of a VM's boot it runs, up to 1.
    share_of_a_boot: f64,
}

#[derive(Default)]
pub(super) struct Choice {
    /// The jobs' places in the queue.
    pub places: Vec<usize>,
    /// Whether one of them could get a new VM.
    pub may_grow: bool,
}

impl Shortlist {
    pub fn new(hardware: &Hardware, jobs: &[TraceJob], boot: Duration) -> Self {
        let mut classes = Vec::new();
        let mut known = BTreeMap::new();
        let candidate = |job: &TraceJob| {
            let pools = hardware.pools_for(job).ok()?;
            let need = hardware.need(job);
            let cpus_of_a_part = |pool: &PoolHardware| pool.fraction_taken_by(need.part) * f64::from(pool.shape.cpus());
            let fewest_cpus = pools.iter().map(|place| cpus_of_a_part(&hardware.pools[*place])).reduce(f64::min)?;
            let class = *known.entry(pools).or_insert_with_key(|pools| {
                classes.push(pools.clone());
                classes.len() - 1
            });
            let share_of_a_boot = (job.run_time.as_secs_f64().max(0.5) / boot.as_secs_f64()).min(1.0);
            Some(Candidate { class, need, cpus_taken: fewest_cpus * f64::from(need.parts), share_of_a_boot })
        };
        let jobs = jobs.iter().map(candidate).collect();
        Self { classes, jobs }
    }

    /// It looks no further down the queue than Slurm's scheduler does.
    pub fn choose(&self, world: &World) -> Choice {
        let mut choice = Choice::default();
        if world.slurm.waiting.is_empty() {
            return choice;
        }
        let mut rooms: Vec<Option<Room>> = self.classes.iter().map(|_| None).collect();
        let mut full_classes = 0;
        for (place, queued) in world.slurm.waiting.iter().enumerate() {
            if full_classes == rooms.len() || place - choice.places.len() >= BACKFILL_DEPTH {
                break;
            }
            let Some(job) = &self.jobs[queued.record.id.0 as usize - 1] else { continue };
            let room = rooms[job.class].get_or_insert_with(|| Room::of(&self.classes[job.class], world));
            if room.is_full {
                continue;
            } else if room.fits(job.need) {
                // Short jobs take turns on a node while a VM would boot, so it takes more of them to show the demand.
                room.cpus_to_fill -= job.cpus_taken * if room.can_grow { job.share_of_a_boot } else { 1.0 };
                choice.may_grow |= room.can_grow;
            } else if std::mem::replace(&mut room.has_blocked_job, true) {
                continue;
            }
            choice.places.push(place);
            room.is_full = room.cpus_to_fill <= 0.0;
            full_classes += usize::from(room.is_full);
        }
        choice
    }
}

/// What a class's pools have to spare at their `max`.
#[derive(Default)]
struct Room {
    /// What is free on a VM, and on how many. Whole VMs come first, whether they exist or not.
    free: Vec<(Resources, u32)>,
    free_cpus: u64,
    /// Whether a VM can be booted or woken.
    can_grow: bool,
    /// How many more CPUs' worth of jobs the planner is to be shown.
    cpus_to_fill: f64,
    has_blocked_job: bool,
    is_full: bool,
}

impl Room {
    fn of(pools: &[usize], world: &World) -> Self {
        let mut room = Self::default();
        let mut partly_free = Vec::new();
        let mut most_cpus = 0;
        for pool in pools.iter().map(|place| &world.hardware.pools[*place]) {
            let busy = || world.slurm.hosts.values().filter(|host| host.jobs > 0 && host.node_set == pool.node_set);
            let whole_vms = pool.most_vms.saturating_sub(busy().count() as u32);
            room.free.extend((whole_vms > 0).then(|| (pool.shape.resources(), whole_vms)));
            partly_free.extend(busy().map(|host| (host.free(), 1)).filter(|(free, _)| free.cpus > 0));
            let running = world.cloud.vms.values().filter(|vm| vm.is_paid_for() && vm.pool == pool.name);
            room.can_grow |= running.count() < pool.most_vms as usize;
            most_cpus += u64::from(pool.shape.cpus()) * u64::from(pool.most_vms);
        }
        // While every VM has a job, there is none to boot, to keep or to let go.
        if room.free.is_empty() {
            return room;
        }
        room.free.append(&mut partly_free);
        room.free_cpus = room.free.iter().map(|(free, vms)| u64::from(free.cpus) * u64::from(*vms)).sum();
        room.cpus_to_fill = MARGIN * if room.can_grow { most_cpus } else { room.free_cpus } as f64;
        room
    }

    fn fits(&self, need: Need) -> bool {
        let mut parts = 0;
        need.cpus() <= self.free_cpus
            && self.free.iter().any(|(free, vms)| {
                parts += u64::from(need.parts_in(*free)) * u64::from(*vms);
                parts >= need.parts.into()
            })
    }
}
