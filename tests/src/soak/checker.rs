//! Judges a soak. It knows nothing of the planner, and this crate links none of oneburst's own.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::evidence::{Evidence, Harm, Injection, Reach, Run, VmAction};
use crate::Vm;

/// The job log rounds its times down to this.
const SECOND: u64 = 1000;
/// How long after a fault Slurm may still start a job into its effects.
const AFTERMATH: u64 = 30 * SECOND;
/// How long after a fault has ended Slurm may still give up on a message that it lost.
const MESSAGE_RETRIES: u64 = 3 * SECOND;
/// How long a slurmd remembers a job that has ended, and refuses another launch with its id.
const SLURMD_MEMORY: u64 = 120 * SECOND;
/// Slurm tries for this long to launch a job on a dead VM. Then it requeues the job, wherever that is by then.
const LAUNCH_LIMIT: u64 = 15 * SECOND;
/// The default of `silence_timeout`.
const SILENCE_TIMEOUT: u64 = 10 * SECOND;
/// How long after it has requeued a VM's jobs oneburst terminates it, at most.
const TIME_TO_TERMINATE: u64 = 3 * SECOND;

#[derive(Debug, Default)]
pub struct Judgement {
    pub violations: Vec<String>,
    /// Runs that were cut short because a fault stopped their VM.
    pub lost_with_a_vm: usize,
    /// Those of them whose VM only fell silent.
    pub lost_to_silence: usize,
    /// Runs that Slurm gave up while a fault disturbed their messages, or over a launch on a dead VM.
    pub lost_by_slurm: usize,
}

/// `limits` gives each pool's `max`.
pub fn judge(evidence: &Evidence, limits: &[(&str, usize)]) -> Judgement {
    let mut judgement = Judgement { violations: unfinished_jobs(evidence), ..Judgement::default() };
    for (index, run) in evidence.runs.iter().enumerate() {
        let has_run = !is_phantom(run, &evidence.runs[..index]);
        let vms: Vec<_> = vms_of(evidence, run).collect();
        let has_lost_a_vm = vms.iter().any(|vm| was_stopped(evidence, vm, run));
        let is_cut = run.state != "COMPLETED";
        let job = format!("job {} ({}) on {}", run.id, run.name, run.nodes.join(","));
        if has_lost_a_vm {
            judgement.lost_with_a_vm += usize::from(is_cut);
        } else if is_cut && vms.iter().any(|vm| was_silent_for_long(evidence, vm, run)) {
            judgement.lost_with_a_vm += 1;
            judgement.lost_to_silence += 1;
        } else if let Some(vm) = vms.iter().find(|vm| has_run && was_ended_by_oneburst(evidence, vm, run)) {
            judgement.violations.push(format!("oneburst ended VM {} under {job}", vm.id));
        } else if repeats_a_loss(run, &evidence.runs[..index]) {
            // It was judged by its first record.
        } else if is_cut && (lost_messages(evidence, run) || follows_a_lost_launch(evidence, run)) {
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

/// Until when a VM counts against `max`. The direct provider abandons a VM on a lost host once its terminate has failed.
fn counted_until(evidence: &Evidence, vm: &Vm) -> u64 {
    let crash = evidence.injections.iter().find(|fault| fault.what == format!("crash {}", vm.id) && vm.cloud.is_some());
    let given_up = crash.and_then(|crash| times_stopped(evidence, vm).find(|at_ms| *at_ms >= crash.from_ms));
    given_up.or(vm.ended_ms).unwrap_or(u64::MAX)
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
    let mut records = earlier.iter().rev().filter(|record| record.id == run.id);
    let last = match records.next() {
        Some(requeue) if requeue.state == "PENDING" => records.next().filter(|loss| loss.start_ms == requeue.start_ms),
        last => last,
    };
    run.state == "NODE_FAIL" && run.start_ms == run.end_ms && last.is_some_and(is_the_same)
}

fn vms_of<'a>(evidence: &'a Evidence, run: &'a Run) -> impl Iterator<Item = &'a Vm> {
    evidence.vms.iter().filter(|vm| run.nodes.contains(&vm.hostname))
}

/// When oneburst had this VM terminated, powered off or suspended.
fn times_stopped<'a>(evidence: &'a Evidence, vm: &'a Vm) -> impl Iterator<Item = u64> {
    evidence.actions.iter().filter(|action| action.vm == vm.id && action.stops_the_vm()).map(|action| action.at_ms)
}

fn overlaps(run: &Run, from_ms: u64, until_ms: u64) -> bool {
    from_ms < run.end_ms + SECOND && run.start_ms <= until_ms
}

/// Whether a fault stopped this VM under the run.
fn was_stopped(evidence: &Evidence, vm: &Vm, run: &Run) -> bool {
    evidence.injections.iter().any(|fault| match fault.harm {
        Harm::Ends(id) => id == vm.id && overlaps(run, fault.from_ms, u64::MAX),
        Harm::Restarts(id) => id == vm.id && overlaps(run, fault.from_ms, fault.until_ms + AFTERMATH),
        Harm::Nothing | Harm::LosesMessages(_) | Harm::Silences(_) | Harm::LosesState | Harm::ChangesKey => false,
    })
}

/// Whether nothing had reached this VM for the whole timeout when the run ended, and its cloud was not out of reach.
fn was_silent_for_long(evidence: &Evidence, vm: &Vm, run: &Run) -> bool {
    evidence.injections.iter().any(|fault| {
        let Harm::Silences(reach) = fault.harm else { return false };
        let due_ms = fault.from_ms + SILENCE_TIMEOUT;
        // A cloud with one worker cannot be told from that worker.
        let is_a_false_alarm = matches!(reach, Reach::Cloud(_)) && busy_and_sound(evidence, reach, fault, run) > 1;
        includes(reach, vm)
            && !is_a_false_alarm
            && fault.until_ms >= due_ms
            && overlaps(run, due_ms, fault.until_ms + AFTERMATH)
    })
}

/// How many of those VMs had a job as the fault began, and were stopped by nothing until `run` ended.
fn busy_and_sound(evidence: &Evidence, reach: Reach, fault: &Injection, run: &Run) -> usize {
    let meanwhile = Run { start_ms: fault.from_ms, end_ms: run.end_ms, ..Run::default() };
    let was_busy = |vm: &Vm| {
        let is_under_way = |other: &&Run| other.start_ms + SECOND <= fault.from_ms && fault.from_ms < other.end_ms;
        evidence.runs.iter().filter(is_under_way).any(|other| other.nodes.contains(&vm.hostname))
    };
    evidence
        .vms
        .iter()
        .filter(|vm| includes(reach, vm) && was_busy(vm) && !was_stopped(evidence, vm, &meanwhile))
        .count()
}

/// Within its last second, a run that completed cannot be told from one that was over. If its VM was woken within its
/// first, it began after that.
fn was_ended_by_oneburst(evidence: &Evidence, vm: &Vm, run: &Run) -> bool {
    let wakes = evidence.actions.iter().filter(|action| action.vm == vm.id && action.name == "resume");
    let first_second = run.start_ms..run.start_ms + SECOND;
    let start = wakes.map(|wake| wake.at_ms).filter(|at_ms| first_second.contains(at_ms)).max().unwrap_or(run.start_ms);
    let end = if run.state == "COMPLETED" { run.end_ms } else { run.end_ms + SECOND };
    // A VM that is taken for lost has its jobs requeued first, and is then terminated hard.
    let was_given_up = |action: &VmAction| {
        action.vm == vm.id && action.name == "terminate-hard" && (end..end + TIME_TO_TERMINATE).contains(&action.at_ms)
    };
    times_stopped(evidence, vm).any(|at_ms| (start..end).contains(&at_ms))
        || (run.state == "NODE_FAIL"
            && evidence.actions.iter().any(was_given_up)
            && !is_stopped_soon(evidence, vm, run))
}

fn is_stopped_soon(evidence: &Evidence, vm: &Vm, run: &Run) -> bool {
    was_stopped(evidence, vm, &Run { end_ms: run.end_ms + TIME_TO_TERMINATE, ..run.clone() })
}

/// Whether a fault could have lost a message between slurmctld and this run's own nodes.
fn lost_messages(evidence: &Evidence, run: &Run) -> bool {
    // PENDING is a launch that a node refused, as it may while it still has what a lost message left behind.
    let is_refused = run.state == "PENDING";
    let lingers = if is_refused { AFTERMATH } else { MESSAGE_RETRIES };
    evidence.injections.iter().any(|fault| {
        let overlaps_for = |longer_ms| overlaps(run, fault.from_ms, fault.until_ms + longer_ms);
        match fault.harm {
            Harm::LosesMessages(reach) | Harm::Silences(reach) => {
                reaches(evidence, reach, run) && overlaps_for(lingers)
            }
            // A slurmctld that has forgotten a job gives its id out again, which only a node that saw the job refuses.
            Harm::LosesState if is_refused && has_a_node_from_before(evidence, fault, run) => {
                overlaps_for(SLURMD_MEMORY)
            }
            Harm::LosesState => overlaps_for(lingers),
            Harm::ChangesKey => overlaps_for(AFTERMATH + MESSAGE_RETRIES),
            Harm::Nothing | Harm::Restarts(_) | Harm::Ends(_) => false,
        }
    })
}

fn reaches(evidence: &Evidence, reach: Reach, run: &Run) -> bool {
    reach == Reach::AllNodes || vms_of(evidence, run).any(|vm| includes(reach, vm))
}

fn includes(reach: Reach, vm: &Vm) -> bool {
    let is_in = |cloud| vm.cloud.as_deref() == Some(cloud);
    match reach {
        Reach::AllNodes => true,
        Reach::Pool { pool, cloud } => vm.role == pool && cloud.is_none_or(is_in),
        Reach::Cloud(cloud) => is_in(cloud),
        Reach::Vm(id) => vm.id == id,
    }
}

/// A site's static nodes have no VM, and were always there.
fn has_a_node_from_before(evidence: &Evidence, fault: &Injection, run: &Run) -> bool {
    vms_of(evidence, run).filter(|vm| vm.created_ms > fault.until_ms).count() < run.nodes.len()
}

/// Whether the run ended while Slurm may still have been trying an earlier launch of the job, which a fault had cut off.
fn follows_a_lost_launch(evidence: &Evidence, run: &Run) -> bool {
    let is_still_tried = |launch: &&Run| {
        launch.id == run.id && launch.start_ms < run.start_ms && run.end_ms <= launch.start_ms + LAUNCH_LIMIT
    };
    let was_cut_off = |launch: &Run| {
        vms_of(evidence, launch).any(|vm| was_stopped(evidence, vm, launch))
            || (launch.state != "COMPLETED" && lost_messages(evidence, launch))
    };
    evidence.runs.iter().filter(is_still_tried).any(was_cut_off)
}

/// The most VMs that existed at one moment.
fn peak(lives: &[Range<u64>]) -> usize {
    lives.iter().map(|life| lives.iter().filter(|other| other.contains(&life.start)).count()).max().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vm(id: u32, created_ms: u64, ended_ms: Option<u64>) -> Vm {
        let role = "worker".to_owned();
        let hostname = format!("w{id}");
        let state = String::new();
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
        evidence.injections = vec![Injection { what: String::new(), from_ms: at_ms, until_ms: at_ms, harm }];
        evidence
    }

    fn action(name: &str, vm: u32, at_ms: u64) -> VmAction {
        VmAction { at_ms, vm, name: name.into() }
    }

    fn pool(pool: &'static str, cloud: Option<&'static str>) -> Harm {
        Harm::LosesMessages(Reach::Pool { pool, cloud })
    }

    fn violations(evidence: &Evidence) -> String {
        judge(evidence, &[("worker", 1)]).violations.join("; ")
    }

    #[test]
    fn only_a_fault_at_the_right_place_and_time_excuses_a_lost_run() {
        for (harm, at_ms) in [
            (Harm::Ends(1), 5000),
            (Harm::Restarts(1), 110_500),
            (Harm::LosesMessages(Reach::AllNodes), 99_000),
            (Harm::LosesMessages(Reach::Vm(1)), 105_000),
            (pool("worker", None), 105_000),
            (Harm::LosesState, 99_000),
            (Harm::ChangesKey, 70_000),
        ] {
            assert_eq!(violations(&requeued(harm, at_ms)), "", "{harm:?}");
        }
        for (harm, at_ms) in [
            (Harm::Ends(2), 105_000),
            (Harm::Ends(1), 111_000),
            (Harm::Restarts(1), 5000),
            (Harm::LosesMessages(Reach::AllNodes), 90_000),
            (Harm::LosesMessages(Reach::Vm(1)), 90_000),
            (Harm::LosesMessages(Reach::Vm(2)), 105_000),
            (pool("gpu", None), 105_000),
            (Harm::LosesState, 90_000),
            (Harm::ChangesKey, 60_000),
            (Harm::Nothing, 105_000),
        ] {
            assert!(violations(&requeued(harm, at_ms)).contains("no fault explains"), "{harm:?} at {at_ms}");
        }
    }

    #[test]
    fn only_a_long_silence_of_its_own_excuses_giving_a_vm_up() {
        let given_up = |harm, from_ms, others_are_busy: bool| {
            let mut evidence = requeued(harm, from_ms);
            evidence.injections[0].until_ms = 115_000;
            evidence.actions.push(action("terminate-hard", 1, 112_000));
            evidence.vms.push(Vm { role: "gpu".into(), ..vm(3, 0, None) });
            evidence.vms.iter_mut().for_each(|vm| vm.cloud = Some("partner".into()));
            evidence.runs[0].start_ms = 90_000;
            evidence.runs.extend(others_are_busy.then(|| Run { id: 2, ..run("COMPLETED", "w3", 90_000, 130_000) }));
            violations(&evidence)
        };
        assert_eq!(given_up(Harm::Silences(Reach::Vm(1)), 98_000, true), "");
        assert_eq!(given_up(Harm::Silences(Reach::Cloud("partner")), 98_000, false), "");
        for (harm, from_ms) in [
            (Harm::Silences(Reach::Vm(1)), 103_000),
            (Harm::Silences(Reach::Vm(3)), 98_000),
            (Harm::Silences(Reach::Cloud("partner")), 98_000),
            (Harm::LosesMessages(Reach::AllNodes), 98_000),
        ] {
            assert!(given_up(harm, from_ms, true).contains("oneburst ended VM 1"), "{harm:?} from {from_ms}");
        }
    }

    #[test]
    fn a_cut_network_in_one_cloud_excuses_no_run_in_another() {
        for (cloud, is_excused) in [("home", true), ("partner", false)] {
            let mut evidence = requeued(pool("worker", Some(cloud)), 105_000);
            evidence.vms[0].cloud = Some("home".into());
            assert_eq!(violations(&evidence).is_empty(), is_excused, "{cloud}");
        }
    }

    #[test]
    fn a_late_refusal_is_excused_only_by_a_lost_state_and_on_a_node_from_before() {
        let frozen = Harm::LosesMessages(Reach::AllNodes);
        for (harm, created_ms, is_excused) in
            [(Harm::LosesState, 0, true), (Harm::LosesState, 50_000, false), (frozen, 0, false)]
        {
            let mut evidence = requeued(harm, 10_000);
            evidence.vms[0].created_ms = created_ms;
            evidence.runs[0] = run("PENDING", "w1", 100_000, 100_000);
            assert_eq!(violations(&evidence).is_empty(), is_excused, "{harm:?} {created_ms}");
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
    fn a_cut_network_does_not_excuse_ending_or_parking_a_vm_under_a_job() {
        for name in ["terminate", "poweroff-hard", "suspend"] {
            let mut evidence = requeued(Harm::LosesMessages(Reach::AllNodes), 105_000);
            evidence.actions = vec![action(name, 1, 110_200), action(name, 2, 130_200)];
            assert_eq!(violations(&evidence), "oneburst ended VM 1 under job 1 (a) on w1", "{name}");
        }
    }

    #[test]
    fn a_vm_may_be_parked_and_woken_in_the_second_in_which_a_run_starts() {
        for (woken_ms, is_excused) in [(120_800, true), (121_800, false)] {
            let mut evidence = requeued(Harm::Ends(1), 105_000);
            evidence.actions = vec![action("suspend", 2, 120_400), action("resume", 2, woken_ms)];
            assert_eq!(violations(&evidence).is_empty(), is_excused, "{woken_ms}");
        }
    }

    #[test]
    fn a_vm_is_parked_from_the_last_request_to_stop_it_until_it_is_resumed_or_ends() {
        let mut evidence = requeued(Harm::Nothing, 30_000);
        evidence.vms[0].cloud = Some("home".into());
        evidence.injections[0].what = "resume 1".into();
        let actions = [("suspend", 10), ("suspend", 20), ("suspend", 40), ("resume", 50), ("poweroff", 60)];
        evidence.actions = actions.map(|(name, second)| action(name, 1, second * SECOND)).into();
        assert_eq!(
            Vec::from_iter(evidence.parked_spells().into_iter().map(|spell| spell.time)),
            [20_000..30_000, 40_000..50_000, 60_000..111_000]
        );
    }

    #[test]
    fn a_vm_may_go_after_a_completion_that_slurm_then_forgets() {
        let mut evidence = requeued(Harm::LosesState, 108_000);
        evidence.actions = vec![action("terminate", 1, 106_000)];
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
        evidence.actions = vec![action("terminate", 1, 110_500)];
        assert_eq!(violations(&evidence), "pool worker had 2 VMs, and its max is 1");
        evidence.injections[0].what = "crash 1".into();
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
