//! What a running job must live through.

use oneburst_emulator::VmAction;
use oneburst_vm_tests::{Cluster, built};

pub fn an_agent_restart_loses_no_job(cluster: &mut Cluster) {
    let job = cluster.start_job(2);
    restarts_only_the_agents(cluster, || {
        cluster.controller.run("systemctl restart oneburst-controller");
        cluster.workers[0].login.run("systemctl stop oneburst-worker; systemctl start oneburst-worker");
        cluster.workers[1].login.run("systemctl kill --signal=KILL --kill-whom=main oneburst-worker");
    });
    let refused = cluster.workers[0].login.attempt("systemctl restart oneburst-leave");
    assert!(!refused.succeeded, "only a shutdown may stop the unit that leaves");
    cluster.finish(job, 0);
}

pub fn a_crash_of_slurms_daemons_loses_no_job(cluster: &mut Cluster) {
    let job = cluster.start_job(2);
    let crashes = [
        (&cluster.workers[0].login, "oneburst-slurmd"),
        (&cluster.workers[1].login, "oneburst-munged"),
        (&cluster.controller, "oneburst-slurmctld"),
    ];
    for (login, unit) in crashes {
        let old = login.pid_of(unit);
        login.run(&format!("systemctl kill --signal=KILL --kill-whom=main {unit}"));
        login.wait_until_replaced(unit, old);
    }
    cluster.finish(job, 0);
}

pub fn a_package_upgrade_loses_no_job(cluster: &mut Cluster) {
    let package = std::fs::read(built("tmp/vm/oneburst-newer.deb", "test-vm")).unwrap();
    let job = cluster.start_job(2);
    restarts_only_the_agents(cluster, || {
        for (name, login) in cluster.logins() {
            let version = || login.run("dpkg-query --show --showformat='${Version}' oneburst");
            let old = version();
            login.feed("cat >/tmp/newer.deb; dpkg --install /tmp/newer.deb; rm /tmp/newer.deb", &package);
            assert_ne!(version(), old, "on {name}");
        }
    });
    cluster.finish(job, 0);
}

pub fn a_controller_reboot_loses_no_job(cluster: &mut Cluster) {
    let running = cluster.start_job(2);
    let queued = cluster.controller.run("sbatch --parsable --hold --output=/dev/null --wrap=true");
    let identity = "sha256sum /etc/munge/munge.key /etc/ssh/ssh_host_ed25519_key.pub; hostname";
    let before = cluster.controller.run(identity);

    let vm = cluster.cloud.controller();
    let first_boot = cluster.cloud.powered_on(vm.id);
    cluster.cloud.emulator.act(vm.id, VmAction::Reboot).unwrap();
    cluster.cloud.wait_for_boot_after(vm.id, first_boot);
    cluster.controller = cluster.cloud.login(&vm);

    cluster.finish(running, 0);
    cluster.controller.run(&format!("scontrol release {queued}"));
    cluster.controller.until(&format!("squeue -h -t all -j {queued} -o %T"), |state| state == "COMPLETED");
    assert_eq!(cluster.controller.run(identity), before);
}

pub fn a_full_home_keeps_no_daemon_from_saving(cluster: &mut Cluster) {
    let job = cluster.start_job(1);
    let controller = &cluster.controller;
    let fill = "fallocate --length $(df -B1 --output=avail . | tail -n 1) big; cat /dev/zero >rest; ! echo >last";
    controller.run(&format!("useradd --create-home hoarder; runuser -l hoarder -c '{fill}' 2>/dev/null"));
    controller.until("oneburst status || true", |status| status.contains("next to no room left"));
    // The agent's own reserve is not what saves them.
    controller.run("test -e /var/lib/oneburst-reserve/room");

    cluster.finish(job, 0);
    controller.run("touch /run/mark; sbatch --hold --output=/dev/null --wrap=true");
    controller.until("find /var/spool/slurmctld/job_state -newer /run/mark", |found| !found.is_empty());
    controller.run("! grep 'No space left' /var/log/oneburst/*.log; scancel --me; userdel --remove hoarder");
}

pub fn scontrol_reboot_brings_the_same_vm_back(cluster: &mut Cluster) {
    let (vm, node) = (cluster.workers[0].vm.clone(), cluster.workers[0].node.clone());
    let boot =
        |cluster: &Cluster| cluster.controller.run(&format!("scontrol show node {node} | grep -o 'BootTime=[^ ]*'"));
    let first_boot = boot(cluster);
    cluster.controller.run(&format!("scontrol reboot ASAP {node}"));
    let state = format!("scontrol show node {node} | grep -oE '(State|BootTime)=[^ ]*' | xargs");
    cluster.controller.until(&state, |now| now.starts_with("State=IDLE+DYNAMIC_NORM ") && !now.contains(&first_boot));
    cluster.workers[0].login = cluster.cloud.login(&vm);
    let job = cluster.start_job(2);
    cluster.finish(job, 0);
}

/// Requires that after `disturb` every VM has a new agent, and the daemons that it had.
fn restarts_only_the_agents(cluster: &Cluster, disturb: impl FnOnce()) {
    let workers = cluster.workers.iter().map(|worker| (&worker.login, "oneburst-worker", "oneburst-slurmd"));
    let vms: Vec<_> = workers.chain([(&cluster.controller, "oneburst-controller", "oneburst-slurmctld")]).collect();
    let daemons = || -> Vec<_> {
        // Unlike a process id, this outlives a reconfigure.
        let script = |daemon| format!("systemctl show --value --property=InvocationID oneburst-munged {daemon}");
        vms.iter().map(|(login, _, daemon)| login.run(&script(daemon))).collect()
    };
    let (agents_before, daemons_before): (Vec<_>, _) =
        (vms.iter().map(|(login, agent, _)| login.pid_of(agent)).collect(), daemons());
    disturb();
    for ((login, agent, _), old) in vms.iter().zip(agents_before) {
        login.wait_until_replaced(agent, old);
    }
    assert_eq!(daemons(), daemons_before);
}
