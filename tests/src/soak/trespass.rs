//! Finds, in the log of a site's slurmctld, each change to a static node or to a job that only ever ran on those.
//!
//! The soak marks where it plays the site's administrator, so any other such request is oneburst's.

use std::collections::BTreeSet;

use super::evidence::Run;
use super::site_administrator::{BEGINS, ENDS};
use crate::Lab;

/// How slurmctld's lines about a request to change a job begin, in 24.11 and in 26.05.
const JOB_CHANGES: [&str; 7] = [
    "_slurm_rpc_update_job",
    "_update_job",
    "_release_job",
    "_hold_job",
    "_slurm_rpc_requeue",
    "_slurm_rpc_kill_job",
    "_slurm_rpc_suspend",
];
/// `drain_nodes` is no request, but slurmctld's own doing.
const NODE_CHANGES: [&str; 3] = ["update_node", "reboot request", "delete_node"];

fn is_static(node: &str) -> bool {
    node.starts_with("site")
}

/// Afterwards it makes a change of each kind itself, so that a log with other words cannot pass in silence.
pub fn in_the_log(lab: &Lab, runs: &[Run]) -> Vec<String> {
    let log = || lab.root("cat /var/log/oneburst/slurmctld.log");
    let found = find(&log(), runs);
    let id = lab.user("sbatch --parsable --hold --wrap true");
    lab.root(&format!("scontrol update jobid={id} starttime=now; scontrol update nodename=site2 state=drain reason=x"));
    let bait = Run { id: id.parse().unwrap(), nodes: vec!["site1".to_owned()], ..Run::default() };
    let seen = find(&log(), &[bait]).concat();
    assert!(seen.contains(&format!("JobId={id} ")) && seen.contains("site2"), "the checker misses changes: {seen}");
    found
}

fn find(log: &str, runs: &[Run]) -> Vec<String> {
    let on_a_vm: BTreeSet<_> =
        runs.iter().filter(|run| !run.nodes.iter().all(|node| is_static(node))).map(|run| run.id).collect();
    let is_the_sites = |id: &u32| runs.iter().any(|run| run.id == *id) && !on_a_vm.contains(id);
    let is_a_trespass = |line: &&str| {
        let has = |kinds: &[&str]| kinds.iter().any(|kind| line.contains(kind));
        (has(&NODE_CHANGES) && line.split(' ').any(is_static))
            || (has(&JOB_CHANGES) && job_in(line).is_some_and(|id| is_the_sites(&id)))
    };
    let without_the_administrator = log.split(ENDS).flat_map(|part| part.split(BEGINS).take(1)).flat_map(str::lines);
    without_the_administrator
        .filter(is_a_trespass)
        .map(|line| format!("oneburst changed what is the site's: {line}"))
        .collect()
}

/// The id in `JobId=7`, or a task's own in `JobId=7_2(9)`.
fn job_in(line: &str) -> Option<u32> {
    let word = line.split(' ').find_map(|word| word.strip_prefix("JobId="))?;
    word.rsplit('(').next()?.trim_end_matches([')', ',']).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changes_to_static_nodes_and_to_their_jobs_are_found() {
        let run = |id, node: &str| Run { id, nodes: vec![node.into()], ..Run::default() };
        let runs = [run(1, "site1"), run(2, "worker-1"), run(2, "site2"), run(9, "site2")];
        for (line, is_found) in [
            ("update_node: node site1 state set to DRAINED", true),
            ("update_node: node worker-1 state set to DRAINED", false),
            (&format!("{BEGINS}\nupdate_node: node site1\n{ENDS}\n"), false),
            (&format!("{BEGINS}\n{ENDS}\nupdate_node: node site1"), true),
            ("error: Nodes site1 not responding", false),
            ("_slurm_rpc_update_job: complete JobId=1 uid=0 usec=90", true),
            ("_slurm_rpc_update_job: complete JobId=2 uid=0 usec=90", false),
            ("sched: _release_job_rec: release hold on JobId=2_1(9) by uid 0", true),
            ("_job_complete: JobId=1 done", false),
        ] {
            assert_eq!(find(line, &runs).len(), usize::from(is_found), "{line}");
        }
    }
}
