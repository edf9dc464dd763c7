//! Which VMs are ours, what one wrong reading may cost, and what becomes of steps that fail or wait.

use std::time::Duration;

use oneburst_model::{Mark, Now, Time, VmId, VmState};
use oneburst_onegate::ServiceState;
use oneburst_planner::{Action, Memory, Outcome, Plan, Snapshot, StepResult, plan};
use oneburst_simulation::oneflow::Fault;
use oneburst_simulation::slurm::Submission;
use oneburst_simulation::{Event, World};

use crate::{turn, world};

/// Every step of that many turns, in words.
fn run(world: &mut World, seconds: u32) -> Vec<String> {
    (0..seconds).flat_map(|_| turn(world).steps).map(|step| step.action.to_string()).collect()
}

fn problems(plan: Plan) -> String {
    plan.problems.into_iter().map(|problem| problem.text + "\n").collect()
}

/// Adds a role that the cluster file does not name, with one VM, and returns that VM.
fn add_role(world: &mut World, name: &str) -> VmId {
    let role = name.parse().unwrap();
    world.flow.add(&role, 1);
    world.roles.insert(role);
    *world.flow.vms.keys().last().unwrap()
}

fn settled(cluster_file: &str) -> World {
    let mut world = world(cluster_file);
    world.exports = Some(Default::default());
    run(&mut world, 40);
    world
}

#[test]
fn a_sites_own_role_is_never_touched_and_is_named_when_it_holds_up_scaling() {
    let mut world = settled("pools.cpu = { max = 2, boot_timeout = '40s' }");
    world.foreign_roles.insert("login".parse().unwrap());
    let login = add_role(&mut world, "login");
    assert_eq!(run(&mut world, 900), [""; 0]);
    assert_eq!(problems(turn(&mut world)), "");

    world.undergo(&Event::Submit(Submission::default()));
    assert_eq!(run(&mut world, 5), [""; 0]);
    let said = problems(turn(&mut world));
    assert!(said.contains(&format!("VM {login} has not reported READY")) && said.contains("role login"), "{said}");

    world.flow.vms.get_mut(&login).unwrap().ready = true;
    run(&mut world, 60);
    assert!(world.slurm.jobs.is_empty());
    world.flow.vms.get_mut(&login).unwrap().enter(VmState::PoweredOff);
    assert_eq!(run(&mut world, 5), [""; 0]);
    assert!(problems(turn(&mut world)).contains(&format!("WARNING and takes no scale: VM {login} is powered off")));
}

#[test]
fn a_role_that_no_file_names_becomes_a_pool_when_a_vm_of_it_joins_and_stays_one() {
    let mut world = settled("pools.cpu.min = 1");
    let vm = add_role(&mut world, "extra");
    let mut steps = Vec::new();
    let mut run_unchecked = |world: &mut World| steps.extend((0..60).flat_map(|_| world.turn().steps));
    run_unchecked(&mut world);
    world.flow.vms.get_mut(&vm).unwrap().enter(VmState::Done);
    run_unchecked(&mut world);
    let changes = steps.iter().filter(|step| matches!(step.action, Action::SetPools { .. }));
    let changes: Vec<_> = changes.map(ToString::to_string).collect();
    assert_eq!(changes, ["configure Slurm with 2 pools (cpu, extra): role extra is a pool"]);
    assert!(world.node_of(vm).is_none());
}

#[test]
fn a_sites_own_role_that_an_earlier_release_took_for_a_pool_leaves_slurm_conf() {
    let mut world = settled("pools.cpu.min = 1");
    world.foreign_roles.insert("login".parse().unwrap());
    add_role(&mut world, "login");
    world.pools.insert("login".parse().unwrap());
    assert_eq!(run(&mut world, 900), ["configure Slurm with 1 pool (cpu)"]);
}

#[test]
fn a_pool_that_is_scaled_by_hand_keeps_a_vm_that_runs_and_cannot_join() {
    let mut world = world("pools.hand = { min = 1, boot_timeout = '40s' }");
    world.undergo(&Event::Start(Fault::BootHang));
    assert_eq!(run(&mut world, 900), ["mark VM 2 READY"]);
    assert_eq!(world.flow.state(), ServiceState::Running);
    let plan = turn(&mut world);
    assert_eq!(plan.summary.as_ref().map(|it| (it.pools[0].booting, it.pools[0].unavailable)), Some((0, 1)));
    assert!(problems(plan).starts_with("VM 2 has not joined within 40 s, and is kept"));
}

#[test]
fn a_pool_that_is_scaled_by_hand_still_loses_a_vm_that_fails_or_is_not_placed() {
    for fault in [Fault::BootFailure, Fault::NoCapacity] {
        let mut world = world("pools.hand = { min = 1, boot_timeout = '40s' }");
        world.undergo(&Event::Start(fault));
        assert_eq!(run(&mut world, 100), ["terminate VM 2 hard"], "{fault:?}");
    }
}

#[test]
fn a_job_does_not_wait_for_a_kept_vm_while_another_pool_could_run_it() {
    let mut world =
        settled("pools.big = { max = 1, cpus = 8 }\npools.hand = { min = 1, max = 2, boot_timeout = '40s' }");
    let hand = "hand".parse().unwrap();
    world.config.pools.get_mut(&hand).unwrap().min = 2;
    world.config.pools.get_mut(&hand).unwrap().max = None;
    world.undergo(&Event::Start(Fault::BootHang));
    world.flow.add(&hand, 1);
    run(&mut world, 60);
    world.undergo(&Event::End(Fault::BootHang));
    world.undergo(&Event::Submit(Submission { nodes: 2, ..Submission::default() }));
    run(&mut world, 60);
    assert!(world.slurm.jobs.is_empty());
}

#[test]
fn one_wrong_listing_costs_no_export_no_pool_and_no_node() {
    let mut world = settled("pools.cpu.min = 1");
    world.undergo(&Event::WrongListing(0));
    assert_eq!(run(&mut world, 100), ["drain node cpu-2", "resume node cpu-2"]);
}

#[test]
fn an_export_goes_with_its_vm_even_while_slurm_is_down() {
    for (slurm_is_down, earliest, latest) in [(false, 2, 5), (true, 60, 65)] {
        let mut world = settled("pools.cpu.min = 1");
        world.faults.extend(slurm_is_down.then_some(Fault::SlurmDown));
        world.undergo(&Event::Kill(0));
        let withdraws = |_: &u32| turn(&mut world).steps.iter().any(|it| it.action == Action::Unexport { vm: VmId(2) });
        assert!((1..100).find(withdraws).is_some_and(|second| (earliest..=latest).contains(&second)));
    }
}

#[test]
fn a_pool_leaves_slurm_conf_only_when_complete_listings_have_long_lacked_its_role() {
    let mut world = settled("pools.cpu.min = 1\npools.gone = {}");
    world.roles.remove(&"gone".parse().unwrap());
    world.undergo(&Event::Start(Fault::ListingGarbled));
    assert_eq!(run(&mut world, 100), [""; 0]);
    world.undergo(&Event::End(Fault::ListingGarbled));
    assert_eq!((1..100).find(|_| !world.turn().steps.is_empty()), Some(31));
    assert_eq!(world.pools.len(), 1);
}

#[test]
fn a_roll_call_that_fails_to_begin_is_tried_again_and_named_until_it_has_been_held() {
    let mut world = settled("pools.cpu.min = 1");
    world.undergo(&Event::Start(Fault::SlurmRefuses));
    world.undergo(&Event::SlurmctldCrashes);
    assert_eq!(run(&mut world, 8), ["drain node cpu-2"; 8]);
    assert_eq!(
        problems(turn(&mut world)),
        "cannot drain node cpu-2, after 8 attempts: scontrol failed: Access/permission denied\n"
    );

    world.undergo(&Event::End(Fault::SlurmRefuses));
    assert_eq!(run(&mut world, 13), ["drain node cpu-2"]);
    assert_eq!(world.node_of(VmId(2)).unwrap().mark(), Some(Mark::RollCall));
    assert_eq!(problems(turn(&mut world)), "");
    assert_eq!(world.node_of(VmId(2)).unwrap().mark(), None);
}

/// Turns the world until it takes such a step. Returns the snapshot that the step was planned on, and the memory after.
fn stop_at(world: &mut World, is_it: impl Fn(&Action) -> bool) -> (Snapshot, Memory) {
    for _ in 0..300 {
        let mut found = None;
        let plan = world.turn_watched(|_, snapshot, step| {
            found = found.take().or_else(|| is_it(&step.action).then(|| snapshot.clone()));
        });
        if let Some(snapshot) = found {
            return (snapshot, plan.memory);
        }
    }
    panic!("the step was never taken");
}

/// The same readings, taken again a second after `now`.
fn read_again(snapshot: &mut Snapshot, now: &mut Now) {
    *now = *now + Duration::from_secs(1);
    let cloud = snapshot.cloud.as_mut().unwrap();
    cloud.read_at = now.steady;
    cloud.details.values_mut().for_each(|detail| detail.read_at = now.steady);
    snapshot.results.clear();
}

#[test]
fn a_poweroff_that_waits_its_turn_is_withdrawn_when_its_reason_goes_and_its_node_stays_drained_till_then() {
    let mut world = settled("pools.cpu = { min = 1, max = 2 }");
    world.flow.warnings.insert("cpu".parse().unwrap());
    let (mut snapshot, mut memory) = stop_at(&mut world, |action| matches!(action, Action::PowerOff { .. }));
    let (mut now, power_off) = (world.clocks(), Action::PowerOff { vm: VmId(2) });
    let planned_at = now.steady;
    snapshot.under_way = vec![power_off.clone()];
    for has_reason in [true, false] {
        if !has_reason {
            snapshot.cloud.as_mut().unwrap().roles.get_mut("cpu").unwrap().needs_start = None;
        }
        for _ in 0..60 {
            read_again(&mut snapshot, &mut now);
            let plan = plan(&snapshot, &world.config, &memory, now);
            assert_eq!((plan.steps.len(), plan.withdrawn.is_empty()), (0, has_reason));
            memory = plan.memory;
        }
    }
    let outcome = Outcome::Skipped("its reason went".into());
    snapshot.results = vec![StepResult { action: power_off, outcome, planned_at, ended_at: now.steady }];
    snapshot.under_way.clear();
    assert_eq!(plan(&snapshot, &world.config, &memory, now).steps[0].action.to_string(), "resume node cpu-2");
}

#[test]
fn a_step_of_the_wall_clock_neither_delays_the_reaper_nor_times_a_booting_vm_out() {
    for hours in [-1, 1] {
        let step = |now: Now| Now { wall: Time(now.wall.0.saturating_add_signed(hours * 3_600_000)), ..now };
        let mut world = settled("pools.cpu = { min = 1, max = 2 }");
        world.undergo(&Event::Kill(0));
        let (mut snapshot, memory) = stop_at(&mut world, |action| matches!(action, Action::Drain { .. }));
        let mut now = step(world.clocks());
        read_again(&mut snapshot, &mut now);
        assert_eq!(plan(&snapshot, &world.config, &memory, now).steps[0].action.to_string(), "set node cpu-2 down");

        let mut world = crate::world("pools.cpu = { min = 1, max = 2, boot_timeout = '40s' }");
        world.undergo(&Event::Start(Fault::BootHang));
        let (mut snapshot, _) = stop_at(&mut world, |action| matches!(action, Action::Terminate { .. }));
        // A planner that first sees the hung VM now gives it the whole of its time.
        let memory = plan(&snapshot, &world.config, &Memory::default(), world.clocks()).memory;
        let mut now = step(world.clocks());
        read_again(&mut snapshot, &mut now);
        assert_eq!(plan(&snapshot, &world.config, &memory, now).steps, []);
    }
}
