//! What the controller does when one of Slurm's commands fails.

use oneburst_tests::browser::Tunnel;
use oneburst_tests::{Lab, wait_for_words, wait_until};
use serde_json::Value;

use crate::{elastic, fixed};

/// Makes a VM's scontrol refuse every command that holds `words`, until `/run/mended` exists.
fn break_scontrol(lab: &Lab, vm: &str, words: &str) {
    let script = format!(
        "#!/bin/sh\ncase \"$*\" in *'{words}'*) [ -e /run/mended ] || {{ echo refused on purpose >&2; exit 1; }};; esac\n\
         exec real-scontrol \"$@\""
    );
    lab.on(
        vm,
        &format!(
            "cat >/usr/bin/new <<'END'\n{script}\nEND\n\
             cd /usr/bin; chmod 755 new; cp scontrol real-scontrol; mv new scontrol"
        ),
    );
}

#[test]
fn a_step_that_keeps_failing_shows_in_events_status_and_metrics_until_it_is_done() {
    let lab = Lab::up(&elastic(1));
    break_scontrol(&lab, "controller", "oneburst: idle");
    let node = lab.user("srun hostname");
    wait_for_words(&format!("cannot drain node {node}, after"), || lab.status()["problems"].to_string());
    assert!(lab.user("oneburst events").contains("[failed: scontrol failed: refused on purpose]"));
    let metrics = Tunnel::to(&lab).get("/metrics");
    assert!(metrics.contains("oneburst_step_outcomes_total{action=\"drain\",outcome=\"failed\"}"), "{metrics}");

    lab.root("touch /run/mended");
    lab.wait_for_no_workers();
    wait_until("the problem to go", || lab.status()["healthy"] == true);
    let events: Vec<Value> = serde_json::from_str(&lab.user("oneburst events --json")).unwrap();
    let last_drain = events.iter().rfind(|event| event["mark"] == "idle").unwrap();
    assert_eq!((last_drain["outcome"].as_str(), last_drain.get("cause")), (Some("done"), None));
}

#[test]
fn a_roll_call_that_fails_to_begin_is_tried_again() {
    let lab = Lab::up(&(fixed(1) + "[slurm]\nBatchStartTimeout = 100\n"));
    lab.let_slurm_save();
    break_scontrol(&lab, "controller", "slurmctld has just started");
    lab.signal("controller", "KILL", "slurmctld");
    wait_for_words("refused on purpose", || lab.user("oneburst events"));
    lab.root("touch /run/mended");
    wait_for_words("oneburst: slurmctld has just started", || lab.root("sinfo -hR -o %E"));
}
