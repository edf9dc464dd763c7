//! `destroy` against the emulator.

use std::sync::atomic::Ordering;

use oneburst_emulator::Fault;
use oneburst_model::ServiceId;
use oneburst_onegate::ServiceState;
use serde_json::json;

use crate::rig::{Rig, administrator, alice};

async fn deployed() -> Rig {
    let rig = Rig::new("state.keep = false\npools.worker.min = 2\npools.spare.max = 2").await;
    rig.run("deploy").await.ok();
    rig
}

#[tokio::test]
async fn only_a_yes_destroys_and_then_nothing_is_left() {
    let rig = deployed().await;
    for answer in ["", "\n", "no\n", "yep\n"] {
        let run = rig.answer("destroy", answer).await;
        run.fails_with(&["nothing was destroyed", "--yes"]);
        assert!(run.messages.contains("service 1, with its 3 VMs"), "{}", run.messages);
    }
    assert_eq!(rig.live_vms(), 3);

    assert_eq!(rig.answer("destroy", "Yes\r\n").await.ok().output, "Cluster one is destroyed.\n");
    assert_eq!((rig.live_vms(), rig.front_end.template_names().len()), (0, 0));
    assert_eq!(rig.run("destroy").await.ok().output, "You have no cluster called one.\n");
    assert_eq!(rig.run("deploy --json").await.json()["service"], 2);
}

#[tokio::test]
async fn a_cluster_that_is_stuck_deploying_can_be_destroyed() {
    let rig = Rig::new("state.keep = false").await;
    rig.guests_report.store(false, Ordering::Relaxed);
    rig.run("deploy --timeout 0s").await.fails_with(&["not ready"]);
    let said = rig.run("destroy --yes --json").await.json();
    assert_eq!(said, json!({ "name": "one", "service": 1, "vms": [1], "kept": [] }));
    assert_eq!(rig.live_vms(), 0);
}

#[tokio::test]
async fn the_vms_that_oneflow_forgets_after_a_failed_scale_are_ended_too() {
    let rig = deployed().await;
    rig.fault(Fault::NoLease, 1);
    rig.emulator.scale(ServiceId(1), "worker", 9).await.unwrap_err();
    assert_eq!(rig.emulator.service(ServiceId(1)).unwrap().state, ServiceState::FailedScaling);
    assert!(rig.run("deploy").await.ok().messages.contains("FAILED_SCALING"));
    assert_eq!(rig.run("destroy --yes --json").await.json()["vms"], json!([1, 2, 3, 4]));
    assert_eq!(rig.live_vms(), 0);
}

#[tokio::test]
async fn guests_that_ignore_a_shutdown_are_named_and_then_switched_off() {
    let rig = deployed().await;
    rig.fault(Fault::ShutdownIgnored, 0);
    rig.run("destroy --yes --timeout 0s").await.fails_with(&["has not ended", "UNDEPLOYING", "VM 2"]);
    rig.run("deploy").await.fails_with(&["being deleted"]);
    rig.run("destroy --yes --hard").await.ok();
    assert_eq!(rig.live_vms(), 0);
}

#[tokio::test]
async fn an_administrator_does_not_destroy_a_users_cluster_of_the_same_name() {
    let rig = deployed().await;
    rig.log_in(&administrator());
    assert_eq!(rig.run("destroy --yes --json").await.json()["service"], json!(null));
    assert_eq!((rig.live_vms(), rig.front_end.template_names().len()), (3, 1));
}

#[tokio::test]
async fn a_service_that_only_shares_the_name_is_neither_taken_for_the_cluster_nor_destroyed() {
    let rig = Rig::new("").await;
    let template = json!({ "name": "one", "roles": [{ "name": "web", "type": "vm", "template_id": 0 }] });
    let template = rig.front_end.create_service_template(&alice(), template).unwrap();
    for words in ["is not oneburst's", "services 1, 2 are all called one"] {
        rig.front_end.instantiate(&alice(), template, json!({})).unwrap();
        rig.run("deploy").await.fails_with(&[words]);
        rig.run("destroy --yes").await.fails_with(&[words]);
    }
    assert!(rig.emulator.services().iter().all(|service| service.state == ServiceState::Running));
}
