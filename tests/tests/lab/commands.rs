//! Slurm's own options, on a cluster whose nodes come and go.

use oneburst_tests::{Lab, wait_for_words};

use crate::elastic;

#[test]
fn a_job_that_names_a_node_outlives_it() {
    let lab = Lab::up(&elastic(2));
    for ending in ["idle", "kill", "terminate"] {
        let first = lab.submit("--no-requeue");
        let node = first.wait_for_start(1);
        let held = ["-w", "-x"].map(|option| lab.submit(&format!("--hold {option} {node}")));
        if ending == "idle" {
            first.completes(1);
        } else {
            lab.act(ending, &node);
        }
        lab.wait_for_no_workers();
        lab.root("scontrol reconfigure");
        for job in held {
            lab.user(&format!("scontrol release {}", job.id));
            job.wait_for_start(1);
            job.completes(1);
        }
        lab.wait_for_no_workers();
    }
    assert!(lab.user("oneburst events -n 200").contains("do without the retired nodes that it names"));
}

/// The manual says so, and names `--hold` in its place.
#[test]
fn test_only_answers_only_while_there_is_a_node() {
    let lab = Lab::up(&elastic(2));
    lab.wait_for_no_workers();
    lab.user("! sbatch --test-only --wrap true");
    lab.user("! sbatch --hold --mem=1T --wrap true; scancel $(sbatch --parsable --hold -N2 --wrap true)");
    lab.submit("").wait_for_start(1);
    assert!(lab.user("sbatch --test-only --wrap true 2>&1").contains("to start at"));
}

/// Longer than Slurm takes to preempt.
const SLOW_BOOT: [&str; 2] = ["--boot-delay", "8"];
const PREEMPTING: &str = "[pools.worker]\nmax = 2\n[partitions.urgent]\nPriorityTier = 9\n\
                          [slurm]\nPreemptType = 'preempt/partition_prio'\nPreemptMode = 'CANCEL'\n";

#[test]
fn a_job_is_preempted_only_for_its_licence_or_when_its_pool_cannot_grow() {
    let licence = "Licenses = 'solver:1'\nPreemptParameters = 'reclaim_licenses'\n";
    let lab = Lab::up_with(&format!("{PREEMPTING}{licence}"), &SLOW_BOOT);
    let holder = lab.submit("-L solver");
    holder.wait_for_start(1);
    wait_for_words("PreemptMode=OFF", || lab.root("scontrol show partition all"));
    lab.submit("-p urgent -L solver").completes(1);
    holder.wait_for_state("PREEMPTED");
    wait_for_words("PreemptMode=OFF", || lab.root("scontrol show partition all"));

    let ordinary = lab.submit("--exclusive");
    let node = ordinary.wait_for_start(1);
    lab.let_the_controller_look(2);
    let urgent = lab.submit("-p urgent --exclusive");
    assert_ne!(urgent.wait_for_start(1), node);
    assert_eq!(ordinary.state(), "RUNNING");

    assert_eq!(lab.submit("-p urgent --exclusive").wait_for_start(1), node);
    ordinary.wait_for_state("PREEMPTED");
    urgent.completes(1);
}

#[test]
fn a_site_can_have_preemption_come_first() {
    let lab = Lab::up_with(&format!("grow_before_preempting = false\n{PREEMPTING}"), &SLOW_BOOT);
    let ordinary = lab.submit("--exclusive");
    ordinary.wait_for_start(1);
    lab.submit("-p urgent --exclusive");
    wait_for_words("PREEMPTED", || ordinary.state());
}
