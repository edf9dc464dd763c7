//! Workers that nothing reaches, while their cloud shows them as running.

use oneburst_model::VmId;
use oneburst_simulation::cloud::Fault;

use crate::cluster::Cluster;
use crate::events::{Event, Submission};

const THREE: &str = "pools.cpu = { min = 3, max = 4 }";

/// A cluster with a long job on each worker.
fn busy(cluster_file: &str) -> Cluster {
    let mut cluster = Cluster::settled(cluster_file);
    let copies = cluster.vms("cpu");
    cluster.undergo(&Event::Submit(Submission { copies, cpus: 4, seconds: 3000, ..Submission::default() }));
    cluster.run(2);
    assert_eq!(cluster.slurm.running.len() as u32, copies);
    cluster
}

fn restarts(cluster: &Cluster) -> u32 {
    cluster.slurm.jobs().map(|job| job.record.restarts).sum()
}

fn place_of(steps: &[String], start: &str) -> usize {
    steps.iter().position(|step| step.starts_with(start)).unwrap_or_else(|| panic!("no `{start}` in {steps:?}"))
}

#[test]
fn a_lost_worker_loses_home_then_its_jobs_and_then_its_vm() {
    let files = [THREE, "pools.cpu = { min = 1, max = 1 }", "pools.cpu.min = 3", "clouds.home = {}\npools.cpu.min = 1"];
    for file in files {
        let mut cluster = busy(file);
        cluster.undergo(&Event::CutOff(0));
        assert_eq!(cluster.run(10), [""; 0], "{file}");
        let steps = cluster.run(10);
        let places =
            ["drain node cpu-2", "fence VM", "set node cpu-2 down", "terminate VM"].map(|it| place_of(&steps, it));
        assert!(places.is_sorted(), "{file}: {steps:?}");
        assert_eq!(restarts(&cluster), 1, "{file}");
    }
}

#[test]
fn the_loop_follows_the_probes_only_while_they_could_cost_a_worker() {
    let mut cluster = busy(THREE);
    assert!(!cluster.turn().awaits_probes);
    cluster.undergo(&Event::CutOff(0));
    cluster.run(3);
    assert!((0..5).all(|_| cluster.turn().awaits_probes));
    cluster.undergo(&Event::CutOffAll);
    cluster.run(5);
    assert!(!cluster.turn().awaits_probes);
}

#[test]
fn a_worker_is_lost_even_if_its_node_has_not_answered_since_it_was_resumed() {
    let mut cluster = busy(THREE);
    cluster.undergo(&Event::CutOff(0));
    let host = cluster.slurm.hosts.values_mut().find(|host| host.record.name.as_str() == "cpu-2").unwrap();
    (host.record.state.silent, host.record.state.summoned) = (true, true);
    cluster.run(20);
    assert_eq!(restarts(&cluster), 1);
}

#[test]
fn the_time_is_the_pools_own_setting() {
    let mut cluster = busy("pools.cpu = { min = 3, max = 4, silence_timeout = \"2m\" }");
    cluster.undergo(&Event::CutOff(0));
    assert_eq!(cluster.run(120), [""; 0]);
    cluster.run(10);
    assert_eq!(restarts(&cluster), 1);
}

#[test]
fn a_false_alarm_costs_nothing_however_long_it_lasts_and_however_it_ends() {
    let alarms = [
        &[Event::CutOffAll][..],
        &[Event::CutOff(0), Event::CutOff(1)],
        &[Event::Migrate(0)],
        &[Event::StopAgent(0)],
        &[Event::Start(Fault::GateDown), Event::CutOff(0)],
    ];
    for alarm in alarms {
        let mut cluster = busy(THREE);
        alarm.iter().for_each(|event| cluster.undergo(event));
        assert_eq!(cluster.run(200), [""; 0], "{alarm:?}");
        // The first VM is the last to be reached again.
        cluster.cloud.faults.clear();
        for (id, vm) in &mut cluster.cloud.vms {
            vm.is_migrating = false;
            vm.cut_off_since.take_if(|_| *id != VmId(2));
        }
        assert_eq!(cluster.run(8), [""; 0], "{alarm:?}");
        cluster.undergo(&Event::Reconnect);
        assert_eq!(cluster.run(30), [""; 0], "{alarm:?}");
    }
}

#[test]
fn a_whole_cloud_that_is_out_of_reach_keeps_its_jobs_even_once_it_has_one_vm_left() {
    let mut cluster = busy("clouds = { home = {}, partner = {} }\npools.cpu = { min = 5, max = 7 }");
    for _ in 0..2 {
        cluster.undergo(&Event::SubmitToThePartner(Submission { cpus: 4, seconds: 3000, ..Submission::default() }));
    }
    cluster.run(30);
    assert_eq!(cluster.slurm.running.len(), 7);
    [Event::CutOff(5), Event::CutOff(6)].iter().for_each(|event| cluster.undergo(event));
    assert_eq!(cluster.run(60), [""; 0]);
    assert!(cluster.problems().contains("the controller cannot reach 2 workers"));

    cluster.undergo(&Event::Start(Fault::BootHang));
    cluster.undergo(&Event::Kill(6));
    cluster.run(60);
    assert_eq!(restarts(&cluster), 1);
}

#[test]
fn no_job_is_requeued_while_its_vm_still_has_home() {
    let mut cluster = busy(THREE);
    [Event::Start(Fault::ExportRefused), Event::CutOff(0)].iter().for_each(|event| cluster.undergo(event));
    cluster.run(40);
    assert_eq!(restarts(&cluster), 0);
    assert!(cluster.problems().contains("cannot fence VM 2"));
    cluster.undergo(&Event::End(Fault::ExportRefused));
    cluster.run(3);
    assert_eq!(restarts(&cluster), 1);
}

#[test]
fn a_vm_whose_jobs_slurm_has_requeued_by_its_own_timeout_is_fenced_and_comes_back_as_a_new_boot() {
    let mut cluster = busy("pools.cpu.min = 2");
    [Event::CutOffAll, Event::Start(Fault::GateDown)].iter().for_each(|event| cluster.undergo(event));
    cluster.run(300);
    let cut_until = cluster.now;
    cluster.slurm.set_down("cpu-2", "Not responding", cut_until);
    place_of(&cluster.run(1), "fence VM 2");
    assert!(!cluster.snapshot.exports.contains_key(&VmId(2)));

    cluster.restart_controller(true);
    [Event::Reconnect, Event::End(Fault::GateDown)].iter().for_each(|event| cluster.undergo(event));
    cluster.run(40);
    assert!(cluster.cloud.vms[&VmId(2)].guest.booted_at > cut_until);
    assert!(cluster.cloud.vms[&VmId(3)].guest.booted_at < cut_until);
    assert_eq!((cluster.slurm.running.len(), restarts(&cluster)), (2, 1));
}

#[test]
fn an_idle_worker_of_a_pool_that_is_scaled_by_hand_loses_only_its_node() {
    let mut cluster = Cluster::settled("pools.cpu.min = 3");
    cluster.undergo(&Event::CutOff(0));
    assert_eq!(cluster.run(60), ["drain node cpu-2", "set node cpu-2 down", "delete node cpu-2"]);
    assert!(cluster.problems().contains("VM 2 has fallen silent, and is kept"));
    cluster.undergo(&Event::Reconnect);
    assert_eq!(cluster.run(20), ["tell VM 2 to register with Slurm", "open node cpu-2"]);
}
