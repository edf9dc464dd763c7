//! Replays a job history: on an elastic cluster that the real planner scales, and on a fixed one.
//!
//! It goes from event to event, so months take seconds. Nothing fails here, and a cloud always has room.

mod history;
mod shortlist;
mod tally;

use std::time::Duration;

use history::History;
use oneburst_cluster::Config;
use oneburst_model::{PoolRole, Time, VmId, VmState};
use oneburst_planner::{Action, LearnedShape};
use shortlist::Shortlist;
use tally::Fleet;
pub use tally::{Figures, Timeline, Waits};

use crate::World;
use crate::cloud::{Direct, Timing};
pub use crate::hardware::{Hardware, UnknownSize};
use crate::slurm::{self, Host, Slurm};
use crate::trace::TraceJob;

/// The time between two turns of the loop when the first has left something to do.
const NEXT_TURN: Duration = Duration::from_millis(250);
/// While a waiting job could get a VM or a pool has a schedule, time alone can change the plan. The loop then turns ever less often.
const FIRST_INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
/// A job is given up on when it has been first in the queue of a cluster that has run nothing for this long.
const STANDSTILL: Duration = Duration::from_secs(24 * 3600);

/// How long the cloud takes from a request to a node that takes jobs.
#[derive(Clone, Copy, Debug)]
pub struct Delays {
    pub boot: Duration,
    /// For a suspended VM. One that is powered off boots.
    pub wake: Duration,
}

/// `jobs` are in order of arrival. `progress` is told how many have started.
///
/// The controller's loop turns only when a plan could differ from the last.
pub fn on_elastic_cluster(
    config: &Config,
    hardware: &Hardware,
    jobs: &[TraceJob],
    delays: Delays,
    mut progress: impl FnMut(usize),
) -> Figures {
    let mut history = History::new(hardware, jobs);
    let mut world = elastic_world(config, hardware, delays, history.began());
    let shortlist = Shortlist::new(hardware, jobs, delays.boot);
    let has_a_schedule = world.config.pools.values().any(|pool| !pool.schedule.is_empty());
    let is_stuck = |slurm: &Slurm| !slurm.waiting.is_empty() && slurm.running.is_empty();
    let mut now = world.now;
    let mut next_turn = None;
    let mut interval = FIRST_INTERVAL;
    let mut worked_at = now;
    loop {
        let was_stuck = is_stuck(&world.slurm);
        let changes = world.advance_to(now, &mut |_, _| ());
        let news = history.advance_to(now, &mut world.slurm, changes.job_ended);
        let slurm = &world.slurm;
        let is_start_news = || !slurm.waiting.is_empty() || slurm.running.iter().any(|job| job.record.array.is_some());
        let is_news = changes.in_vms || changes.job_ended || news.job_arrived || (news.job_started && is_start_news());
        if is_news || next_turn.is_some_and(|at| at <= now) {
            let choice = shortlist.choose(&world);
            world.jobs_shown = Some(choice.places);
            let has_more_to_do = turn(&mut world, &mut history);
            interval = if is_news { FIRST_INTERVAL } else { LONGEST_INTERVAL.min(interval * 2) };
            let time_matters =
                choice.may_grow || is_stuck(&world.slurm) || (has_a_schedule && !history.is_over(&world.slurm));
            let pause = has_more_to_do.then_some(NEXT_TURN).or(time_matters.then_some(interval));
            next_turn = pause.map(|pause| now + pause).into_iter().chain(next_idle_timeout(&world)).min();
        }
        if !(was_stuck && is_stuck(&world.slurm)) {
            worked_at = now;
        } else if now.since(worked_at) > STANDSTILL + delays.boot {
            history.give_up_on_first(&mut world.slurm);
            worked_at = now;
        }
        history.count(now, fleet(&world), &mut world.slurm);
        progress(history.tally.started());
        match [world.cloud.next_event(), next_turn, history.next_event(&world.slurm)].into_iter().flatten().min() {
            Some(next) => now = next,
            None => return history.finish(world.slurm),
        }
    }
}

/// One cloud stands for all, the cluster has no VMs but its workers, and those of each pool's `min` are up at once.
fn elastic_world(config: &Config, hardware: &Hardware, delays: Delays, now: Time) -> World {
    let mut config = Config { attach: None, state: None, ..config.clone() };
    config.pools.retain(|_, pool| pool.role == PoolRole::Compute);
    for pool in config.pools.values_mut() {
        pool.clouds = vec!["any".parse().expect("it can name a cloud")];
        pool.boot_timeout = pool.boot_timeout.max(delays.boot.max(delays.wake) * 2);
    }
    let at_once = Timing { step: Duration::ZERO, boot: Duration::ZERO, wake: delays.wake };
    let provider = Box::new(Direct::new(&config));
    let mut world = World::new(config, hardware.clone(), provider, at_once, now);
    world.cloud.advance_to(now, &mut *world.provider);
    world.cloud.timing.boot = delays.boot;
    for pool in &hardware.pools {
        world
            .snapshot
            .shapes
            .insert(pool.name.clone().into(), LearnedShape { shape: pool.shape.clone(), from: VmId(0) });
    }
    world
}

/// Makes a plan and carries it out. Says whether another should follow at once.
fn turn(world: &mut World, history: &mut History) -> bool {
    let plan = world.plan();
    world.apply(&plan.steps, &mut |_, step| match step.action {
        Action::Grow { from, to, .. } => history.tally.boots += u64::from(to - from),
        Action::Wake { .. } => history.tally.wakes += 1,
        _ => {}
    });
    !plan.steps.is_empty() || plan.read_queue_soon
}

fn fleet(world: &World) -> Fleet {
    let mut fleet = Fleet::default();
    for vm in world.cloud.vms.values().filter(|vm| vm.state != VmState::Done) {
        let pool = &world.config.pools[&vm.pool];
        fleet.vms += u32::from(vm.is_paid_for());
        fleet.price += if vm.is_paid_for() { pool.price } else { pool.parked_price };
    }
    fleet
}

fn next_idle_timeout(world: &World) -> Option<Time> {
    let due = |host: &Host| {
        Some(host.idle_since + world.config.pools[&world.cloud.vms.get(&host.machine?.0)?.pool].idle_timeout)
    };
    world.slurm.hosts.values().filter(|host| host.jobs == 0).filter_map(due).filter(|due| *due > world.now).min()
}

/// Every pool has its `max` from the first job's arrival to the last one's end.
pub fn on_fixed_cluster(hardware: &Hardware, jobs: &[TraceJob], mut progress: impl FnMut(usize)) -> Figures {
    let mut history = History::new(hardware, jobs);
    let began = history.began();
    let mut slurm = Slurm::default();
    slurm.partitions = hardware.slurms_partitions();
    for pool in &hardware.pools {
        for number in 0..pool.most_vms {
            let record = slurm::node(&pool.name.node_name(VmId(number)), String::new(), pool.shape.clone(), 0);
            slurm.add_host(Host::new(record, pool.name.node_set(), began));
        }
    }
    let price = hardware.pools.iter().map(|pool| pool.price * f64::from(pool.most_vms)).sum();
    let fleet = Fleet { vms: hardware.most_vms(), price };
    history.count(began, fleet, &mut slurm);
    while let Some(now) = history.next_event(&slurm) {
        let job_ended = slurm.end_jobs(now);
        history.advance_to(now, &mut slurm, job_ended);
        history.count(now, fleet, &mut slurm);
        progress(history.tally.started());
    }
    history.finish(slurm)
}
