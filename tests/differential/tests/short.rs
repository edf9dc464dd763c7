//! A short run of the differential test. `make test-differential` does the long one.

use std::process::Command;

/// Requires that no job is misjudged, and returns the last line.
#[track_caller]
fn tally(options: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_oneburst-differential")).args(options).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    printed.lines().last().unwrap().to_owned()
}

#[test]
fn the_planner_and_slurm_agree_on_a_hundred_jobs() {
    let tally = tally(&["--clusters=4", "--jobs=25"]);
    let counts: Vec<u32> = tally.split(' ').filter_map(|word| word.parse().ok()).collect();
    assert!(counts[0] > 40 && counts[1] > 10 && counts.iter().sum::<u32>() == 100, "{tally}");
}

#[test]
fn without_its_rule_for_sockets_the_planner_still_starts_the_job_by_its_fallback() {
    let job = "--job=--ntasks=2 --ntasks-per-socket=1 --partition=b";
    assert!(tally(&["--seed=8", "--clusters=1", "--jobs=1", "--blind", job]).starts_with("1 jobs start"));
}
