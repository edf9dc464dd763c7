//! The two promises: what was written against a release still works, and what a release stored opens whole.
//!
//! The files in `fixtures/released/` were made by the programs of release 0.1.0, and those in `fixtures/afa6017/` by that
//! commit's.

mod direct;

use std::path::{Path, PathBuf};

use oneburst_tests::browser::Tunnel;
use oneburst_tests::{Lab, release, wait_for_words, wait_until};
use serde_json::Value;

const FIRST: &str = "released";
const LATEST: &str = "afa6017";

fn fixture(release: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(release).join(name)
}

fn read(release: &str, name: &str) -> String {
    std::fs::read_to_string(fixture(release, name)).unwrap()
}

#[test]
fn every_released_command_flag_json_key_route_metric_and_attribute_is_still_there() {
    let lab = Lab::up(release::CLUSTER);
    release::exercise(&lab);
    let today = release::interface(&lab, &Lab::programs());
    let released = read(FIRST, "interface.txt") + &read(LATEST, "interface.txt");
    assert!(released.lines().count() > 1400);
    assert_eq!(Vec::from_iter(released.lines().filter(|line| !today.contains(*line))), [""; 0]);
}

#[test]
fn the_released_cluster_files_are_read() {
    for name in ["basic", "elastic", "gpu"] {
        let config = oneburst_cluster::ClusterFile::load(fixture(FIRST, &format!("{name}.toml"))).unwrap().config;
        assert!(config.pools.contains_key(&"worker".parse().unwrap()), "{name}");
    }
}

#[test]
fn the_first_releases_controller_files_and_backup_open_whole() {
    a_controllers_files_and_backup_open_whole(FIRST);
}

#[test]
fn the_latest_releases_controller_files_and_backup_open_whole() {
    a_controllers_files_and_backup_open_whole(LATEST);
}

fn a_controllers_files_and_backup_open_whole(release: &str) {
    let lab = Lab::up_with(release::CLUSTER, &["--fault", "controller-late", "--no-wait"]);
    lab.send("controller", &fixture(release, "controller.tar.gz"), "tar -C / -xz");
    let stored =
        |name: &str| -> Value { serde_json::from_str(&lab.root(&format!("cat /var/lib/oneburst/{name}"))).unwrap() };
    let (state, accepted, minutes) = (stored("state.json"), stored("accepted.json"), renew_the_history(&lab));
    let key = lab.root("base64 -w0 /etc/munge/munge.key");
    let events = lab.root("oneburst events -n 999");
    let shapes = || lab.root("grep '^# oneburst shape' /etc/slurm/slurm.conf");
    let released_shapes = shapes();
    lab.fault("controller-late off");

    wait_for_words("healthy", || lab.root("oneburst status 2>&1 || true"));
    lab.wait_for_idle(1);
    let spare = lab.status()["pools"][0].clone();
    assert_eq!((&spare["name"], &spare["paused"]), (&"spare".into(), &true.into()));
    // The size of a lab's disk differs between machines, and the first release knew no `TmpDisk`.
    wait_for_words("TmpDisk=", shapes);
    let without_disks =
        |text: &str| Vec::from_iter(text.split_whitespace().filter(|it| !it.starts_with("TmpDisk="))).join(" ");
    assert_eq!((without_disks(&shapes()), lab.workers_ever().len()), (without_disks(&released_shapes), 1));
    if release == FIRST {
        let disk = lab.root("grep -o -m1 ' TmpDisk=[0-9]*' /etc/slurm/slurm.conf | tr -d ' '");
        let learnt = format!("{disk} Gres=gpu:h100:1, where an earlier one had CPUs=2");
        wait_for_words(&learnt, || lab.root("oneburst events"));
    }
    assert_eq!(
        (&stored("state.json")["pools"]["spare"], stored("accepted.json")),
        (&state["pools"]["spare"], accepted)
    );
    assert_eq!(lab.run(&["attribute", "controller", "SLURM_MUNGE_KEY"]), key);
    assert!(events.lines().count() > 4 && lab.root("oneburst events -n 999").starts_with(&events));
    let cluster: Value = serde_json::from_str(&Tunnel::to(&lab).get("/api/v1/cluster")).unwrap();
    assert_eq!(cluster["history"][0]["samples"][0]["at_ms"], minutes[0]["start_ms"]);
    assert_eq!(lab.root("ls /var/lib/oneburst | grep hand-edit || true"), "");

    lab.send("controller", &fixture(release, "backup.gz"), "gunzip >/root/backup; oneburst restore /root/backup");
    let log_in = "ldapwhoami -x -H ldapi:/// -D uid=ada,ou=People,dc=slurm,dc=local -w";
    assert!(lab.root(&format!("{log_in} '{}'", release::PASSWORD)).contains("uid=ada"));
    assert_eq!(lab.root("id -Gn ada; scontrol show config | grep MaxArraySize | tr -dc 0-9"), "ada physics\n77");
    assert!(lab.root("sacct -anXP -S 2026-01-01 -o jobname,user,state").starts_with("released|ada|COMPLETED"));
    wait_until("the key to be published", || lab.run(&["attribute", "controller", "SLURM_MUNGE_KEY"]) == key);
}

/// The history keeps one day, so its minutes are moved to an hour ago. Returns them.
fn renew_the_history(lab: &Lab) -> Vec<Value> {
    let mut history: Value = serde_json::from_str(&lab.root("cat /var/lib/oneburst/history.json")).unwrap();
    let this_minute = lab.root("date +%s").parse::<u64>().unwrap() / 60;
    let minutes = history["minutes"].as_array_mut().unwrap();
    minutes.retain(|minute| minute["pools"].get("spare").is_some());
    for (number, minute) in (this_minute - 60..).zip(minutes.iter_mut()) {
        minute["start_ms"] = (number * 60_000).into();
    }
    let minutes = minutes.clone();
    lab.root(&format!("echo '{history}' >/var/lib/oneburst/history.json"));
    minutes
}
