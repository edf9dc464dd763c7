//! The property test: whatever happens to a cluster of any kind, every step keeps the invariants, and the cluster
//! settles once it is left alone.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::mem::{Discriminant, discriminant};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock};

use oneburst_cluster::Config;
use oneburst_model::worker::WorkerState;
use oneburst_model::{Mark, VmState};
use oneburst_onegate::ServiceState;
use oneburst_planner::{Action, Plan};
use oneburst_simulation::World;
use oneburst_simulation::cloud::{Agent, Direct, Fault};
use oneburst_simulation::slurm::{Host, NEVER};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestError, TestRunner};

use crate::cluster::{Cluster, START, config, provider, provider_mut};
use crate::events::{ADMINISTRATORS_REASON, Event, Submission};
use crate::invariants::{KINDS, check_settled};
use crate::oneflow::OneFlow;

const USUAL_CASES: u32 = 384;
/// Each batch has a seed of its own, so that the cases do not depend on the number of threads.
const BATCH: u32 = 64;
/// The loop of a cluster that is left alone turns this seldom while it has nothing to do. The planner counts a longer gap
/// as time that nobody watched.
const LONGEST_TURN: u64 = 8;
/// Longer than any timer that starts without a step: that of an outdated agent, or `boot_timeout`.
const QUIET_SECONDS: u64 = 64;
const SECONDS_TO_SETTLE: u64 = 3000;

#[derive(Clone, Copy, Debug)]
enum Kind {
    OneFlow,
    TwoClouds,
    Attached,
}

const CLUSTER_FILES: [&str; 3] = [
    r#"
    pools.cpu = { min = 1, max = 5, idle_timeout = "8s", boot_timeout = "40s" }
    pools.gpu = { max = 2, gpus = 2, idle_timeout = "3s", boot_timeout = "40s" }
    pools.hand = { min = 1, cpus = 1, boot_timeout = "40s" }
    login.count = 1
    "#,
    r#"
    clouds = { home = {}, partner = {} }
    pools.cpu = { min = 1, max = 5, parked = 2, idle_timeout = "8s", boot_timeout = "40s" }
    pools.gpu = { max = 2, gpus = 2, parked = 1, idle_timeout = "3s", boot_timeout = "40s" }
    login.count = 1
    "#,
    r#"
    clouds.home = {}
    pools.cpu = { max = 5, parked = 1, burst_after = "5s", idle_timeout = "8s", boot_timeout = "40s" }
    pools.gpu = { max = 2, gpus = 2, idle_timeout = "3s", boot_timeout = "40s" }
    "#,
];

fn new_cluster(kind: Kind, configs: &[Config]) -> Cluster {
    let mut cluster = Cluster::of(configs[kind as usize].clone());
    cluster.snapshot.pools = None;
    if let Kind::Attached = kind {
        cluster.attach();
        return cluster;
    }
    cluster.snapshot.exports_home = true;
    cluster.snapshot.preemptible.insert("all".into(), "requeue".into());
    // Nodes that are not this cluster's, though they look ready to be let go.
    for (name, extra) in [("static", ""), ("other", "oneburst/4/3/cpu")] {
        let host = cluster.host(name, extra);
        cluster.slurm.add_host(host);
        cluster.slurm.drain(name, Mark::Idle.reason());
    }
    cluster
}

/// The kinds of action that have been taken.
#[derive(Default)]
struct Seen(HashMap<Discriminant<Action>, String>);

fn turn(cluster: &mut Cluster, seconds: u64, seen: &mut Seen, traces: bool) -> Plan {
    cluster.turn_after(seconds, |world, step| {
        seen.0.entry(discriminant(&step.action)).or_insert_with(|| step.action.kind());
        if traces {
            eprintln!("{:>5} s  {step}", world.now.since(START).as_secs());
        }
    })
}

fn run_case(mut cluster: Cluster, events: &[Event], seen: &mut Seen, traces: bool) {
    for event in events {
        if traces {
            eprintln!("-- {event:?}");
        }
        cluster.undergo(event);
        let seconds = match *event {
            Event::Wait(seconds) => seconds,
            // No probe could notice a network that is back for no time at all.
            Event::Reconnect => 1,
            _ => continue,
        };
        // As in the controller, the loop turns every two seconds unless it has just acted.
        let (mut left, mut pause) = (u64::from(seconds), 1);
        while left > 0 {
            left -= pause;
            let plan = turn(&mut cluster, pause, seen, traces);
            pause = if plan.steps.is_empty() { left.min(2) } else { 1 };
        }
    }
    end_all_trouble(&mut cluster);
    let began = cluster.now;
    let (mut busy_at, mut advised_at, mut pause) = (began, began, 1);
    while cluster.now.since(busy_at).as_secs() < QUIET_SECONDS && cluster.now.since(began).as_secs() < SECONDS_TO_SETTLE
    {
        let plan = turn(&mut cluster, pause, seen, traces);
        pause = if plan.steps.is_empty() { LONGEST_TURN.min(pause * 2) } else { 1 };
        if is_busy(&cluster, &plan) {
            busy_at = cluster.now;
        }
        if cluster.now.since(advised_at).as_secs() >= QUIET_SECONDS / 2 {
            advised_at = cluster.now;
            follow_advice(&mut cluster, &plan.problems.iter().map(|problem| problem.text.as_str()).collect::<String>());
        }
    }
    check_settled(&mut cluster);
}

/// Ends every fault, and does what only an administrator can.
fn end_all_trouble(cluster: &mut Cluster) {
    cluster.resume_jobs();
    cluster.undergo(&Event::Reconnect);
    cluster.death = None;
    let World { cloud, slurm, snapshot, config, now, .. } = &mut **cluster;
    cloud.faults.clear();
    snapshot.over_budget = false;
    snapshot.is_stopping = false;
    snapshot.orders.values_mut().for_each(|orders| orders.paused = false);
    slurm.reservations.clear();
    for node in slurm.hosts.values_mut().map(|host| &mut host.record).filter(|it| it.reason == ADMINISTRATORS_REASON) {
        node.state = Default::default();
        node.reason.clear();
    }
    // An outdated agent looks for the jobs that its node lacks by itself.
    let is_outdated = |host: &&Host| {
        host.machine.and_then(|(id, _)| cloud.vms.get(&id)).is_some_and(|vm| vm.guest.agent == Agent::Outdated)
    };
    let outdated: Vec<_> = slurm.hosts.values().filter(is_outdated).map(|host| host.record.name.to_string()).collect();
    slurm.requeue(|job| job.ends == NEVER && job.record.nodes.iter().any(|node| outdated.contains(node)), *now);
    // An agent that was stopped is started again. A worker that has hung before it had a node stays so.
    for (id, vm) in cloud.vms.iter_mut().filter(|(_, vm)| vm.guest.agent == Agent::Absent) {
        if vm.guest.state != WorkerState::Preparing
            || slurm.host(&vm.pool.node_name(*id)).is_some()
            || config.is_login(vm.pool.as_str())
        {
            vm.guest.agent = Agent::Current;
        }
    }
}

fn is_busy(world: &World, plan: &Plan) -> bool {
    let is_drained_by_slurm = |host: &Host| host.record.faulted_by_slurm();
    !plan.steps.is_empty()
        || world.slurm.hosts.values().any(is_drained_by_slurm)
        || world.cloud.vms.values().any(|vm| vm.guest_runs() && vm.guest.agent == Agent::Outdated)
        || world.slurm.jobs().any(|job| job.record.priority > 0)
        || plan.summary.as_ref().is_none_or(|it| it.pools.iter().chain(&it.login).any(|pool| pool.backing_off))
        || provider::<OneFlow>(world).is_some_and(|oneflow| oneflow.state() != ServiceState::Running)
        || provider::<Direct>(world).is_some_and(|direct| !direct.leftovers.is_empty())
}

/// The cluster is helped only by what `status` has asked for.
fn follow_advice(world: &mut World, problems: &str) {
    if let Some(oneflow) = provider_mut::<OneFlow>(world) {
        if problems.contains("`oneflow recover 9`") {
            oneflow.phase = ServiceState::Running;
        }
        if problems.contains("restart opennebula-flow") {
            oneflow.warnings.clear();
        }
    }
    // Nothing else mends a node that Slurm has drained in a pool that is scaled by hand.
    for node in world.slurm.hosts.values_mut().map(|host| &mut host.record).filter(|_| !problems.is_empty()) {
        if node.name.as_str().starts_with("hand") && problems.contains(&format!("Slurm drained {}:", node.name)) {
            node.state.drain = false;
            node.reason.clear();
        }
    }
    for (id, vm) in world.cloud.vms.iter_mut().filter(|_| !problems.is_empty()) {
        if ["resume", "--retry", "--recreate"].iter().any(|verb| problems.contains(&format!("{verb} {id}`"))) {
            vm.enter(VmState::Pending, world.now);
        }
        if problems.contains(&format!("`onevm reboot --hard {id}`")) {
            vm.boot(Agent::Current, world.now, world.cloud.timing);
        }
        if vm.guest.agent == Agent::Outdated && problems.contains(&format!("`oneburst pool refresh {}", vm.pool)) {
            vm.guest.agent = Agent::Current;
        }
    }
}

fn event() -> impl Strategy<Value = Event> {
    use Fault::*;
    let faults = select(
        &[
            NoCapacity,
            SlowQueue,
            OlderScheduler,
            NoLease,
            NoQuota,
            BootFailure,
            BootHang,
            ShutdownIgnored,
            AnswersLost,
            SlowActions,
            GateDown,
            FirstCloudDown,
            ListingGarbled,
            ExportRefused,
            SlurmDown,
            SlurmRefuses,
        ][..],
    );
    let job = (1..4_u32, 1..5_u32, 1..5_u32, 0..8_u32, 1..25_u32, prop::bool::weighted(0.1)).prop_map(
        |(copies, nodes, cpus, gpus, seconds, held)| {
            let gpus = gpus.saturating_sub(5);
            Submission { copies, nodes: if gpus > 0 { nodes.min(2) } else { nodes }, cpus, gpus, seconds, held }
        },
    );
    const ACCIDENTS: [fn(usize) -> Event; 28] = [
        Event::SubmitTo,
        Event::Suspend,
        Event::FailLaunch,
        Event::LoseLaunch,
        Event::LoseProlog,
        Event::LoseScript,
        Event::Kill,
        Event::PowerOff,
        Event::SuspendVm,
        Event::Crash,
        Event::CutOff,
        Event::Migrate,
        |index| if index < 2 { Event::CutOffAll } else { Event::CutOff(index) },
        Event::Reboot,
        Event::StopAgent,
        Event::AdministratorDrains,
        Event::AdministratorDeletes,
        Event::SlurmDrains,
        Event::Reserve,
        Event::Pause,
        Event::Refresh,
        Event::Retry,
        |index| Event::LogIn(index % 4 > 0),
        Event::Upgrade,
        Event::ChangeSettings,
        |_| Event::MoveController,
        |_| Event::ResumeAll,
        |_| Event::UpgradeController,
    ];
    prop_oneof![
        12 => (1..20_u32).prop_map(Event::Wait),
        6 => job.clone().prop_map(Event::Submit),
        1 => job.prop_map(Event::SubmitToThePartner),
        1 => any::<bool>().prop_map(Event::SubmitToTheSite),
        8 => (0..ACCIDENTS.len(), 0..8_usize).prop_map(|(which, index)| ACCIDENTS[which](index)),
        1 => (1..4_u32, 0..200_u64).prop_map(|(nodes, ahead)| Event::Book(nodes, ahead)),
        1 => Just(Event::SlurmctldCrashes),
        2 => Just(Event::Reconnect),
        1 => (any::<bool>(), prop::bool::weighted(0.2)).prop_map(|(stops, is_on)| if stops { Event::Stop(is_on) } else { Event::Budget(is_on) }),
        1 => faults.clone().prop_map(Event::Start),
        5 => faults.prop_map(Event::End),
        2 => (0..3_usize, any::<bool>()).prop_map(|(after, loses_state)| Event::ControllerDies(after, loses_state)),
    ]
}

fn setting(name: &str, default: u32) -> u32 {
    match std::env::var(name) {
        Ok(text) => text.trim().parse().unwrap_or_else(|_| panic!("{name} is {text:?}, which is not a whole number")),
        Err(_) => default,
    }
}

/// Runs one batch of cases. A failure is shrunk, and then run again with every event and step printed.
fn run_batch(seed: u64, cases: u32, configs: &[Config]) -> Result<Seen, String> {
    let settings = ProptestConfig {
        rng_seed: RngSeed::Fixed(seed),
        cases,
        failure_persistence: None,
        max_shrink_time: 10_000,
        ..Default::default()
    };
    let kinds = select(&[Kind::OneFlow, Kind::OneFlow, Kind::TwoClouds, Kind::TwoClouds, Kind::Attached][..]);
    let seen = RefCell::new(Seen::default());
    let outcome = TestRunner::new(settings).run(&(kinds, prop::collection::vec(event(), 1..90)), |(kind, events)| {
        run_case(new_cluster(kind, configs), &events, &mut seen.borrow_mut(), false);
        Ok(())
    });
    match outcome {
        Ok(()) => Ok(seen.into_inner()),
        Err(TestError::Abort(cause)) => Err(cause.to_string()),
        Err(TestError::Fail(cause, (kind, events))) => {
            eprintln!("The case that fails, on a cluster of the kind {kind:?}:");
            catch_unwind(AssertUnwindSafe(|| {
                run_case(new_cluster(kind, configs), &events, &mut Seen::default(), true)
            }))
            .ok();
            Err(cause.to_string())
        }
    }
}

/// `PLANNER_SEED` and `PLANNER_CASES` choose other cases, or more of them.
#[test]
fn every_invariant_holds_whatever_happens() {
    let seed = u64::from(setting("PLANNER_SEED", 1));
    let cases = setting("PLANNER_CASES", USUAL_CASES);
    let configs = CLUSTER_FILES.map(config);
    let next_case = AtomicU32::new(0);
    let seen = Mutex::new(BTreeSet::new());
    let failure = OnceLock::new();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                let firsts = std::iter::repeat_with(|| next_case.fetch_add(BATCH, Ordering::Relaxed));
                for first in firsts.take_while(|first| *first < cases && failure.get().is_none()) {
                    match run_batch((seed << 32) + u64::from(first), BATCH.min(cases - first), &configs) {
                        Ok(of_the_batch) => seen.lock().unwrap().extend(of_the_batch.0.into_values()),
                        Err(cause) => drop(failure.set(format!("in the batch from case {first}: {cause}"))),
                    }
                }
            });
        }
    });
    assert_eq!(failure.get(), None);
    // A few cases, as someone may ask for by hand, cannot reach everything.
    if cases >= USUAL_CASES {
        assert_eq!(seen.into_inner().unwrap(), KINDS.map(str::to_owned).into(), "some kind of action was never taken");
    }
}
