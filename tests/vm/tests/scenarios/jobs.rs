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
