//! `oneburst simulate`, as a user runs it.

use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

const HISTORY: &str = "; a log\n1 0 -1 600 2 -1 -1 -1 -1\n2 900 -1 600 4 -1 -1 -1 -1\n3 950 -1 -1 4\n4 999 -1 5 6\n";

fn folder() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("cluster.toml"), "[pools.worker]\nmax = 2\n").unwrap();
    std::fs::write(dir.path().join("jobs"), HISTORY).unwrap();
    let file = std::fs::File::create(dir.path().join("packed")).unwrap();
    flate2::write::GzEncoder::new(file, Default::default()).write_all(HISTORY.as_bytes()).unwrap();
    dir
}

/// What it prints, or else its complaint.
fn simulate(dir: &TempDir, words: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oneburst"));
    let output = command.current_dir(dir).args(["simulate", "cluster.toml"]).args(words.split(' ')).output().unwrap();
    let [said, complained] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(said) } else { Err(complained) }
}

#[test]
fn settings_are_compared_beside_a_fixed_cluster_and_the_bound() {
    let dir = folder();
    let words = "--json --boot-time 100S --vary pools.worker.idle_timeout=1m,15m --vary pools.Worker.max=2,3";
    let text = simulate(&dir, &format!("packed {words}")).unwrap();
    assert_eq!(Ok(&text), simulate(&dir, &format!("jobs {words}")).as_ref());
    let report: Value = serde_json::from_str(&text).unwrap();
    let of =
        |list: &str, key: &str| report[list].as_array().unwrap().iter().map(|run| run[key].clone()).collect::<Value>();
    assert_eq!((of("runs", "boots"), of("runs", "too_large")), (json!([3, 4, 2, 3]), json!([[5], [], [5], []])));
    assert_eq!(report["runs"][1]["settings"], json!({ "pools.worker.idle_timeout": "1m", "pools.worker.max": "3" }));
    assert_eq!(report["runs"][0]["wait_seconds"]["p95"], 101.0);
    assert_eq!(of("fixed", "name"), json!(["fixed, 2 nodes", "fixed, 3 nodes"]));
    assert_eq!(report["no_waste_vm_hours"], 1815.0 / 3600.0);
    assert_eq!(report["skipped"], json!([{ "cause": "its run time is unknown", "lines": [4] }]));
}

#[test]
fn the_table_and_the_page_name_what_is_left_out() {
    let dir = folder();
    let table = simulate(&dir, "jobs --html page.html").unwrap();
    let page = std::fs::read_to_string(dir.path().join("page.html")).unwrap();
    for words in ["as in the file", "no waste", "Skipped 1 row (line 4): its run time is unknown.", "Left out 1 job"] {
        assert!(table.contains(words) && page.contains(words), "{words}: {table}");
    }
    assert_eq!((page.matches("<figure").count(), page.contains("NaN")), (4, false));
    assert!(table.contains("in every run: it needs more VMs at once") && !table.contains("COST"), "{table}");
}

#[test]
fn a_price_gives_a_cost_and_a_run_without_most_jobs_gets_no_figures() {
    let dir = folder();
    let table = simulate(&dir, "jobs --vary pools.worker.max=1,3 --vary pools.worker.price=10").unwrap();
    let cells = |name: &str| -> Vec<_> {
        table.lines().find(|line| line.starts_with(name)).unwrap().split_whitespace().rev().collect()
    };
    assert!(table.contains("COST") && cells("worker.max=1")[..4] == ["jobs", "2", "-", "-"], "{table}");
    assert_eq!(cells("no waste")[1..3], ["5.04", "0.50"], "{table}");
}

#[test]
fn what_cannot_be_replayed_is_refused_with_its_cause() {
    let dir = folder();
    let packed = std::fs::read(dir.path().join("packed")).unwrap();
    std::fs::write(dir.path().join("cut"), &packed[..packed.len() / 2]).unwrap();
    std::os::unix::fs::symlink("jobs", dir.path().join("link")).unwrap();
    std::fs::write(dir.path().join("vague"), "1 0 -1 600 2\n2 0 -1 -1 2\n3 0 -1 -1 2\n").unwrap();
    for (words, cause) in [
        ("jobs --html ./jobs", "would overwrite the job history"),
        ("link --html jobs", "would overwrite the job history"),
        ("jobs --html cluster.toml", "would overwrite the cluster file"),
        ("vague", "would mislead.\nSkipped 2 rows (lines 2, 3): its run time is unknown."),
        ("jobs --vary pools.worker.max=1", "Left out 2 jobs (lines 3, 5) in every run: it needs more VMs"),
        ("none", "cannot read none: No such file"),
        ("cut", "cannot read cut"),
        ("cluster.toml", "has no job in the Standard Workload Format"),
        ("jobs --boot-time 60", "with its unit"),
        ("jobs --vary max=1,2", "write it as in pools.worker"),
        ("jobs --vary pools.worker.image=a", "goes only by a pool's min"),
        ("jobs --vary pools.wroker.max=1", "has no pool wroker"),
        ("jobs --vary pools.worker.idle_timeout=soon", "\"soon\" is not a time"),
        ("jobs --vary pools.worker.max=0", "no pool with a `max`"),
    ] {
        let complaint = simulate(&dir, words).unwrap_err();
        assert!(complaint.contains(cause), "{words}: {complaint}");
    }
    assert_eq!(std::fs::read_to_string(dir.path().join("jobs")).unwrap(), HISTORY);
}
