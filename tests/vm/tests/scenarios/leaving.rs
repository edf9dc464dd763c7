//! Workers that go while they run a job.

use oneburst_emulator::{Fault, FaultScope, VmAction};
use oneburst_model::VmState;
use oneburst_vm_tests::{Cluster, wait_for};

pub fn an_acpi_shutdown_removes_the_node_and_requeues_its_job(cluster: &mut Cluster) {
    let job = cluster.start_job(1);
    let worker = cluster.wait_until_running(job)[0];
    // With no reaper at work, only the worker itself can do it.
    cluster.controller.run("systemctl stop oneburst-controller");

    let emulator = &cluster.cloud.emulator;
    emulator.act(worker.vm.id, VmAction::Terminate).unwrap();
    wait_for("the guest to switch itself off", || match emulator.vm(worker.vm.id).unwrap() {
        vm if vm.state == VmState::Done => Ok(()),
        vm => Err(vm.state_name),
    });
    let nodes = cluster.nodes();
    cluster.controller.run("systemctl start oneburst-controller");

    assert!(nodes.len() == 1 && nodes[0] != worker.node, "{nodes:?}");
    cluster.wait_until_requeued(job);
    // Slurm would otherwise hold it back for two minutes.
    cluster.controller.attempt(&format!("scontrol update jobid={} starttime=now", job.0));
    cluster.finish(job, 1);
}

pub fn a_silent_worker_that_comes_back_writes_nothing_more_to_home_and_resets_itself(cluster: &mut Cluster) {
    let Cluster { controller, cloud, .. } = &*cluster;
    controller.run("install -d -m 777 /home/runs");
    let script = "#!/bin/sh\nwhile :; do echo ${SLURM_RESTART_COUNT:-0} >>/home/runs/log; sleep 0.2; done\n";
    let job = controller.feed("sbatch --parsable --chdir=/tmp --output=/dev/null", script.as_bytes());
    let runs = "uniq /home/runs/log | xargs";
    controller.until(runs, |runs| runs == "0");
    let node = controller.run(&format!("squeue -h -j {job} -o %N"));
    let worker = cluster.workers.iter().find(|worker| worker.node == node).unwrap();
    let boot_id = "cat /proc/sys/kernel/random/boot_id";
    let first_boot = worker.login.run(boot_id);
    // Its agent is stopped, so that the old run goes on for a while when the VM is back.
    worker.login.run("systemctl stop oneburst-worker");

    // Its terminate fails, as it would for a host that is cut off.
    cloud.emulator.start_fault(Fault::TerminateFails, FaultScope::default()).unwrap();
    cloud.set_connected(worker.vm.id, false);
    controller.until(runs, |runs| runs == "0 1");
    let has_home = |exports: &str| exports.contains(&format!("{}(", worker.login.address()));
    assert!(!has_home(&controller.run("exportfs -s")));

    cloud.set_connected(worker.vm.id, true);
    let login = cloud.login(&worker.vm);
    assert!(!login.attempt("timeout -s KILL 20 sh -c 'echo late >>/home/runs/log'").succeeded);
    login.attempt("systemctl start --no-block oneburst-worker");
    // A reset closes no connection, so that login is of no more use.
    controller.until("exportfs -s", has_home);
    assert_ne!(cloud.login(&worker.vm).run(boot_id), first_boot);
    cloud.emulator.end_fault(Fault::TerminateFails);
    wait_for("the VM to be terminated", || match cloud.emulator.vm(worker.vm.id).unwrap() {
        vm if vm.state == VmState::Done => Ok(()),
        vm => Err(vm.state_name),
    });
    assert_eq!(controller.run(runs), "0 1");
    controller.run(&format!("scancel {job}"));
}

pub fn a_killed_qemu_is_reaped(cluster: &mut Cluster) {
    let job = cluster.start_job(1);
    let worker = cluster.wait_until_running(job)[0];

    cluster.cloud.kill(worker.vm.id);

    // Slurm by itself would set the node down some minutes later, and never delete it.
    cluster.controller.until("sinfo -h -N -p all -o %N", |nodes| nodes.lines().all(|node| node != worker.node));
    cluster.wait_until_requeued(job);
    cluster.finish(job, 1);
}
