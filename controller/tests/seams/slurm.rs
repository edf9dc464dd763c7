//! Reading and changing Slurm, through stand-ins for its commands that give the output of the real ones.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use oneburst::slurmctld::{Change, QueueObserver, apply_changes};
use oneburst_planner::Outcome;
use oneburst_slurm::{NodeChange, NodeName, Slurm, SlurmWriter};

/// Logs its arguments, and answers from the recordings. The refusals are in the words of scontrol 24.11.
const STAND_IN: &str = r#"#!/bin/sh
here=$(dirname "$0")
echo "$(basename "$0") $*" >>"$here/calls"
case "$*" in
    -V) echo slurm-wlm 24.11.5 ;;
    *'show nodes') cat "$here/recorded/nodes-24.11.5.json" ;;
    *'show partitions') cat "$here/recorded/partitions-24.11.5.txt" ;;
    *'show reservations')
        [ ! -e "$here/down" ] || { echo 'Unable to contact slurm controller (connect failure)' >&2; exit 1; }
        cat "$here/recorded/reservations-24.11.5.json" ;;
    *'show licenses') echo '{"licenses": [], "errors": []}' ;;
    *--json*) echo '{"jobs": [], "errors": []}' ;;
    *--Format=*) sed "s/;/${5##*:}/g" "$here/recorded/squeue-24.11.5.txt" ;;
    *nodename=gone*) echo 'slurm_update error: Invalid node name specified' >&2; exit 1 ;;
    delete*busy*) echo 'scontrol: error: delete_node busy: Requested nodes are busy' >&2; exit 1 ;;
esac
"#;

struct Recorded(tempfile::TempDir);

impl Recorded {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let recorded = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/slurm/tests/fixtures");
        std::os::unix::fs::symlink(recorded, dir.path().join("recorded")).unwrap();
        for program in ["scontrol", "squeue"] {
            std::fs::write(dir.path().join(program), STAND_IN).unwrap();
            std::fs::set_permissions(dir.path().join(program), std::fs::Permissions::from_mode(0o755)).unwrap();
        }
        Self(dir)
    }

    fn slurm(&self) -> Slurm {
        Slurm::local().installed_in(self.0.path())
    }

    fn calls(&self) -> Vec<String> {
        std::fs::read_to_string(self.0.path().join("calls")).unwrap().lines().map(str::to_owned).collect()
    }
}

/// One test, since a program cannot be run while another thread's child has it open for writing.
#[tokio::test]
async fn slurm_is_read_whole_or_not_at_all_and_each_change_says_what_came_of_it() {
    read(&Recorded::new()).await;
    change(&Recorded::new()).await;
}

async fn read(recorded: &Recorded) {
    let state = tempfile::tempdir().unwrap();
    let mut observer = QueueObserver::for_slurm(recorded.slurm(), state.path());
    let queue = observer.read().await.unwrap();
    assert!(queue.nodes.iter().any(|node| node.name.as_str() == "w3" && node.state.drain));
    assert_eq!((queue.jobs.len() > 10, queue.reservations.len(), queue.partitions.len()), (true, 2, 2));
    let place = |words| recorded.calls().iter().position(|call| call.contains(words)).unwrap();
    assert!(place("show nodes") < place("--Format"), "a job that started before its node was drained could be missed");

    assert!(!observer.may_have_changed());
    std::fs::create_dir(state.path().join("hash.7")).unwrap();
    assert!(observer.may_have_changed());

    std::fs::write(recorded.0.path().join("down"), "").unwrap();
    assert!(observer.read().await.unwrap_err().to_string().contains("Unable to contact"));
}

async fn change(recorded: &Recorded) {
    let [a, b, busy, gone] = ["a", "b", "busy", "gone"].map(|name| name.parse::<NodeName>().unwrap());
    let drain = NodeChange::Drain { reason: "x; $(y)" };
    let changes = [
        Change::Node(&busy, NodeChange::Delete),
        Change::Node(&a, drain),
        Change::Release { job: &"7".into() },
        Change::Node(&gone, NodeChange::Future),
        Change::Node(&b, drain),
        Change::MoveReservation { name: "r", nodes: &["a".to_owned()] },
    ];
    let outcomes = apply_changes(&SlurmWriter::new(recorded.slurm()), &changes).await;
    let names: Vec<_> = outcomes.iter().map(Outcome::name).collect();
    assert_eq!(names, ["failed", "done", "done", "skipped", "done", "done"]);
    assert_eq!(outcomes[0].cause(), Some("scontrol failed: delete_node busy: Requested nodes are busy"));
    let expected = [
        "scontrol update reservationname=r nodes=a",
        "scontrol update nodename=a,b state=drain reason=x; $(y)",
        "scontrol update nodename=gone state=future",
        "scontrol delete nodename=busy",
        "scontrol release 7",
    ];
    assert_eq!(recorded.calls(), expected);

    let shared = [Change::Node(&a, NodeChange::Delete), Change::Node(&busy, NodeChange::Delete)];
    let outcomes = apply_changes(&SlurmWriter::new(recorded.slurm()), &shared).await;
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Outcome::Unknown(_))), "{outcomes:?}");
}
