//! Which VMs are ours, what one wrong reading may cost, and what becomes of steps that fail or wait.

use std::time::Duration;

use oneburst_model::{Mark, Now, Time, VmId, VmState};
use oneburst_onegate::ServiceState;
use oneburst_planner::{Action, Memory, Outcome, Snapshot, StepResult, plan};
use oneburst_simulation::cloud::Fault;

use crate::cluster::{Cluster, host_of};
use crate::events::{Event, Submission};

/// Adds a role that the cluster file does not name, with one VM, and returns that VM.
fn add_role(world: &mut Cluster, name: &str) -> VmId {
    let role = name.parse().unwrap();
    let now = world.now;
    world.cloud.add(&role, None, 1, now);
    world.oneflow().roles.insert(role);
    *world.cloud.vms.keys().last().unwrap()
}

fn set_state(world: &mut Cluster, vm: VmId, state: VmState) {
    let now = world.now;
    world.cloud.vms.get_mut(&vm).unwrap().enter(state, now);
}

#[test]
fn a_sites_own_role_is_never_touched_and_is_named_when_it_holds_up_scaling() {
    let mut world = Cluster::settled("pools.cpu = { max = 2, boot_timeout = '40s' }");
    world.cloud.foreign_roles.insert("login".parse().unwrap());
    let login = add_role(&mut world, "login");
    assert_eq!(world.run(900), [""; 0]);
    assert_eq!(world.problems(), "");

    world.undergo(&Event::Submit(Submission::default()));
    assert_eq!(world.run(5), [""; 0]);
    let said = world.problems();
    assert!(said.contains(&format!("VM {login} has not reported READY")) && said.contains("role login"), "{said}");

    world.cloud.vms.get_mut(&login).unwrap().ready = true;
    world.run(60);
    assert!(world.slurm.jobs().next().is_none());
    set_state(&mut world, login, VmState::PoweredOff);
    assert_eq!(world.run(25), [""; 0]);
    assert!(world.problems().contains(&format!("WARNING and takes no scale: VM {login} is powered off")));
}

#[test]
fn a_role_that_no_file_names_becomes_a_pool_when_a_vm_of_it_joins_and_stays_one() {
    let mut world = Cluster::settled("pools.cpu.min = 1");
    let vm = add_role(&mut world, "extra");
    let mut steps = Vec::new();
    let mut run = |world: &mut Cluster| steps.extend((0..60).flat_map(|_| world.turn().steps));
    run(&mut world);
    set_state(&mut world, vm, VmState::Done);
    run(&mut world);
    let changes = steps.iter().filter(|step| matches!(step.action, Action::SetPools { .. }));
    let changes: Vec<_> = changes.map(ToString::to_string).collect();
    assert_eq!(changes, ["configure Slurm with 2 pools (cpu, extra): role extra is a pool"]);
    assert!(host_of(&world, vm).is_none());
}

#[test]
fn a_sites_own_role_that_an_earlier_release_took_for_a_pool_leaves_slurm_conf() {
    let mut world = Cluster::settled("pools.cpu.min = 1");
    world.cloud.foreign_roles.insert("login".parse().unwrap());
    add_role(&mut world, "login");
    world.snapshot.pools.as_mut().unwrap().insert("login".parse().unwrap());
    assert_eq!(world.run(900), ["configure Slurm with 1 pool (cpu)"]);
}

#[test]
fn a_pool_that_is_scaled_by_hand_keeps_a_vm_that_runs_and_cannot_join() {
    let mut world = Cluster::new("pools.hand = { min = 1, boot_timeout = '40s' }");
    world.undergo(&Event::Start(Fault::BootHang));
    assert_eq!(world.run(900), ["mark VM 2 READY"]);
    assert_eq!(world.oneflow().state(), ServiceState::Running);
    let plan = world.turn();
    assert_eq!(plan.summary.as_ref().map(|it| (it.pools[0].booting, it.pools[0].unavailable)), Some((0, 1)));
    assert!(plan.problems[0].text.starts_with("VM 2 has not joined within 40 s, and is kept"));
}

#[test]
fn a_pool_that_is_scaled_by_hand_still_loses_a_vm_that_fails_or_is_not_placed() {
    for fault in [Fault::BootFailure, Fault::NoCapacity] {
        let mut world = Cluster::new("pools.hand = { min = 1, boot_timeout = '40s' }");
        world.undergo(&Event::Start(fault));
        assert_eq!(world.run(100), ["terminate VM 2 hard"], "{fault:?}");
    }
}

#[test]
fn a_job_does_not_wait_for_a_kept_vm_while_another_pool_could_run_it() {
    let mut world =
        Cluster::settled("pools.big = { max = 1, cpus = 8 }\npools.hand = { min = 1, max = 2, boot_timeout = '40s' }");
    let hand = "hand".parse().unwrap();
    world.config.pools.get_mut(&hand).unwrap().min = 2;
    world.config.pools.get_mut(&hand).unwrap().max = None;
    world.undergo(&Event::Start(Fault::BootHang));
    let now = world.now;
    world.cloud.add(&hand, None, 1, now);
    world.run(60);
    world.undergo(&Event::End(Fault::BootHang));
    world.undergo(&Event::Submit(Submission { nodes: 2, ..Submission::default() }));
    world.run(60);
    assert!(world.slurm.jobs().next().is_none());
}

#[test]
fn one_wrong_listing_costs_no_export_no_pool_and_no_node() {
    let mut world = Cluster::settled("pools.cpu.min = 1");
    world.undergo(&Event::WrongListing(0));
    assert_eq!(world.run(100), ["drain node cpu-2", "resume node cpu-2"]);
}

#[test]
fn an_export_goes_with_its_vm_even_while_slurm_is_down() {
    for (slurm_is_down, earliest, latest) in [(false, 2, 5), (true, 60, 85)] {
        let mut world = Cluster::settled("pools.cpu.min = 1");
        world.cloud.faults.extend(slurm_is_down.then_some(Fault::SlurmDown));
        world.undergo(&Event::Kill(0));
        let withdraws = |_: &u32| world.turn().steps.iter().any(|it| it.action == Action::Unexport { vm: VmId(2) });
        assert!((1..100).find(withdraws).is_some_and(|second| (earliest..=latest).contains(&second)));
    }
}

#[test]
fn a_pool_leaves_slurm_conf_only_when_complete_listings_have_long_lacked_its_role() {
    let mut world = Cluster::settled("pools.cpu.min = 1\npools.gone = {}");
    world.oneflow().roles.remove(&"gone".parse().unwrap());
    world.undergo(&Event::Start(Fault::ListingGarbled));
    assert_eq!(world.run(100), [""; 0]);
    world.undergo(&Event::End(Fault::ListingGarbled));
    assert_eq!((1..100).find(|_| !world.turn().steps.is_empty()), Some(32));
    assert_eq!(world.snapshot.pools.as_mut().unwrap().len(), 1);
}

#[test]
fn a_roll_call_that_fails_to_begin_is_tried_again_and_named_until_it_has_been_held() {
    let mut world = Cluster::settled("pools.cpu.min = 1");
    world.undergo(&Event::Start(Fault::SlurmRefuses));
    world.undergo(&Event::SlurmctldCrashes);
    assert_eq!(world.run(8), ["drain node cpu-2"; 8]);
    assert_eq!(
        world.problems(),
        "cannot drain node cpu-2, after 9 attempts: scontrol failed: Access/permission denied\n"
    );

    world.undergo(&Event::End(Fault::SlurmRefuses));
    assert_eq!(world.run(13), ["drain node cpu-2"]);
    assert_eq!(host_of(&world, VmId(2)).unwrap().record.mark(), Some(Mark::RollCall));
    assert_eq!(world.problems(), "");
    assert_eq!(host_of(&world, VmId(2)).unwrap().record.mark(), None);
}

/// Turns the world until it takes such a step. Returns the snapshot that the step was planned on, and the memory after.
fn stop_at(world: &mut Cluster, is_it: impl Fn(&Action) -> bool) -> (Snapshot, Memory) {
    for _ in 0..300 {
        let mut found = None;
        world.turn_after(1, |world, step| {
            found = found.take().or_else(|| is_it(&step.action).then(|| world.snapshot.clone()));
        });
        if let Some(snapshot) = found {
            return (snapshot, world.memory.clone());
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
    let mut world = Cluster::settled("pools.cpu = { min = 1, max = 2 }");
    world.oneflow().warnings.insert("cpu".parse().unwrap());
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
        let mut world = Cluster::settled("pools.cpu = { min = 1, max = 2 }");
        world.undergo(&Event::Kill(0));
        let (mut snapshot, memory) = stop_at(&mut world, |action| matches!(action, Action::Drain { .. }));
        let mut now = step(world.clocks());
        read_again(&mut snapshot, &mut now);
        assert_eq!(plan(&snapshot, &world.config, &memory, now).steps[0].action.to_string(), "set node cpu-2 down");

        let mut world = Cluster::new("pools.cpu = { min = 1, max = 2, boot_timeout = '40s' }");
        world.undergo(&Event::Start(Fault::BootHang));
        let (mut snapshot, _) = stop_at(&mut world, |action| matches!(action, Action::Terminate { .. }));
        // A planner that first sees the hung VM now gives it the whole of its time.
        let memory = plan(&snapshot, &world.config, &Memory::default(), world.clocks()).memory;
        let mut now = step(world.clocks());
        read_again(&mut snapshot, &mut now);
        assert_eq!(plan(&snapshot, &world.config, &memory, now).steps, []);
    }
}
