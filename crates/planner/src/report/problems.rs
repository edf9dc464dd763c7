//! What is wrong with the cluster, as far as the view shows.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_model::cloud::{Intake, Placement};
use oneburst_model::{PoolName, Problem, Subject, Time, VmState, count, printable, roughly};

use super::advice;
use crate::demand::{Demand, is_limit};
use crate::memory::Memory;
use crate::rules::grow::short_of_min;
use crate::rules::terminate::TERMINATES_TO_REPORT;
use crate::view::{AgentStatus, Phase, PoolView, SubpoolView, View, Worker};

const SILENCE_TO_REPORT: Duration = Duration::from_secs(60);
/// So that `status` fits a screen.
const MOST_WORKERS_OF_A_POOL: usize = 2;

pub(crate) fn problems(view: &View, demand: &Demand, wanted: &[u32], memory: &Memory) -> Vec<Problem> {
    let mut problems: Vec<_> = cloud_problems(view, wanted).into_iter().map(Problem::new).collect();
    for (index, pool) in view.pools.iter().enumerate() {
        problems.extend((0..pool.subpools.len()).filter_map(|subpool| back_off(view, pool, subpool, memory)));
        let lacks_vms = demand.unmet[index] > 0 || short_of_min(pool) > wanted[index] || pool.shapes().next().is_none();
        if lacks_vms && !pool.orders.paused && pool.closure.is_none() {
            problems.extend(pool.subpools.iter().filter_map(|it| advice::shortage(pool, it)).map(Problem::from_error));
        }
        let least_growth = pool.role.least_growth.as_ref().filter(|_| pool.is_scaling());
        problems.extend(least_growth.map(|least| Problem::new(&least.explanation)));
        problems.extend(booking_shortfalls(view, pool, memory));
        problems.extend(lack_of_capacity(pool));
        problems.extend(lack_of_gpus(pool));
        let troubles = pool.workers.iter().filter_map(|worker| worker_trouble(view, pool, worker, memory));
        problems.extend(troubles.take(MOST_WORKERS_OF_A_POOL).map(Problem::new));
    }
    problems.extend(jobs_set_aside(memory));
    problems.extend(shared_silence(memory));
    problems
}

fn shared_silence(memory: &Memory) -> Option<Problem> {
    let workers = memory.silences.values().filter(|silence| silence.is_shared).count();
    (workers > 0).then(|| {
        Problem::new(format!(
            "the controller cannot reach {}. Most workers of a cloud fell silent together, so the network is suspected, \
             and their jobs are left to run until Slurm's SlurmdTimeout",
            count(workers, "worker")
        ))
    })
}

/// A job that a limit holds back is as its site wants it. One that stalled on every node it was given is not.
fn jobs_set_aside(memory: &Memory) -> Option<Problem> {
    let mut jobs = memory.set_aside.iter().filter(|(_, entry)| !is_limit(&entry.reason));
    let (job, entry) = jobs.next()?;
    let others =
        Some(jobs.count()).filter(|others| *others > 0).map(|others| format!(", like {}", count(others, "other")));
    Some(Problem::new(format!(
        "the waiting job {job} is set aside and boots nothing{}: Slurm did not start it ({}) on the nodes that it was \
         given. See `oneburst why {job}`",
        others.unwrap_or_default(),
        printable(&entry.reason)
    )))
}

fn cloud_problems(view: &View, wanted: &[u32]) -> Vec<String> {
    let mut problems = Vec::from_iter(advice::blockage(view));
    if matches!(view.cloud.intake, Intake::Busy { .. }) && wanted.iter().any(|wanted| *wanted > 0) {
        problems.extend(advice::blocker_outside_the_pools(view));
    }
    // While no cloud can be read, `status` says that its whole view is stale.
    for (name, cloud) in view.cloud.clouds.iter().filter(|_| view.listing_is_current) {
        let effect = "so its VMs are left as they are, and no more are asked of it";
        problems.extend(cloud.error.as_ref().map(|error| format!("cloud {name} cannot be read, {effect}: {error}")));
    }
    problems.extend(view.impostors.first().map(|node| {
        format!(
            "the node {0} claims a VM that is not its own, and is left alone; see who made it, and remove it with \
             `scontrol delete nodename={0}`",
            node.name
        )
    }));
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

fn back_off(view: &View, pool: &PoolView, index: usize, memory: &Memory) -> Option<Problem> {
    let subpool = &pool.subpools[index];
    let is_trying = memory.is_backing_off(&subpool.name, view.now)
        || pool.workers.iter().any(|worker| worker.phase == Phase::Starting && worker.subpool == Some(index));
    let failure = memory.failure(&subpool.name).filter(|_| is_trying && !pool.orders.paused)?;
    let subject = Subject::BackOff { subpool: subpool.name.clone(), failed_requests: failure.rounds };
    let mut text = advice::back_off(view, subpool, memory)?;
    if view.now < failure.retry_at {
        text += &format!(". Once that is mended, run `oneburst pool retry {}`", pool.name);
    }
    Some(Problem { subject, text })
}

/// A pool whose VMs are given GPUs and join without any. A worker refuses to, but only if they are NVIDIA's.
fn lack_of_gpus(pool: &PoolView) -> Option<Problem> {
    let lacks_gpus = |subpool: &SubpoolView| {
        let settings = subpool.name.cloud.as_ref().map(|cloud| pool.settings.vms_in(cloud));
        let wanted = settings.map_or(pool.settings.gpus, |settings| settings.gpus.unwrap_or(0));
        let shape = subpool.learned.filter(|_| !pool.needs_shape_in(subpool));
        wanted > 0 && shape.is_some_and(|learned| learned.shape.gpus.is_empty())
    };
    let subpool = pool.subpools.iter().find(|subpool| lacks_gpus(subpool))?;
    Some(Problem::new(format!(
        "{} asks for GPUs, and its VMs have joined with none. Give them NVIDIA GPUs and the driver, and run \
         `oneburst pool refresh {}`",
        subpool.name.in_words(),
        pool.name
    )))
}

/// A VM that only waits for its turn is no problem.
fn lack_of_capacity(pool: &PoolView) -> Option<Problem> {
    let turned_down = || pool.unplaced().filter(|worker| worker.placement() == Some(Placement::TurnedDown));
    let note = turned_down().find_map(|worker| worker.detail?.note.as_ref())?;
    let vms = count(turned_down().count(), "VM");
    Some(Problem::from_error(format!("pool {} has {vms} that no host has room for: {note}", pool.name)))
}

fn worker_trouble(view: &View, pool: &PoolView, worker: &Worker, memory: &Memory) -> Option<String> {
    let (id, name) = (worker.cloud_id(), || view.cloud.name_of(worker.id));
    let note = worker.note.as_deref();
    let is_outdated = matches!(worker.agent, AgentStatus::Outdated { .. });
    Some(match (worker.phase, worker.node) {
        _ if !worker.is_cloud_readable => return None,
        (Phase::Starting, _) if worker.state() == Some(VmState::Pending) => return None,
        (Phase::Starting, _) => format!("pool {}: {} has not joined: {}", pool.name, name(), note?),
        (Phase::ServingLogins, _) if is_outdated => format!(
            "the login node {} has not reported, and is taken for one of an earlier release, which follows no change of \
             users or settings. When nobody needs it, run `oneburst pool refresh {} --at-once`, which ends its sessions",
            name(),
            pool.name
        ),
        (Phase::ServingLogins, _) if note.is_some() => format!("the login node {} is not ready: {}", name(), note?),
        (Phase::Unjoined, _) => format!(
            "VM {id} has not joined{}, and is kept since pool {} is scaled by hand: {}",
            if worker.has_failed_to_install() {
                String::new()
            } else {
                format!(" within {}", roughly(pool.settings.time_to_join()))
            },
            pool.name,
            note.unwrap_or("run `oneburst-worker doctor` there")
        ),
        (Phase::Off, _) if !pool.is_autoscaled() && worker.state() == Some(VmState::Running) => format!(
            "{} has fallen silent, and is kept since pool {} is scaled by hand; if its host and network are sound, run \
             `onevm reboot --hard {id}`",
            name(),
            pool.name
        ),
        (Phase::Off, _) if !pool.is_autoscaled() && !worker.is_ready() => match worker.state()? {
            state @ (VmState::PoweredOff | VmState::Parked) => {
                format!(
                    "VM {id} is {state} and has never joined, which can hold up all scaling; run `onevm resume {id}`"
                )
            }
            _ => return None,
        },
        (Phase::Usable, Some(node)) if memory.vms.get(&worker.id)?.has_unkillable_steps(view.now) => format!(
            "{} takes no jobs, since it has steps of a forgotten job that do not end; kill their slurmstepd, or reboot it",
            node.name
        ),
        (Phase::SlurmDrained, Some(node)) => format!("Slurm drained {}: {}", node.name, printable(&node.reason)),
        (Phase::NotResponding, Some(node)) => format!("{} does not answer Slurm, though its VM is there", node.name),
        (Phase::Draining, Some(node)) if is_outdated && !pool.is_autoscaled() && !pool.must_replace(worker) => format!(
            "{} takes no jobs, since its worker agent has not reported and is taken for one of an earlier release. Pool \
             {1} is scaled by hand: upgrade the VM's package, or the pool's image and then run `oneburst pool refresh {1}`",
            node.name, pool.name
        ),
        (Phase::Usable | Phase::ServingLogins, _) if worker.silent_for(view.now) > Some(SILENCE_TO_REPORT) => format!(
            "the worker agent of {} has been silent for over a minute, so that VM hears of no new user or node; run \
             `oneburst-worker doctor` there",
            name()
        ),
        (Phase::Usable, Some(node)) => {
            format!("{} reports: {}", node.name, worker.current_report()?.problem.as_ref()?)
        }
        (Phase::Leaving | Phase::Off, _) if worker.place.is_some_and(|place| place.is_locked) => {
            format!("{} is locked, and so cannot be terminated or resumed; `onevm unlock {id}` ends that", name())
        }
        (Phase::Leaving, _) if memory.vms.get(&worker.id)?.terminates >= TERMINATES_TO_REPORT => format!(
            "{} is still there after several requests to terminate it; see `onevm show {id}`, and if its host is \
             lost, ask the cloud's administrator to run `onevm recover --delete {id}`",
            name()
        ),
        _ => return None,
    })
}

/// Bookings that will be short of nodes unless something changes.
fn booking_shortfalls(view: &View, pool: &PoolView, memory: &Memory) -> Vec<Problem> {
    let to_come = (pool.headroom() + pool.count(&[Phase::Starting, Phase::Leaving])) as usize;
    let is_booting = pool.count(&[Phase::Starting]) > 0;
    let is_trying = if is_booting {
        pool.has_failure(memory) || pool.orders.paused
    } else {
        advice::is_held_back(view, pool, memory)
    };
    let may_be_stuck = |it: &&Worker| it.phase == Phase::Starting && it.placement() != Some(Placement::Queued);
    let note = pool.workers.iter().filter(may_be_stuck).find_map(|it| it.note.as_ref());
    let obstacle = advice::blockage(view)
        .or_else(|| advice::hindrance(view, pool, memory).filter(|_| is_trying))
        .or_else(|| note.map(|note| format!("a VM for it reports: {note}")));
    let mut short: BTreeMap<_, (u32, String)> = BTreeMap::new();
    for (index, slot) in pool.slots.iter().enumerate() {
        let cause = match &obstacle {
            _ if index >= to_come => format!("pool {} is at its max, with jobs that will not end in time", pool.name),
            Some(obstacle) if slot.due || pool.closure.is_some() => obstacle.clone(),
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
