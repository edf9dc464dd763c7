//! What the planner makes of workers' reports, and of their silence.

use std::time::Duration;

use oneburst_model::{Mark, VmId};
use oneburst_simulation::cloud::{Agent, Fault, Timing};
use oneburst_simulation::slurm::NEVER;
use oneburst_slurm::JobId;

use crate::cluster::{Cluster, host_of};
use crate::events::{ADMINISTRATORS_REASON, Event, Submission};

const ONE_WORKER: &str = "pools.cpu = { min = 1, max = 2 }";

fn with_a_running_job(cluster_file: &str, seconds: u32) -> Cluster {
    let mut cluster = Cluster::settled(cluster_file);
    cluster.undergo(&Event::Submit(Submission { seconds, ..Submission::default() }));
    cluster.run(2);
    assert_eq!(cluster.slurm.running.len(), 1);
    cluster
}

fn restarts(cluster: &Cluster) -> Vec<u32> {
    cluster.slurm.running.iter().map(|job| job.record.restarts).collect()
}

#[test]
fn a_new_worker_gets_its_export_and_is_opened_between_two_turns() {
    let mut cluster = Cluster::new(ONE_WORKER);
    cluster.snapshot.exports_home = true;
    let steps = std::iter::repeat_with(|| cluster.run(1)).find(|steps| !steps.is_empty()).unwrap();
    assert_eq!(steps[..2], ["export /home to VM 2 at 10.0.0.2", "open node cpu-2"]);
}

#[test]
fn a_rebooted_vm_has_its_job_requeued_before_it_registers_again() {
    let mut cluster = with_a_running_job(ONE_WORKER, 600);
    cluster.undergo(&Event::Reboot(0));
    let steps = cluster.run(20);
    assert_eq!(steps[..2], ["evict node cpu-2", "delete node cpu-2"]);
    assert!(steps.contains(&"tell VM 2 to register with Slurm".to_owned()), "{steps:?}");
    assert_eq!(restarts(&cluster), [1]);
}

#[test]
fn a_reboot_keeps_an_administrators_drain_and_a_reservation() {
    let mut drained = Cluster::settled(ONE_WORKER);
    [Event::AdministratorDrains(0), Event::Reboot(0)].iter().for_each(|event| drained.undergo(event));
    assert_eq!(drained.run(20), ["evict node cpu-2", "tell VM 2 to register with Slurm"]);
    assert_eq!(host_of(&drained, VmId(2)).unwrap().record.reason, ADMINISTRATORS_REASON);

    let mut reserved = Cluster::settled(ONE_WORKER);
    [Event::Reserve(0), Event::Reboot(0)].iter().for_each(|event| reserved.undergo(event));
    assert_eq!(reserved.run(20), ["evict node cpu-2", "tell VM 2 to register with Slurm", "open node cpu-2"]);
}

#[test]
fn a_worker_whose_node_was_deleted_registers_again() {
    let mut cluster = Cluster::settled(ONE_WORKER);
    cluster.undergo(&Event::AdministratorDeletes(0));
    assert_eq!(cluster.run(5), ["tell VM 2 to register with Slurm", "open node cpu-2"]);
}

#[test]
fn a_job_whose_launch_prolog_or_script_was_lost_runs_again() {
    for (event, first) in [
        (Event::LoseLaunch(0), "tell VM 2 to register with Slurm"),
        (Event::LoseProlog(0), "requeue job 1"),
        (Event::LoseScript(0), "requeue job 1"),
    ] {
        let mut cluster = with_a_running_job(ONE_WORKER, 600);
        cluster.undergo(&event);
        assert_eq!(cluster.run(30), [""; 0]);
        assert_eq!(cluster.run(10), [first, "let job 1 start now"]);
        assert_eq!(restarts(&cluster), [1]);
    }
}

#[test]
fn of_300_workers_just_the_one_with_stray_steps_stays_drained_after_the_roll_call() {
    let mut cluster = with_a_running_job("pools.cpu = { min = 300, max = 300 }", 5);
    cluster.undergo(&Event::SlurmctldCrashes);
    let drained =
        |cluster: &Cluster| -> Vec<_> { cluster.slurm.hosts.values().filter_map(|it| it.record.mark()).collect() };
    cluster.run(50);
    assert_eq!(drained(&cluster), [Mark::Clearing]);
    assert_eq!(cluster.run(2), ["resume node cpu-2"]);
}

#[test]
fn a_killed_vms_silence_has_the_cloud_read_and_its_job_requeued_within_three_turns() {
    for rest in 0..21 {
        let mut cluster = with_a_running_job("pools.cpu.min = 2", 600);
        cluster.run(rest);
        cluster.undergo(&Event::Kill(0));
        assert!(cluster.run(3).contains(&"set node cpu-2 down".to_owned()), "after {rest} s");
    }
}

#[test]
fn silence_alone_costs_nothing_and_is_named_after_a_minute() {
    let mut cluster = with_a_running_job(ONE_WORKER, 600);
    cluster.undergo(&Event::StopAgent(0));
    assert_eq!(cluster.run(300), [""; 0]);
    assert!(!cluster.turn().read_cloud_soon);
    assert!(cluster.problems().starts_with("the worker agent of VM 2 has been silent for over a minute"));
}

#[test]
fn a_problem_that_a_joined_worker_reports_is_named_for_as_long_as_it_lasts() {
    let mut cluster = with_a_running_job(ONE_WORKER, 600);
    for (problem, expected) in [(Some("/home is not mounted"), "cpu-2 reports: /home is not mounted\n"), (None, "")] {
        let report = cluster.snapshot.reports.as_mut().unwrap().vms.get_mut(&VmId(2)).unwrap();
        report.problem = problem.map(str::to_owned);
        assert_eq!(cluster.problems(), expected);
    }
}

#[test]
fn an_outdated_worker_keeps_its_job_name_and_export_and_is_replaced_when_the_job_ends() {
    for cluster_file in [ONE_WORKER.to_owned(), format!("{ONE_WORKER}\nclouds.home = {{}}")] {
        let mut cluster = with_a_running_job(&cluster_file, 200);
        cluster.undergo(&Event::UpgradeController);
        assert_eq!(cluster.run(190), ["drain node cpu-2"]);
        assert_eq!((restarts(&cluster), cluster.snapshot.exports.len()), (vec![0], 1));
        cluster.run(60);
        assert!(cluster.slurm.running.is_empty() && cluster.slurm.waiting.is_empty());
        assert!(cluster.cloud.vms.keys().eq(&[VmId(3)]) && cluster.snapshot.exports.keys().eq(&[VmId(3)]));
    }
}

#[test]
fn an_outdated_worker_goes_from_the_roll_call_to_being_replaced_with_no_job_between() {
    let mut cluster = Cluster::settled(ONE_WORKER);
    [Event::UpgradeController, Event::SlurmctldCrashes].iter().for_each(|event| cluster.undergo(event));
    assert_eq!(cluster.run(40), ["drain node cpu-2"]);
    assert_eq!(host_of(&cluster, VmId(2)).unwrap().record.mark(), Some(Mark::Outdated));
}

#[test]
fn a_restarted_controller_takes_no_worker_for_outdated_and_a_late_one_is_resumed() {
    let mut cluster = Cluster::settled("pools.cpu = { min = 3, max = 3 }");
    cluster.undergo(&Event::StopAgent(0));
    cluster.restart_controller(true);
    assert_eq!(cluster.run(40), ["drain node cpu-2"]);
    cluster.restart_controller(true);
    assert_eq!(cluster.run(40), [""; 0], "each start of the controller gives it the whole time again");
    cluster.cloud.vms.get_mut(&VmId(2)).unwrap().guest.agent = Agent::Current;
    assert_eq!(cluster.run(100), ["resume node cpu-2"]);
}

#[test]
fn an_outdated_login_node_and_a_vm_of_a_pool_that_is_scaled_by_hand_are_kept_and_named() {
    let mut cluster = Cluster::settled("pools.hand.min = 1\nlogin.count = 1");
    cluster.undergo(&Event::UpgradeController);
    assert_eq!(cluster.run(1000), ["drain node hand-2"]);
    let problems = cluster.problems();
    assert!(problems.contains("`oneburst pool refresh hand`"), "{problems}");
    assert!(problems.contains("`oneburst pool refresh login --at-once`, which ends its sessions"), "{problems}");
}

#[test]
fn a_vm_that_a_repeated_request_has_made_is_terminated_by_a_step() {
    let mut cluster = Cluster::settled("pools.cpu.max = 2\nclouds.home = {}");
    [Event::Start(Fault::AnswersLost), Event::Submit(Submission::default())].iter().for_each(|it| cluster.undergo(it));
    let steps = cluster.run(10);
    assert_eq!(steps.iter().filter(|step| step.ends_with("of cloud home hard")).count(), 1, "{steps:?}");
    assert_eq!((cluster.vms("cpu"), cluster.slurm.running.len()), (1, 1));
}

#[test]
fn a_record_that_was_kept_for_a_reboot_loses_its_job_when_no_slurmd_comes() {
    let mut cluster = with_a_running_job(ONE_WORKER, 600);
    cluster.slurm.host_mut("cpu-2").unwrap().record.state.rebooting = true;
    // The agent is back at once, and then waits for an export that the controller does not make.
    cluster.cloud.timing = Timing { boot: Duration::ZERO, ..cluster.cloud.timing };
    cluster.undergo(&Event::Reboot(0));
    cluster.restart_controller(false);
    cluster.cloud.faults.insert(Fault::ExportRefused);
    cluster.snapshot.exports.clear();
    let mut steps_in =
        |seconds| cluster.run(seconds).into_iter().filter(|step| step.contains("cpu-2")).collect::<Vec<_>>();
    assert_eq!(steps_in(55), [""; 0]);
    assert_eq!(steps_in(15), ["evict node cpu-2", "delete node cpu-2"]);
    assert_eq!(cluster.slurm.jobs().next().unwrap().record.restarts, 1);
}

#[test]
fn stray_steps_that_never_end_get_their_vm_replaced_or_else_named() {
    for (cluster_file, is_replaced) in [(ONE_WORKER, true), ("pools.cpu.min = 1", false)] {
        let mut cluster = Cluster::settled(cluster_file);
        cluster.undergo(&Event::SlurmctldCrashes);
        cluster.slurm.host_mut("cpu-2").unwrap().stray = Some((JobId(7), NEVER));
        assert_eq!(cluster.run(200), ["drain node cpu-2"]);
        assert_eq!(cluster.turn().summary.unwrap().pools[0].unavailable, 1);
        assert_eq!(cluster.run(30).contains(&"terminate VM 2".to_owned()), is_replaced);
        assert_eq!(cluster.problems().contains("steps of a forgotten job that do not end"), !is_replaced);
    }
}

#[test]
fn a_booking_is_not_moved_onto_the_record_of_a_vm_that_has_rebooted() {
    let mut cluster = Cluster::settled("pools.cpu = { min = 1, max = 1 }");
    [Event::Start(Fault::SlurmDown), Event::Book(1, 0), Event::Reboot(0)].iter().for_each(|it| cluster.undergo(it));
    cluster.run(10);
    cluster.undergo(&Event::End(Fault::SlurmDown));
    assert_eq!(
        cluster.run(10)[2..],
        ["tell VM 2 to register with Slurm", "move reservation r1 to cpu-2", "open node cpu-2"]
    );
}

#[test]
fn a_dead_login_node_that_cannot_be_seen_does_not_make_its_successor_a_surplus() {
    let mut cluster = Cluster::settled("clouds = { home = {}, partner = {} }\npools.cpu.max = 1\nlogin.count = 1");
    cluster.undergo(&Event::Kill(0));
    cluster.run(1);
    cluster.undergo(&Event::Start(Fault::FirstCloudDown));
    cluster.restart_controller(false);
    cluster.run(10);
    cluster.undergo(&Event::End(Fault::FirstCloudDown));
    assert!(cluster.run(60).iter().all(|step| !step.starts_with("terminate")));
    assert_eq!(cluster.vms("login"), 1);
}
