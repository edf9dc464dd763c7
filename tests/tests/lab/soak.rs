//! One short soak. `make soak` runs the long ones.

use std::collections::BTreeSet;
use std::path::Path;

use oneburst_tests::Lab;
use oneburst_tests::soak::{DIRECT_SWITCHES, SWITCHES, Soak, UNDEALT_SWITCHES};
use test_tag::tag;

#[tag(slow)]
#[test]
fn a_dozen_overlapping_faults_cost_no_job_and_no_vm() {
    let keep_in = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let outcome = Soak {
        seed: 1,
        faults: 12,
        is_direct: Lab::runs_direct(),
        is_attached: false,
        changes_bills: false,
        spares_the_controller: false,
        keep_in,
    }
    .run();
    assert_eq!(outcome.judgement.violations, [""; 0], "the logs are in {}", keep_in.display());
    assert!(outcome.jobs > 0 && outcome.jobs_from_the_login_node > 0 && outcome.vms > 3);
}

#[test]
fn the_soak_knows_every_fault_of_the_lab() {
    let refusal = String::from_utf8(Lab::unstarted().attempt(&["fault", "none", "on"]).stderr).unwrap();
    let (_, choices) = refusal.lines().next().unwrap().split_once("choose from ").unwrap();
    let known = [&SWITCHES[..], &DIRECT_SWITCHES, &UNDEALT_SWITCHES].concat();
    assert_eq!(BTreeSet::from_iter(choices.split(", ")), BTreeSet::from_iter(known));
}
