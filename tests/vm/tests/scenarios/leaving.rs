//! Workers that go while they run a job.

use oneburst_emulator::VmAction;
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

pub fn a_killed_qemu_is_reaped(cluster: &mut Cluster) {
    let job = cluster.start_job(1);
    let worker = cluster.wait_until_running(job)[0];

    cluster.cloud.kill(worker.vm.id);

    // Slurm by itself would set the node down some minutes later, and never delete it.
    cluster.controller.until("sinfo -h -N -p all -o %N", |nodes| nodes.lines().all(|node| node != worker.node));
    cluster.wait_until_requeued(job);
    cluster.finish(job, 1);
}
