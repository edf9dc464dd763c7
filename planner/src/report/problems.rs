//! What is wrong with the cluster, as far as the view shows.

use std::collections::BTreeMap;

use oneburst_model::{PoolName, Problem, Subject, Time, VmState, count, printable, roughly};

use super::advice;
use crate::cloud::Intake;
use crate::demand::is_limit;
use crate::memory::Memory;
use crate::rules::grow::Wanted;
use crate::view::{Phase, PoolView, View, Worker};

/// The first request is gentle, and the second may come while the guest shuts down.
const TERMINATES_TO_REPORT: u32 = 3;
/// So that `status` fits a screen.
const MOST_WORKERS_OF_A_POOL: usize = 2;

pub(crate) fn problems(view: &View, wanted: &[Wanted], memory: &Memory) -> Vec<Problem> {
    let mut problems: Vec<_> = cloud_problems(view, wanted).into_iter().map(Problem::new).collect();
    for pool in &view.pools {
        problems.extend(back_off(view, pool, memory));
        let least_growth = pool.role.least_growth.as_ref().filter(|_| pool.is_scaling());
        problems.extend(least_growth.map(|least| Problem::new(&least.explanation)));
        problems.extend(booking_shortfalls(view, pool, memory));
        problems.extend(lack_of_capacity(pool));
        let troubles = pool.workers.iter().filter_map(|worker| worker_trouble(pool, worker, memory));
        problems.extend(troubles.take(MOST_WORKERS_OF_A_POOL).map(Problem::new));
    }
    problems.extend(jobs_set_aside(memory));
    problems
}

/// A job that a limit holds back is as its site wants it. One that the net has given up on is not.
fn jobs_set_aside(memory: &Memory) -> Option<Problem> {
    let mut jobs = memory.set_aside.iter().filter(|(_, entry)| !is_limit(&entry.reason));
    let (job, entry) = jobs.next()?;
    let others =
        Some(jobs.count()).filter(|others| *others > 0).map(|others| format!(", like {}", count(others, "other")));
    Some(Problem::new(format!(
        "the waiting job {job} is set aside and boots nothing{}: Slurm did not start it ({}), even when it was given \
         more nodes. See `scontrol show job {job}`",
        others.unwrap_or_default(),
        printable(&entry.reason)
    )))
}

fn cloud_problems(view: &View, wanted: &[Wanted]) -> Vec<String> {
    let mut problems = Vec::from_iter(advice::blockage(view));
    if matches!(view.cloud.intake, Intake::Busy { .. }) && wanted.iter().any(|wanted| wanted.vms > 0) {
        problems.extend(advice::blocker_outside_the_pools(view));
    }
    for (name, role) in view.other_roles() {
        let has_workers = role.vms.iter().filter_map(|vm| view.cloud.details.get(vm)).any(|vm| vm.runs_worker_agent);
        let unfit_name = name.parse::<PoolName>().err().filter(|_| has_workers);
        problems.extend(unfit_name.map(|error| format!("the role {error}")));
    }
    if !view.cloud.complete {
        problems.push(format!("{} lists a VM that it cannot name, so no node or VM is touched", view.cloud.source));
    }
    for name in view.config.pools.keys() {
        if !view.pools.iter().any(|pool| pool.name.as_str().eq_ignore_ascii_case(name.as_str())) {
            problems.push(format!("pool {name} is configured, but the service has no role of that name"));
        }
    }
    problems
}

fn back_off(view: &View, pool: &PoolView, memory: &Memory) -> Option<Problem> {
    let is_trying = memory.is_backing_off(pool.name, view.now) || pool.count(&[Phase::Starting]) > 0;
    let failure = memory.failure(pool.name).filter(|_| is_trying && !pool.orders.paused)?;
    let subject = Subject::BackOff { pool: pool.name.clone(), failed_requests: failure.rounds };
    Some(Problem { subject, text: advice::hindrance(view, pool, memory)? })
}

/// The scheduler leaves a message on each VM that it has tried and failed to place.
fn lack_of_capacity(pool: &PoolView) -> Option<Problem> {
    let note = pool.unplaced().find_map(|worker| worker.detail?.note.as_ref())?;
    let vms = count(pool.unplaced().count(), "VM");
    Some(Problem::from_error(format!("pool {} has {vms} that no host has room for: {note}", pool.name)))
}

fn worker_trouble(pool: &PoolView, worker: &Worker, memory: &Memory) -> Option<String> {
    let id = worker.id;
    let note = worker.detail.and_then(|detail| detail.note.as_deref());
    Some(match (worker.phase, worker.node) {
        (Phase::Starting, _) if worker.state() == Some(VmState::Pending) => return None,
        (Phase::Starting, _) => format!("pool {}: VM {id} has not joined: {}", pool.name, note?),
        (Phase::Unjoined, _) => format!(
            "VM {id} has not joined within {}, and is kept since pool {} is scaled by hand: {}",
            roughly(pool.settings.boot_timeout),
            pool.name,
            note.unwrap_or("run `oneburst-worker doctor` there")
        ),
        (Phase::Off, _) if !pool.is_autoscaled() && !worker.is_ready() => match worker.state()? {
            state @ (VmState::PoweredOff | VmState::Parked) => {
                format!(
                    "VM {id} is {state} and has never joined, which can hold up all scaling; run `onevm resume {id}`"
                )
            }
            _ => return None,
        },
        (Phase::SlurmDrained, Some(node)) => format!("Slurm drained {}: {}", node.name, printable(&node.reason)),
        (Phase::NotResponding, Some(node)) => format!("{} does not answer Slurm, though its VM is there", node.name),
        (Phase::Leaving, _) if memory.vms.get(&id)?.terminates >= TERMINATES_TO_REPORT => format!(
            "VM {id} is still there after several requests to terminate it; see `onevm show {id}`, and if its host is \
             lost, ask the cloud's administrator to run `onevm recover --delete {id}`"
        ),
        _ => return None,
    })
}

/// Bookings that will be short of nodes unless something changes.
fn booking_shortfalls(view: &View, pool: &PoolView, memory: &Memory) -> Vec<Problem> {
    let to_come = (pool.room() + pool.count(&[Phase::Starting, Phase::Leaving])) as usize;
    let is_trying =
        memory.is_backing_off(pool.name, view.now) || pool.count(&[Phase::Starting]) > 0 || pool.orders.paused;
    let note = pool.workers.iter().filter(|it| it.phase == Phase::Starting).find_map(|it| it.detail?.note.as_ref());
    let obstacle = advice::blockage(view)
        .or_else(|| advice::hindrance(view, pool, memory).filter(|_| is_trying))
        .or_else(|| note.map(|note| format!("a VM for it reports: {note}")));
    let mut short: BTreeMap<_, (u32, String)> = BTreeMap::new();
    for (index, slot) in pool.slots.iter().enumerate() {
        let cause = match &obstacle {
            _ if index >= to_come => format!("pool {} is at its max, with jobs that will not end in time", pool.name),
            Some(obstacle) if slot.due => obstacle.clone(),
            _ => continue,
        };
        short.entry((slot.start(), &slot.bookings[0].name)).or_insert((0, cause)).0 += 1;
    }
    let sentence = |((start, name), (nodes, cause)): ((u64, &String), _)| {
        let start = Time::from_secs(start);
        let when = if start > view.wall {
            format!("starts in {}", roughly(start.since(view.wall)))
        } else {
            "has begun".into()
        };
        Problem {
            subject: Subject::Booking { name: name.clone(), missing_nodes: nodes },
            text: format!("the booking {} {when} and lacks {}: {cause}", printable(name), count::<u32>(nodes, "node")),
        }
    };
    short.into_iter().map(sentence).collect()
}
