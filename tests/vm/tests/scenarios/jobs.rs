//! Jobs under systemd and cgroups.

use oneburst_vm_tests::Cluster;

pub fn a_user_logs_in_and_runs_a_job_on_both_workers(cluster: &mut Cluster) {
    let login = cluster.cloud.login(&cluster.cloud.controller());
    let mut nodes: Vec<_> = cluster.workers.iter().map(|worker| worker.node.as_str()).collect();
    nodes.sort_unstable();
    assert_eq!(login.run("srun -N2 hostname | sort"), nodes.join("\n"));
}

pub fn cgroups_stop_a_job_that_passes_its_memory_limit(cluster: &mut Cluster) {
    let fill =
        |mib| cluster.controller.attempt(&format!("srun --mem=100M dd if=/dev/zero of=/dev/null count=1 bs={mib}M"));
    let modest = fill(30);
    assert!(modest.succeeded, "{modest:?}");
    // The VM has that much to spare, so only the job's own limit can stop it.
    let greedy = fill(300);
    assert!(!greedy.succeeded && greedy.stderr.contains("Out Of Memory"), "{greedy:?}");
}

pub fn a_jobs_tmp_is_its_own_and_on_the_disk(cluster: &mut Cluster) {
    let worker = &cluster.workers[0];
    let in_a_job =
        |script: &str| cluster.controller.run(&format!("srun -w {} --mem=100M sh -ec '{script}'", worker.node));
    // In memory, a file of this size would pass the job's limit.
    let fill = "dd if=/dev/zero of=/tmp/big bs=1M count=150 status=none; touch /var/tmp/big /dev/shm/big";
    assert_eq!(in_a_job(&format!("{fill}; stat -f -c %T /tmp /var/tmp")), "ext2/ext3\next2/ext3");
    assert_eq!(in_a_job("find /tmp /var/tmp /dev/shm -name big"), "");
    worker.login.until("find /tmp /var/tmp /var/spool /dev/shm -name big", str::is_empty);

    // The VM's own /tmp is what a job gets on a site without `PrologFlags=Contain`.
    assert_eq!(worker.login.run("stat -f -c %T /tmp"), "ext2/ext3");
    let ages = worker.login.run("systemd-tmpfiles --cat-config | awk '!/^#/ && $2 ~ /^(.var)?.tmp$/ { print $2, $6 }'");
    assert_eq!(ages, "/tmp -\n/var/tmp -");
    let size = worker.login.run("echo $(($(stat -f -c '%b * %S' /tmp) / 1048576 / 16 * 16))");
    assert_eq!(cluster.controller.run(&format!("sinfo -h -p all -n {} -o %d", worker.node)), size);
}

pub fn only_a_jobs_owner_logs_in_to_its_worker_and_is_adopted(cluster: &mut Cluster) {
    let (controller, worker) = (&cluster.controller, &cluster.workers[0]);
    let as_user = |script: &str| format!("runuser -l visitor -c {}", shlex::try_quote(script).unwrap());
    controller.run("useradd --create-home --shell /bin/bash visitor");
    controller.run(&as_user("ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519; cp .ssh/*.pub .ssh/authorized_keys"));
    worker.login.until("id visitor", |_| true);
    let ssh = |command: &str| {
        as_user(&format!("ssh -o BatchMode=yes -o StrictHostKeyChecking=no {} '{command}'", worker.node))
    };
    let refused = controller.attempt(&ssh("true"));
    assert!(!refused.succeeded && refused.stderr.contains("visitor has no job on this worker"), "{refused:?}");

    let submit = format!("sbatch --parsable -w {} --wrap 'echo mine >/tmp/note; sleep 9999'", worker.node);
    let job = controller.run(&as_user(&submit));
    let seen = controller.until(&ssh("cat /tmp/note /proc/self/cgroup"), |seen| seen.starts_with("mine"));
    assert!(seen.contains("/step_extern/"), "{seen}");
    controller.run(&ssh("setsid sleep 9998 >/dev/null 2>&1 &"));
    worker.login.until("pgrep -fx 'sleep 9998'", |_| true);
    controller.run(&format!("scancel {job}"));
    worker.login.until("pgrep --uid visitor || true", str::is_empty);
    assert!(!controller.attempt(&ssh("true")).succeeded);
}
