//! Reservations of nodes that do not exist yet.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use serde_json::Value;
use test_tag::tag;

use crate::elastic;

/// Books nodes of the pool `worker` for the ordinary user, under the name `b`.
pub fn book(lab: &Lab, options: &str) -> String {
    lab.root(&format!("oneburst reserve --pool worker --name b --users researcher {options}"))
}

pub fn reservation(lab: &Lab, name: &str) -> Option<Value> {
    let all: Value = serde_json::from_str(&lab.root("scontrol --json show reservations")).unwrap();
    all["reservations"].as_array().unwrap().iter().find(|it| it["name"] == name).cloned()
}

pub fn nodes_of(lab: &Lab, name: &str) -> Vec<String> {
    let list = reservation(lab, name).expect("the reservation is there")["node_list"].as_str().unwrap().to_owned();
    lab.root(&format!("scontrol show hostnames '{list}'")).lines().map(str::to_owned).collect()
}

/// Waits until the booking is wholly on nodes that are not among `gone`.
pub fn wait_until_filled(lab: &Lab, gone: &[&str]) -> Vec<String> {
    let is_real = |node: &String| !node.contains("spare") && !gone.contains(&node.as_str());
    wait_until("the booking to have its nodes", || nodes_of(lab, "b").iter().all(is_real));
    nodes_of(lab, "b")
}

pub fn refusal(lab: &Lab, command: &str) -> String {
    lab.root(&format!("! {command} 2>&1"))
}

#[test]
fn a_booking_has_its_vms_at_its_start_for_its_user_alone_whatever_happens_to_them() {
    let lab = Lab::up(&elastic(4));
    assert!(book(&lab, "--nodes 2 --start now+2hours --duration 5m").starts_with("Booked 2 nodes of pool worker"));
    let job = lab.submit("--reservation=b -N2");
    wait_for_words("Waits for its reservation b, which starts at", || job.why());
    lab.let_the_controller_look(2);
    assert!(lab.workers().is_empty());

    lab.act("reboot", "controller");
    wait_until("the controller", || lab.root("oneburst status --json || true").contains("\"ready\": true"));
    lab.root("scontrol update reservation=b start=now+30 duration=10");
    let start_ms = reservation(&lab, "b").unwrap()["start_time"]["number"].as_u64().unwrap() * 1000;
    let nodes = wait_until_filled(&lab, &[]);
    job.completes(1);
    assert!(lab.workers().iter().all(|vm| vm.started_ms.unwrap() < start_ms && nodes.contains(&vm.hostname)));

    lab.root("useradd other");
    assert!(
        refusal(&lab, "runuser -u other -- sbatch -o /dev/null --reservation=b --wrap true").contains("Access denied")
    );
    assert!(!nodes.contains(&lab.root("cd /; srun hostname 2>/dev/null")));

    lab.act("terminate", &nodes[0]);
    lab.act("kill", &nodes[1]);
    let nodes = wait_until_filled(&lab, &[&nodes[0], &nodes[1]]);
    lab.let_the_controller_look(3);
    assert_eq!(lab.user("srun --reservation=b -N2 hostname | sort"), nodes.join("\n"));

    wait_until("the reservation to be free", || lab.root("squeue -h").is_empty());
    lab.root("scontrol delete reservation=b");
    lab.wait_for_no_workers();
}

#[test]
fn a_queue_that_wants_every_vm_leaves_a_booking_its_share() {
    let lab = Lab::up(&elastic(3));
    book(&lab, "--nodes 1 --start now+2hours --duration 5m");
    let long = [(); 3].map(|()| lab.submit("--exclusive"));
    long[1].wait_for_start(1);
    wait_for_words("Reservations hold 1, which only a job whose --time ends before them may use", || long[2].why());
    assert_eq!(lab.workers().len(), 2);

    // A short job may borrow the last VM, and the long one must not follow it there.
    let short = lab.submit("--exclusive --time=1");
    let borrowed = short.wait_for_start(1);
    assert_eq!(nodes_of(&lab, "b"), [borrowed]);
    short.completes(1);
    wait_until("the borrowed VM to go", || lab.workers().len() == 2);
    assert_eq!(long[2].state(), "PENDING");

    lab.root("scontrol update reservation=b start=now duration=10");
    assert_eq!(lab.user("srun --reservation=b echo booked 2>/dev/null"), "booked");
    assert_eq!(long.map(|job| job.starts().len()), [1, 1, 0]);
}

#[test]
fn a_booking_past_max_or_with_a_senseless_flag_is_refused() {
    let lab = Lab::on_oneflow(&(elastic(3) + "[pools.fixed]\n"), &[]);
    book(&lab, "--nodes 2 --start now+2hours --duration 1:00:00 --flags DAILY");
    let reserve = "oneburst reserve --users root --duration 5m";
    for (options, words) in [
        ("--pool worker --nodes 4", "has a max of 3"),
        ("--pool worker --nodes 2 --start now+1590minutes", "other reservations hold 2"),
        ("--pool fixed --nodes 1", "scaled by hand"),
        ("--pool nowhere --nodes 1", "the pools are: fixed, worker"),
        ("--pool worker --nodes 1 --start someday", "Slurm refuses --start or --duration"),
        ("--pool worker --nodes 1 --flags maint", "maintenance boots nothing"),
        ("--pool worker --nodes 1 --flags time_float", "would never begin"),
        ("--pool worker --nodes 1 --flags replace", "replaced anyway"),
    ] {
        let said = refusal(&lab, &format!("{reserve} {options}"));
        assert!(said.contains(words), "{options}: {said}");
    }
    lab.root(&format!("{reserve} --pool worker --nodes 3 --start now+4hours"));
    assert_eq!(lab.root("scontrol -o show reservations | wc -l"), "2");
}

#[test]
fn a_booking_that_the_cloud_cannot_fill_is_reported_before_it_starts() {
    let lab = Lab::up(&elastic(2));
    lab.fault("no-capacity on");
    book(&lab, "--nodes 2 --start now+59 --duration 5m");
    let status = wait_for_words("the booking b starts in", || lab.status_text());
    assert!(status.contains("lacks 2 nodes") && status.contains("capacity"), "{status}");
    lab.fault("no-capacity off");
    wait_until_filled(&lab, &[]);
}

#[tag(not_in_ci)]
#[test]
fn a_daily_or_weekly_booking_gives_its_vms_back_between_occurrences() {
    let lab = Lab::up(&elastic(2));
    book(&lab, "--nodes 1 --duration 1 --flags daily");
    lab.root("oneburst reserve --pool worker --name w --users root --nodes 1 --duration 1 --flags weekly");
    let start = |name| reservation(&lab, name).unwrap()["start_time"]["number"].as_u64().unwrap();
    let first = ["b", "w"].map(start);
    wait_until("both to have a VM", || lab.workers().len() == 2);
    lab.wait_for_no_workers();
    assert_eq!([start("b") - first[0], start("w") - first[1]].map(|seconds| (seconds + 43_200) / 86_400), [1, 7]);
    assert!(["b", "w"].iter().all(|name| nodes_of(&lab, name)[0].contains("spare")));

    lab.root("scontrol update reservation=b start=now+30 duration=1");
    wait_until_filled(&lab, &[]);
}
