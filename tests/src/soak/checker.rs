//! Judges a soak. It knows nothing of the planner, and this crate links none of oneburst's own.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::evidence::{Evidence, Harm, Run};
use crate::Vm;

/// The job log rounds its times down to this.
const SECOND: u64 = 1000;
/// How long after a fault Slurm may still start a job into its effects.
const AFTERMATH: u64 = 30 * SECOND;
/// Slurm tries for this long to launch a job on a dead VM. Then it requeues the job, wherever that is by then.
const LAUNCH_LIMIT: u64 = 15 * SECOND;

#[derive(Debug, Default)]
pub struct Judgement {
    pub violations: Vec<String>,
    /// Runs that were cut short because a fault stopped their VM.
    pub lost_with_a_vm: usize,
    /// Runs that Slurm gave up while its daemons or its network were struck, or over a launch on a dead VM.
    pub lost_by_slurm: usize,
}

/// `limits` gives each pool's `max`.
pub fn judge(evidence: &Evidence, limits: &[(&str, usize)]) -> Judgement {
    let mut judgement = Judgement { violations: unfinished_jobs(evidence), ..Judgement::default() };
    for (index, run) in evidence.runs.iter().enumerate() {
        let has_run = !is_phantom(run, &evidence.runs[..index]);
        let vms: Vec<_> = evidence.vms.iter().filter(|vm| run.nodes.contains(&vm.hostname)).collect();
        let is_struck = vms.iter().any(|vm| was_stopped(evidence, vm, run));
        let is_cut = run.state != "COMPLETED";
        let job = format!("job {} ({}) on {}", run.id, run.name, run.nodes.join(","));
        if is_struck {
            judgement.lost_with_a_vm += usize::from(is_cut);
        } else if let Some(vm) = vms.iter().find(|vm| has_run && was_ended_by_oneburst(evidence, vm, run)) {
            judgement.violations.push(format!("oneburst ended VM {} under {job}", vm.id));
        } else if repeats_a_loss(run, &evidence.runs[..index]) {
            // It was judged by its first record.
        } else if is_cut && (was_disturbed(evidence, run) || follows_a_lost_launch(evidence, run)) {
            judgement.lost_by_slurm += 1;
        } else if is_cut {
            judgement.violations.push(format!("{job} ended as {}, and no fault explains that", run.state));
        }
    }
    for (pool, max) in limits {
        let lives =
            evidence.vms.iter().filter(|vm| vm.role == *pool).map(|vm| vm.created_ms..counted_until(evidence, vm));
        let peak = peak(&lives.collect::<Vec<_>>());
        if peak > *max {
            judgement.violations.push(format!("pool {pool} had {peak} VMs, and its max is {max}"));
        }
    }
    // With the direct provider a VM's name has the key of its request.
    let mut names = BTreeSet::new();
    for twin in evidence.vms.iter().filter(|vm| vm.cloud.is_some() && !names.insert(&vm.hostname)) {
        judgement.violations.push(format!("VM {} is a second one for the request {}", twin.id, twin.hostname));
    }
    judgement
}

/// The direct provider abandons a VM on a lost host once its terminate has failed.
fn counted_until(evidence: &Evidence, vm: &Vm) -> u64 {
    let crash = evidence.strikes.iter().find(|it| it.what == format!("crash {}", vm.id) && vm.cloud.is_some());
    let given_up =
        crash.and_then(|crash| evidence.endings.iter().find(|it| it.vm == vm.id && it.at_ms >= crash.from_ms));
    given_up.map(|ending| ending.at_ms).or(vm.ended_ms).unwrap_or(u64::MAX)
}

fn unfinished_jobs(evidence: &Evidence) -> Vec<String> {
    let mut jobs = BTreeMap::<&str, (usize, BTreeSet<u32>)>::new();
    for name in &evidence.accepted {
        jobs.entry(name).or_default().0 += 1;
    }
    for run in evidence.runs.iter().filter(|run| run.state == "COMPLETED") {
        jobs.entry(&run.name).or_default().1.insert(run.id);
    }
    let unfinished = jobs.into_iter().filter(|(_, (tasks, completed))| completed.len() < *tasks);
    unfinished.map(|(name, _)| format!("job {name} never completed")).collect()
}

/// A launch that its node refused, or the second record of a run whose completion a crashed slurmctld forgot. A run
/// that loses its VM is NODE_FAIL, never PENDING.
fn is_phantom(run: &Run, earlier: &[Run]) -> bool {
    let is_its_real_end =
        |first: &Run| (first.id, first.start_ms) == (run.id, run.start_ms) && first.state == "COMPLETED";
    (run.state == "PENDING" && run.end_ms <= run.start_ms + SECOND) || earlier.iter().any(is_its_real_end)
}

/// Slurm logs a lost run once more, with no length, if its end is reported after the requeue or it is freed from a
/// deleted node. That record has the same nodes, or none. Each restart of slurmctld meanwhile adds another, and a
/// PENDING one with the same start.
fn repeats_a_loss(run: &Run, earlier: &[Run]) -> bool {
    let is_the_same = |last: &Run| last.state == "NODE_FAIL" && (last.nodes == run.nodes || run.nodes == ["(null)"]);
    let mut records = earlier.iter().rev().filter(|it| it.id == run.id);
    let last = match records.next() {
        Some(requeue) if requeue.state == "PENDING" => records.next().filter(|it| it.start_ms == requeue.start_ms),
        last => last,
    };
    run.state == "NODE_FAIL" && run.start_ms == run.end_ms && last.is_some_and(is_the_same)
}

fn overlaps(run: &Run, from_ms: u64, until_ms: u64) -> bool {
    from_ms < run.end_ms + SECOND && run.start_ms <= until_ms
}

fn was_stopped(evidence: &Evidence, vm: &Vm, run: &Run) -> bool {
    evidence.strikes.iter().any(|strike| match strike.harm {
        Harm::Ends(id) => id == vm.id && overlaps(run, strike.from_ms, u64::MAX),
        Harm::Restarts(id) => id == vm.id && overlaps(run, strike.from_ms, strike.until_ms + AFTERMATH),
        Harm::Nothing | Harm::Messages | Harm::Key => false,
    })
}

/// Within its last second, a run that completed cannot be told from one that was over.
fn was_ended_by_oneburst(evidence: &Evidence, vm: &Vm, run: &Run) -> bool {
    let end = if run.state == "COMPLETED" { run.end_ms } else { run.end_ms + SECOND };
    evidence.endings.iter().any(|ending| ending.vm == vm.id && (run.start_ms..end).contains(&ending.at_ms))
}

fn was_disturbed(evidence: &Evidence, run: &Run) -> bool {
    // PENDING is a launch that a node refused. A slurmctld that has forgotten a job gives its id out again, a while
    // later.
    let lingers = if run.state == "PENDING" { 4 * AFTERMATH } else { 3 * SECOND };
    evidence.strikes.iter().any(|strike| match strike.harm {
        Harm::Messages => overlaps(run, strike.from_ms, strike.until_ms + lingers),
        Harm::Key => overlaps(run, strike.from_ms, strike.until_ms + AFTERMATH + lingers),
        Harm::Nothing | Harm::Restarts(_) | Harm::Ends(_) => false,
    })
}

fn follows_a_lost_launch(evidence: &Evidence, run: &Run) -> bool {
    let is_just_before = |first: &&Run| first.id == run.id && first.start_ms < run.start_ms;
    let mut launches =
        evidence.runs.iter().filter(is_just_before).filter(|it| run.end_ms <= it.start_ms + LAUNCH_LIMIT);
    launches.any(|it| evidence.vms.iter().any(|vm| it.nodes.contains(&vm.hostname) && was_stopped(evidence, vm, it)))
}

fn peak(lives: &[Range<u64>]) -> usize {
    lives.iter().map(|life| lives.iter().filter(|other| other.contains(&life.start)).count()).max().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::super::evidence::{Ending, Strike};
    use super::*;

    fn vm(id: u32, created_ms: u64, ended_ms: Option<u64>) -> Vm {
        let (role, hostname, state) = ("worker".to_owned(), format!("w{id}"), String::new());
        Vm { id, cloud: None, role, hostname, ip: None, state, started_ms: None, created_ms, ended_ms }
    }

    fn run(state: &str, node: &str, start_ms: u64, end_ms: u64) -> Run {
        Run { id: 1, name: "a".into(), state: state.into(), start_ms, end_ms, nodes: vec![node.into()] }
    }

    /// A job is cut short on VM 1 at second 110, and completes on VM 2.
    fn requeued(harm: Harm, at_ms: u64) -> Evidence {
        let mut evidence = Evidence::default();
        evidence.accepted = vec!["a".into()];
        evidence.vms = vec![vm(1, 0, Some(111_000)), vm(2, 111_000, None)];
        evidence.runs = vec![run("NODE_FAIL", "w1", 100_000, 110_000), run("COMPLETED", "w2", 120_000, 130_000)];
        evidence.strikes = vec![Strike { what: String::new(), from_ms: at_ms, until_ms: at_ms, harm }];
        evidence
    }

    fn violations(evidence: &Evidence) -> String {
        judge(evidence, &[("worker", 1)]).violations.join("; ")
    }

    #[test]
    fn only_a_fault_at_the_right_place_and_time_excuses_a_lost_run() {
        for (harm, at_ms) in [(Harm::Ends(1), 5000), (Harm::Restarts(1), 110_500), (Harm::Messages, 99_000)] {
            assert_eq!(violations(&requeued(harm, at_ms)), "", "{harm:?}");
        }
        for (harm, at_ms) in [
            (Harm::Ends(2), 105_000),
            (Harm::Ends(1), 111_000),
            (Harm::Restarts(1), 5000),
            (Harm::Messages, 90_000),
            (Harm::Nothing, 105_000),
        ] {
            assert!(violations(&requeued(harm, at_ms)).contains("no fault explains"), "{harm:?} at {at_ms}");
        }
    }

    #[test]
    fn a_launch_on_a_dead_vm_excuses_the_next_run_only_while_slurm_waits_for_it() {
        for (end_ms, is_excused) in [(113_000, true), (118_000, false)] {
            let mut evidence = requeued(Harm::Ends(1), 99_000);
            evidence.runs.push(run("NODE_FAIL", "w2", 111_000, end_ms));
            assert_eq!(violations(&evidence).is_empty(), is_excused);
        }
    }

    #[test]
    fn a_second_record_of_a_lost_run_is_no_second_loss() {
        for (node, end_ms, is_excused) in
            [("(null)", 118_000, true), ("w2", 118_000, false), ("(null)", 119_000, false)]
        {
            let mut evidence = requeued(Harm::Ends(1), 99_000);
            evidence.runs.insert(1, run("NODE_FAIL", node, 118_000, end_ms));
            assert_eq!(violations(&evidence).is_empty(), is_excused, "{node} {end_ms}");
        }
    }

    #[test]
    fn only_the_requeue_of_a_loss_may_come_between_two_records_of_it() {
        for (start_ms, is_repeated) in [(110_000, true), (112_000, false)] {
            let earlier = [run("NODE_FAIL", "w1", 110_000, 110_000), run("PENDING", "w1", start_ms, 115_000)];
            assert_eq!(repeats_a_loss(&run("NODE_FAIL", "w1", 118_000, 118_000), &earlier), is_repeated);
        }
    }

    #[test]
    fn a_cut_network_does_not_excuse_a_terminate_under_a_job() {
        let mut evidence = requeued(Harm::Messages, 105_000);
        evidence.endings = vec![Ending { at_ms: 110_200, vm: 1 }, Ending { at_ms: 130_200, vm: 2 }];
        assert_eq!(violations(&evidence), "oneburst ended VM 1 under job 1 (a) on w1");
    }

    #[test]
    fn a_vm_may_go_after_a_completion_that_slurm_then_forgets() {
        let mut evidence = requeued(Harm::Messages, 108_000);
        evidence.endings = vec![Ending { at_ms: 106_000, vm: 1 }];
        assert!(violations(&evidence).contains("oneburst ended VM 1"));
        evidence.runs.insert(0, run("COMPLETED", "w1", 100_000, 103_000));
        assert_eq!(violations(&evidence), "");
    }

    #[test]
    fn every_task_of_an_array_must_complete_and_one_that_does_so_twice_counts_once() {
        let mut evidence = requeued(Harm::Ends(1), 105_000);
        evidence.accepted.push("a".into());
        evidence.runs.push(run("COMPLETED", "w2", 140_000, 150_000));
        assert_eq!(violations(&evidence), "job a never completed");
    }

    #[test]
    fn with_clouds_only_an_abandoned_vm_is_left_out_of_max_and_no_name_may_come_twice() {
        let mut evidence = requeued(Harm::Ends(1), 105_000);
        evidence.vms.iter_mut().for_each(|vm| (vm.cloud, vm.ended_ms) = (Some("home".into()), None));
        evidence.endings = vec![Ending { at_ms: 110_500, vm: 1 }];
        assert_eq!(violations(&evidence), "pool worker had 2 VMs, and its max is 1");
        evidence.strikes[0].what = "crash 1".into();
        assert_eq!(violations(&evidence), "");
        evidence.vms[1].hostname = "w1".into();
        assert_eq!(violations(&evidence), "VM 2 is a second one for the request w1");
    }

    #[test]
    fn a_pool_may_not_pass_its_max_for_a_moment() {
        let mut evidence = requeued(Harm::Ends(1), 105_000);
        evidence.vms[1].created_ms -= 1;
        assert_eq!(violations(&evidence), "pool worker had 2 VMs, and its max is 1");
    }
}
