//! The seven invariants of the design, judged by what is true in the model and not by what the planner saw.

use oneburst_model::{Mark, VmState};
use oneburst_onegate::ServiceState;
use oneburst_planner::{Action, Plan, Snapshot};
use oneburst_simulation::oneflow::Fault;
use oneburst_simulation::slurm::{self, Submission};
use oneburst_simulation::{Event, World, own_vm};
use oneburst_slurm::{JobState, Node, NodeName};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{turn, world};

const CLUSTER: &str = r#"
    pools.cpu = { min = 1, max = 5, idle_timeout = "8s", boot_timeout = "40s" }
    pools.gpu = { max = 2, gpus = 2, idle_timeout = "3s", boot_timeout = "40s" }
    pools.hand = { min = 1, cpus = 1, boot_timeout = "40s" }
"#;

fn is_someone_elses_drain(node: &Node) -> bool {
    node.reason == "bad fan"
}

pub fn check_step(world: &World, snapshot: &Snapshot, action: &Action) {
    let node = |name: &NodeName| &world.slurm.nodes[name];
    let runs = |node: &Node| own_vm(node).and_then(|id| world.flow.vms.get(&id)).is_some_and(|vm| vm.guest_runs());
    let is_blind = snapshot.cloud_failed || world.faults.contains(&Fault::ListingGarbled);
    let is_harmless = matches!(
        action,
        Action::Resume { .. }
            | Action::Open { .. }
            | Action::MoveReservation { .. }
            | Action::Hasten { .. }
            | Action::Learn { .. }
            | Action::Drain { mark: Mark::RollCall, .. }
    );
    assert!(!is_blind || is_harmless, "1: {action} on a failed or partial reading");
    if let Action::MarkReady { vm } | Action::Terminate { vm, .. } | Action::PowerOff { vm } | Action::PowerOn { vm } =
        action
    {
        let role = world.flow.vms.get(vm).map(|vm| &vm.pool);
        assert!(role.is_none_or(|role| !world.foreign_roles.contains(role)), "3: {action}, which is of no pool");
    }
    if let Action::Drain { node: name, .. }
    | Action::Resume { node: name }
    | Action::Down { node: name }
    | Action::Delete { node: name } = action
    {
        assert!(own_vm(node(name)).is_some(), "3: {action}, which is not of this service");
    }
    match action {
        Action::Down { node: name } => {
            assert!(!runs(node(name)) || has_rebooted(world, node(name)), "1: {action}, whose VM runs")
        }
        Action::Delete { node: name } => {
            assert!(!runs(node(name)) || has_rebooted(world, node(name)), "1: {action}, whose VM runs");
            assert!(!world.slurm.is_reserved(name), "6: {action} purges a reservation");
        }
        Action::MoveReservation { reservation, nodes } => {
            let own = world.slurm.reservations.iter().find(|it| it.name == *reservation).unwrap();
            assert_eq!(nodes.len(), own.nodes.len(), "6: {action} changes its size");
        }
        Action::Resume { node: name } | Action::Open { node: name, .. } => {
            assert!(node(name).reason.starts_with("oneburst:"), "3: {action}")
        }
        Action::Drain { node: name, mark } => {
            let is_for_the_budget = snapshot.over_budget && *mark == Mark::Terminating;
            assert!(
                is_for_the_budget || !is_someone_elses_drain(node(name)),
                "3: {action} overwrites an administrator's reason"
            );
            let pool = &world.flow.vms.get(&own_vm(node(name)).unwrap()).map(|vm| vm.pool.clone());
            if let (Mark::Idle, Some(pool)) = (mark, pool) {
                let stays = |other: &&Node| {
                    other.name.as_str().starts_with(pool.as_str())
                        && (other.reason.is_empty() || other.mark() == Some(Mark::RollCall))
                };
                let left = world.slurm.nodes.values().filter(stays).count() as u32 - 1;
                assert!(left >= world.config.pools[pool].min, "4: {action} takes its pool under min");
            }
        }
        Action::Terminate { vm, .. } | Action::PowerOff { vm } => {
            if let Some(node) = world.node_of(*vm).filter(|node| runs(node)) {
                assert!(!world.slurm.has_job_on(&node.name), "2: {action}, which has a job");
                assert!(node.state.drain, "2: {action}, which could still get a job");
                assert!(!is_someone_elses_drain(node), "5: {action}, which an administrator drained");
            }
        }
        Action::Grow { pool, from, to, .. } => {
            assert_eq!((world.flow.state(), world.flow.listed(pool)), (ServiceState::Running, *from), "{action}");
            assert!(!snapshot.over_budget, "4: {action} past the budget");
            assert!(to > from, "{action} would switch the watchdog off, or end the oldest VMs");
        }
        Action::SetPools { pools } => assert!(pools.iter().eq(world.config.pools.keys()), "1: {action}"),
        Action::Unexport { vm } => {
            assert!(!world.flow.vms.get(vm).is_some_and(|vm| vm.guest_runs()), "1: {action}, which runs")
        }
        Action::MarkReady { vm } => {
            assert_eq!(world.flow.vms[vm].state, VmState::Running, "{action} could wedge OneFlow")
        }
        _ => {}
    }
}

fn has_rebooted(world: &World, node: &Node) -> bool {
    own_vm(node).is_some_and(|id| node.slurmd_started + u64::from(world.flow.vms[&id].age) < world.now.secs())
}

pub fn check_world(world: &World) {
    for (name, pool) in &world.config.pools {
        assert!(world.flow.live(name) <= pool.max.unwrap_or(pool.min), "4: pool {name} is past its max");
    }
}

/// Ends every fault, does what only an administrator can, and gives the cluster time.
fn calm_down(world: &mut World) {
    world.faults.clear();
    world.over_budget = false;
    world.orders.values_mut().for_each(|orders| orders.paused = false);
    world.slurm.reservations.clear();
    for node in world.slurm.nodes.values_mut().filter(|node| is_someone_elses_drain(node)) {
        (node.state.drain, node.reason) = Default::default();
    }
    world
        .slurm
        .jobs
        .iter_mut()
        .filter(|it| it.job.state == JobState::Suspended)
        .for_each(|it| it.job.state = JobState::Running);
    let mut quiet_for = 0;
    for second in 0..3000 {
        let plan = turn(world);
        let summary = plan.summary.as_ref().unwrap();
        let runs_jobs = world.slurm.jobs.iter().any(|it| it.job.priority > 0);
        let is_busy = runs_jobs
            || summary.pools.iter().any(|pool| pool.backing_off)
            || world.flow.state() != ServiceState::Running;
        quiet_for = if is_busy || !plan.steps.is_empty() { 0 } else { quiet_for + 1 };
        if quiet_for > 45 {
            return;
        } else if second % 100 == 99 {
            follow_advice(world, &plan.problems.iter().map(|problem| problem.text.as_str()).collect::<String>());
        }
    }
}

/// OneFlow is helped out of a state only by a command that `status` has asked for.
fn follow_advice(world: &mut World, problems: &str) {
    if problems.contains("`oneflow recover 9`") {
        world.flow.phase = ServiceState::Running;
    }
    if problems.contains("restart opennebula-flow") {
        world.flow.warnings.clear();
    }
    for (id, vm) in &mut world.flow.vms {
        if ["resume", "--retry", "--recreate"].iter().any(|verb| problems.contains(&format!("{verb} {id}`"))) {
            vm.enter(VmState::Pending);
        }
    }
}

fn check_settled(world: &mut World) {
    for _ in 0..5 {
        assert_eq!(turn(world).steps, [], "7: a settled cluster plans nothing");
    }
    let Plan { problems, explanations, workers, .. } = turn(world);
    let reports_unjoined = problems.iter().any(|problem| problem.text.contains("is scaled by hand"));
    assert!(
        world.slurm.jobs.iter().all(|it| it.job.priority == 0),
        "7: a job never ran: {explanations:?} {problems:?} {workers:?}"
    );
    assert_eq!(
        world.flow.state(),
        ServiceState::Running,
        "7: OneFlow is blocked, and status names no way out: {problems:?} {workers:?}"
    );
    for (name, pool) in world.config.pools.iter().filter(|(_, pool)| pool.max.is_some()) {
        assert_eq!(world.flow.live(name), pool.min, "5: pool {name} is not back at its min");
    }
    for (id, vm) in world.flow.vms.iter().filter(|(_, vm)| vm.guest_runs()) {
        // A pool that is scaled by hand keeps and reports a VM that runs and cannot join.
        let is_kept = world.config.pools[&vm.pool].max.is_none() && vm.hangs && reports_unjoined;
        let may_stay_drained = |node: &Node| world.config.pools[&vm.pool].max.is_none() && node.faulted_by_slurm();
        assert!(
            world.node_of(*id).map_or(is_kept, |node| node.reason.is_empty() || may_stay_drained(node)),
            "5: VM {id} leaks"
        );
    }
    for vm in world.slurm.nodes.values().filter_map(own_vm) {
        assert!(world.flow.vms.get(&vm).is_some_and(|vm| vm.guest_runs()), "the node of VM {vm} has outlived it");
    }
    for vm in world.exports.iter().flatten() {
        assert!(world.flow.vms.contains_key(vm), "the export to VM {vm} has outlived it");
    }
}

fn event() -> impl Strategy<Value = Event> {
    use Fault::*;
    let faults = [
        NoCapacity,
        SlowQueue,
        OlderScheduler,
        NoLease,
        BootFailure,
        BootHang,
        ShutdownIgnored,
        AnswersLost,
        GateDown,
        ListingGarbled,
        SlurmDown,
    ];
    let (fault, index) = (prop::sample::select(faults.to_vec()), 0..8_usize);
    let job = (1..4_u32, 1..5_u32, 1..5_u32, 0..8_u32, 1..25_u32, prop::bool::weighted(0.1)).prop_map(
        |(copies, nodes, cpus, gpus, seconds, held)| {
            let gpus = gpus.saturating_sub(5);
            Submission { copies, nodes: if gpus > 0 { nodes.min(2) } else { nodes }, cpus, gpus, seconds, held }
        },
    );
    let accidents: [fn(usize) -> Event; 10] = [
        Event::Suspend,
        Event::Kill,
        Event::PowerOff,
        Event::SuspendVm,
        Event::Crash,
        Event::AdministratorDrains,
        Event::SlurmDrains,
        Event::Reserve,
        Event::Pause,
        Event::Refresh,
    ];
    prop_oneof![
        10 => (1..20_u32).prop_map(Event::Wait),
        6 => job.prop_map(Event::Submit),
        5 => (0..accidents.len(), index).prop_map(move |(which, index)| accidents[which](index)),
        1 => (1..4_u32, 0..200_u64).prop_map(|(nodes, ahead)| Event::Book(nodes, ahead)),
        1 => Just(Event::SlurmctldCrashes),
        1 => prop::bool::weighted(0.3).prop_map(Event::Budget),
        1 => fault.clone().prop_map(Event::Start),
        5 => fault.prop_map(Event::End),
        2 => (0..3_usize, any::<bool>()).prop_map(|(after, loses_state)| Event::ControllerDies(after, loses_state)),
    ]
}

/// `PLANNER_SEED` and `PLANNER_CASES` choose other cases, or more of them.
fn settings() -> ProptestConfig {
    let number = |name, default| match std::env::var(name) {
        Ok(text) => text.trim().parse().unwrap_or_else(|_| panic!("{name} is {text:?}, which is not a whole number")),
        Err(_) => default,
    };
    ProptestConfig {
        rng_seed: RngSeed::Fixed(number("PLANNER_SEED", 1_u32).into()),
        cases: number("PLANNER_CASES", 256),
        failure_persistence: None,
        max_shrink_time: 20_000,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(settings())]

    #[test]
    fn every_invariant_holds_whatever_happens(events in prop::collection::vec(event(), 1..90)) {
        let mut world = world(CLUSTER);
        world.exports = Some(Default::default());
        // Nodes that are not this service's, though they look ready to be let go.
        for (name, extra) in [("static", ""), ("other", "oneburst/4/3/cpu")] {
            let mut node = slurm::node(name, extra.into(), world.shape(&"hand".parse().unwrap()), 0);
            (node.state.drain, node.reason) = (true, Mark::Idle.reason().into());
            world.slurm.nodes.insert(node.name.clone(), node);
        }
        for event in &events {
            world.undergo(event);
            for _ in 0..if let Event::Wait(seconds) = event { *seconds } else { 0 } {
                turn(&mut world);
            }
        }
        calm_down(&mut world);
        check_settled(&mut world);
    }
}
