//! From an account to a researcher's job, by the workstation's commands alone.

use oneburst_tests::{Workstation, wait_for_words, wait_until};
use serde_json::Value;

const SSH: &str = "oneburst ssh cluster.toml --identity key";

/// The `state` that `status` gives, and its exit status.
fn state(here: &Workstation) -> String {
    let said = here.run("oneburst status cluster.toml --identity key --json >status.json && echo 0 || echo $?");
    let status: Value = serde_json::from_str(&here.run("cat status.json")).unwrap();
    format!("{} {said}", status["state"].as_str().unwrap())
}

#[test]
fn init_and_deploy_give_the_caller_a_login_and_status_tells_a_stopped_cluster_from_a_lost_controller() {
    let here = Workstation::new(&[]);
    let lab = &here.lab;
    here.run("ssh-keygen -q -t ed25519 -N '' -f key; oneburst init --yes --user ada --ssh-key key.pub");
    // A lab's workers have no more CPUs than its host to bind tasks to.
    here.run("sed -i 's/^cpus = .*/cpus = 1/; s/^idle_timeout = .*/idle_timeout = \"3s\"/' cluster.toml");
    assert_eq!(state(&here), "absent 3");
    here.run("oneburst deploy cluster.toml --yes");
    wait_until("the cluster to be healthy", || state(&here) == "running 0");
    assert!(here.run("oneburst status cluster.toml -i key").starts_with("Cluster one is healthy."));
    assert_eq!(here.run(&format!("{SSH} -- 'hostname; exit 7' || echo $?")), "slurm-one-controller\n7");

    let as_ada = |script: &str| here.run(&format!("{SSH} --user ada -- '{script}' 2>&1 </dev/null || true"));
    wait_for_words("ada@login-", || as_ada("echo $USER@$(hostname)"));
    wait_until("the pool to be empty", || lab.status()["pools"][0]["vms"] == 0);
    let cold = as_ada("srun sacct --noheader --format=account");
    assert!(cold.contains("so VMs boot for it, which usually takes") && cold.ends_with("users"), "{cold}");
    let beside = as_ada("salloc --quiet sh -c \"ssh \\$SLURM_NODELIST hostname; srun --quiet hostname\" 2>/dev/null");
    assert!(
        matches!(beside.split_once('\n'), Some((one, other)) if one == other && one.starts_with("worker")),
        "{beside}"
    );

    // Another machine at that address gets no login.
    lab.root("ssh-keygen -q -t ed25519 -N '' -f /root/other");
    lab.root(
        "sed -i 's|^HostKey .*|HostKey /root/other|' /etc/ssh/sshd_config.d/lab.conf; kill -HUP $(cat /run/sshd.pid)",
    );
    wait_for_words("Host key verification failed", || here.run(&format!("{SSH} -- true 2>&1 || true")));
    assert_eq!(state(&here), "unreachable 3");
    lab.root("oneburst user remove ada --delete-home");

    here.run("oneburst stop cluster.toml");
    assert_eq!(state(&here), "stopped 3");
    here.run("oneburst start cluster.toml");
    wait_until("the cluster to be healthy", || state(&here) == "running 0");
    assert_eq!(here.run(&format!("{SSH} -- oneburst user list --json")), "[]");
    lab.act("poweroff", "controller");
    wait_until("the controller to be off", || state(&here) == "off 3");
    lab.act("kill", "controller");
    wait_until("the controller to be lost", || state(&here) == "lost 3");
}
