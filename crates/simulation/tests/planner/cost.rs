//! The budget and schedules.

use oneburst_slurm::JobState;

use crate::cluster::Cluster;
use crate::events::{Event, Submission};

fn submit(world: &mut Cluster, seconds: u32) {
    world.undergo(&Event::Submit(Submission { copies: 1, nodes: 1, cpus: 4, gpus: 0, seconds, held: false }));
}

#[test]
fn past_the_budget_only_the_vms_of_running_jobs_stay_and_raising_it_brings_everything_back() {
    let mut world =
        Cluster::new("pools.cpu = { min = 3, max = 6, idle_timeout = '1h' }\npools.hand = { min = 1, cpus = 1 }");
    world.run(60);
    submit(&mut world, 100);
    world.run(5);
    for event in [Event::Book(1, 30), Event::AdministratorDrains(2), Event::Pause(0), Event::Budget(true)] {
        world.undergo(&event);
    }
    world.run(2);
    submit(&mut world, 5);
    world.run(25);
    assert_eq!((world.vms("cpu"), world.vms("hand")), (1, 0));
    let states: Vec<_> = world.slurm.jobs().map(|it| (it.record.state, it.record.restarts)).collect();
    assert_eq!(states, [(JobState::Running, 0), (JobState::Pending, 0)]);
    let plan = world.turn();
    assert!(plan.explanations.iter().all(|(_, why)| why.contains("budget for the month is spent")), "{plan:?}");
    assert!(plan.problems.iter().any(|it| it.text.contains("booking") && it.text.contains("budget")), "{plan:?}");

    world.run(100);
    assert_eq!((world.vms("cpu"), world.slurm.jobs().count(), world.slurm.reservations.len()), (0, 1, 1));
    [Event::Pause(0), Event::Budget(false)].iter().for_each(|event| world.undergo(event));
    world.run(120);
    assert_eq!((world.vms("cpu"), world.slurm.jobs().count()), (3, 0));
}

#[test]
fn a_vm_that_boots_as_the_budget_runs_out_starts_no_job() {
    for head_start in 0..30 {
        let mut world = Cluster::new("pools.cpu = { max = 2, idle_timeout = '1s' }");
        world.run(90);
        submit(&mut world, 1000);
        world.run(head_start);
        world.snapshot.over_budget = true;
        world.run(1);
        let was_running = !world.slurm.running.is_empty();
        world.run(40);
        assert_eq!(world.vms("cpu"), u32::from(was_running), "after {head_start} s");
    }
}

#[test]
fn a_schedule_s_vms_are_nodes_when_its_hours_begin_and_go_after_they_end() {
    // The model begins on a Friday, at 08:00 UTC.
    let mut world = Cluster::new(
        "time_zone = 'Europe/Berlin'\n[pools.cpu]\nmax = 6\nidle_timeout = '30s'\n\
         schedule = [{ when = 'Mon-Fri 09:10-09:15', min = 4 }, { when = 'Sat', min = 6 }]",
    );
    world.run(8 * 60);
    assert_eq!(world.vms("cpu"), 0);
    world.run(2 * 60 - 1);
    assert_eq!(world.turn().summary.unwrap().pools[0].idle, 4);
    world.run(5 * 60 - 1);
    assert_eq!(world.vms("cpu"), 4);
    world.run(30);
    assert_eq!(world.vms("cpu"), 0);
}
