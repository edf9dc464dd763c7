//! The client against the emulator.

use oneburst_emulator::{Fault, FaultScope, Settings};
use oneburst_model::{VmId, VmState};
use oneburst_onegate::{Action, Client, Error, ServiceState, Value};

use super::{BRIEF, client, serve};
use crate::cloud::{Cloud, cluster};

const WORKER: VmId = VmId(2);

/// A service with one worker, and its controller's client.
async fn connected() -> (Cloud, Client) {
    let cloud = Cloud::running(Settings::default(), cluster(1)).await;
    let client = client(serve(cloud.emulator.gate_router()).await, &cloud.booted(VmId(1)).token.unwrap());
    (cloud, client)
}

#[tokio::test]
async fn a_controller_grows_a_role_and_ends_the_vm_that_it_chose() {
    let (cloud, client) = connected().await;
    client.scale("worker", 2).await.unwrap();
    assert!(client.scale("worker", 3).await.unwrap_err().is_refused());
    let service = client.service().await.unwrap();
    let new = service.role("worker").unwrap().members[1].clone();
    assert_eq!((service.state, new.name.as_deref()), (ServiceState::Scaling, Some("worker_1_(service_1)")));

    cloud.until_vm(new.id, VmState::Running).await;
    client.publish(new.id, &[("READY", Value::plain("YES").unwrap())]).await.unwrap();
    let vm = client.vm(new.id).await.unwrap();
    assert!(vm.is_ready());
    assert_eq!(vm.addresses, [cloud.booted(new.id).address]);
    assert!(client.act(new.id, Action::Resume).await.unwrap_err().is_refused());

    client.act(new.id, Action::Terminate).await.unwrap();
    cloud.until_vm(new.id, VmState::Done).await;
    assert_eq!(client.vm(new.id).await, Err(Error::Gone { vm: new.id }));
    assert_eq!(client.act(new.id, Action::TerminateHard).await, Err(Error::Gone { vm: new.id }));
    let actions: Vec<_> = cloud.emulator.journal().entries.into_iter().filter_map(|entry| entry.action).collect();
    assert_eq!(actions, ["resume", "terminate"]);
}

#[tokio::test]
async fn only_the_extended_view_has_the_schedulers_reason() {
    let (cloud, client) = connected().await;
    cloud.emulator.start_fault(Fault::NoCapacity, FaultScope::default()).unwrap();
    client.scale("worker", 2).await.unwrap();
    let vm = client.service_extended().await.unwrap().roles[1].members[1].vm.clone().unwrap();
    assert!(vm.scheduler_message().unwrap().contains("Not enough CPU"));
    assert_eq!(client.vm(vm.id).await.unwrap().scheduler_message(), None);
}

#[tokio::test]
async fn no_broken_server_makes_a_vm_look_gone() {
    let (cloud, client) = connected().await;
    let cases = [
        (Fault::GateDown, "HTTP 503"),
        (Fault::FlowDown, "HTTP 404"),
        (Fault::GateEmpty, "the reply is empty"),
        (Fault::GateCut, "broke before the reply was whole"),
        (Fault::GateSlow, "did not answer in time"),
    ];
    for (fault, cause) in cases {
        cloud.emulator.start_fault(fault, FaultScope::default()).unwrap();
        let asker = if fault == Fault::GateSlow { client.with_patience(BRIEF, 0) } else { client.clone() };
        for error in [asker.service().await.unwrap_err(), asker.vm(WORKER).await.unwrap_err()] {
            assert!(error.is_unknown() && error.to_string().contains(cause), "{fault}: {error}");
        }
        cloud.emulator.end_fault(fault);
        assert_eq!(client.vm(WORKER).await.unwrap().state, VmState::Running);
    }
}

#[tokio::test]
async fn a_wrong_token_and_a_restricted_key_are_refused() {
    let (cloud, controller) = connected().await;
    let stranger = client(serve(cloud.emulator.gate_router()).await, "wrong");
    assert!(stranger.service().await.unwrap_err().is_refused());
    let error = controller.publish(WORKER, &[("ROLE_NAME", Value::plain("x").unwrap())]).await.unwrap_err();
    assert!(error.is_refused() && error.to_string().contains("HTTP 403"), "{error}");
}

#[tokio::test]
async fn a_key_that_onegate_would_misread_is_never_sent() {
    let (cloud, client) = connected().await;
    for keys in [&["SLURM_READY"][..], &["lower"], &["1ST"], &["A\nB"], &[""], &["TWICE", "TWICE"]] {
        let attributes: Vec<_> = keys.iter().map(|key| (*key, Value::plain("YES").unwrap())).collect();
        assert!(client.publish(WORKER, &attributes).await.unwrap_err().is_refused(), "{keys:?}");
    }
    assert_eq!(cloud.emulator.journal().total, 0);
}

#[tokio::test]
async fn a_value_of_a_mebibyte_arrives_whole() {
    let (_cloud, client) = connected().await;
    let value = Value::base64url(&vec![0xfb; 768 << 10]);
    client.publish(WORKER, &[("LARGE", value.clone())]).await.unwrap();
    assert!(client.vm(WORKER).await.unwrap().attribute("LARGE") == Some(value.as_str()));
}
