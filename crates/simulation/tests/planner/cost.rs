//! The budget and schedules.

use oneburst_simulation::slurm::Submission;
use oneburst_simulation::{Event, World};
use oneburst_slurm::JobState;

use crate::{turn, world};

fn run_for(world: &mut World, seconds: u32) {
    (0..seconds).for_each(|_| drop(turn(world)));
}

fn vms(world: &World, pool: &str) -> u32 {
    world.flow.live(&pool.parse().unwrap())
}

fn submit(world: &mut World, seconds: u32) {
    world.undergo(&Event::Submit(Submission { copies: 1, nodes: 1, cpus: 4, gpus: 0, seconds, held: false }));
}

#[test]
fn past_the_budget_only_the_vms_of_running_jobs_stay_and_raising_it_brings_everything_back() {
    let mut world = world("pools.cpu = { min = 3, max = 6, idle_timeout = '1h' }\npools.hand = { min = 1, cpus = 1 }");
    run_for(&mut world, 60);
    submit(&mut world, 100);
    run_for(&mut world, 5);
    for event in [Event::Book(1, 30), Event::AdministratorDrains(2), Event::Pause(0), Event::Budget(true)] {
        world.undergo(&event);
    }
    run_for(&mut world, 2);
    submit(&mut world, 5);
    run_for(&mut world, 25);
    assert_eq!((vms(&world, "cpu"), vms(&world, "hand")), (1, 0));
    let states: Vec<_> = world.slurm.jobs.iter().map(|it| (it.job.state, it.job.restarts)).collect();
    assert_eq!(states, [(JobState::Running, 0), (JobState::Pending, 0)]);
    let plan = turn(&mut world);
    assert!(plan.explanations.iter().all(|(_, why)| why.contains("budget for the month is spent")), "{plan:?}");
    assert!(plan.problems.iter().any(|it| it.text.contains("booking") && it.text.contains("budget")), "{plan:?}");

    run_for(&mut world, 100);
    assert_eq!((vms(&world, "cpu"), world.slurm.jobs.len(), world.slurm.reservations.len()), (0, 1, 1));
    [Event::Pause(0), Event::Budget(false)].iter().for_each(|event| world.undergo(event));
    run_for(&mut world, 120);
    assert_eq!((vms(&world, "cpu"), world.slurm.jobs.len()), (3, 0));
}

#[test]
fn a_vm_that_boots_as_the_budget_runs_out_starts_no_job() {
    for head_start in 0..30 {
        let mut world = world("pools.cpu = { max = 2, idle_timeout = '1s' }");
        run_for(&mut world, 90);
        submit(&mut world, 1000);
        run_for(&mut world, head_start);
        world.over_budget = true;
        run_for(&mut world, 1);
        let was_running = world.slurm.jobs[0].job.state == JobState::Running;
        run_for(&mut world, 40);
        assert_eq!(vms(&world, "cpu"), u32::from(was_running), "after {head_start} s");
    }
}

#[test]
fn a_schedule_s_vms_are_nodes_when_its_hours_begin_and_go_after_they_end() {
    // The model begins on a Friday, at 08:00 UTC.
    let mut world = world(
        "time_zone = 'Europe/Berlin'\n[pools.cpu]\nmax = 6\nidle_timeout = '30s'\n\
         schedule = [{ when = 'Mon-Fri 09:10-09:15', min = 4 }, { when = 'Sat', min = 6 }]",
    );
    run_for(&mut world, 8 * 60);
    assert_eq!(vms(&world, "cpu"), 0);
    run_for(&mut world, 2 * 60 - 1);
    assert_eq!(turn(&mut world).summary.unwrap().pools[0].idle, 4);
    run_for(&mut world, 5 * 60 - 1);
    assert_eq!(vms(&world, "cpu"), 4);
    run_for(&mut world, 30);
    assert_eq!(vms(&world, "cpu"), 0);
}
