//! The client against answers that the emulator never gives.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Router;
use axum::http::StatusCode;
use oneburst_model::{VmId, VmState};
use oneburst_onegate::{Action, Client, ServiceState, Value};
use serde_json::{Value as Json, json};
use tokio::net::TcpSocket;

use super::{AMPLE, client, serve};
use crate::recording;

/// A client whose server gives these answers in turn and then repeats the last, and a count of its requests.
async fn answering(answers: &[(u16, &str)]) -> (Client, impl Fn() -> usize + use<>) {
    let answers: Vec<_> = answers.iter().map(|&(status, body)| (status, body.to_owned())).collect();
    let count = Arc::new(AtomicUsize::new(0));
    let counted = count.clone();
    let router = Router::new().fallback(async move || {
        let (status, body) = answers[counted.fetch_add(1, Ordering::SeqCst).min(answers.len() - 1)].clone();
        (StatusCode::from_u16(status).unwrap(), [("Location", "/elsewhere")], body)
    });
    (client(serve(router).await, "token"), move || count.load(Ordering::SeqCst))
}

async fn showing(reply: &Json) -> Client {
    answering(&[(200, &reply.to_string())]).await.0
}

fn service_of(roles: Json) -> Json {
    json!({"SERVICE": {"name": "one", "id": "1", "state": 2, "roles": roles}})
}

#[tokio::test]
async fn a_read_is_retried_until_it_works() {
    let vm = json!({"VM": {"ID": "1", "STATE": "3", "LCM_STATE": "3"}}).to_string();
    let (client, requests) = answering(&[(503, ""), (200, &vm[..20]), (200, &vm)]).await;
    assert_eq!(client.with_patience(AMPLE, 5).vm(VmId(1)).await.unwrap().state, VmState::Running);
    assert_eq!(requests(), 3);
}

#[tokio::test]
async fn retries_are_bounded() {
    let (client, requests) = answering(&[(404, "Service 1 not found")]).await;
    assert!(client.with_patience(AMPLE, 2).service().await.unwrap_err().is_unknown());
    assert_eq!(requests(), 3);
    assert!(
        client.with_patience(AMPLE, 1).publish(VmId(1), &[("A", Value::base64(b"a"))]).await.unwrap_err().is_unknown()
    );
    assert_eq!(requests(), 3 + 2);
}

#[tokio::test]
async fn a_scale_or_an_action_is_never_sent_twice() {
    let (client, requests) = answering(&[(503, "")]).await;
    let client = client.with_patience(AMPLE, 5);
    assert!(client.scale("worker", 2).await.unwrap_err().is_unknown());
    assert!(client.act(VmId(2), Action::Terminate).await.unwrap_err().is_unknown());
    assert_eq!(requests(), 2);
}

#[tokio::test]
async fn a_definite_answer_is_not_asked_for_again_and_no_redirect_is_followed() {
    for (status, body) in [(400, "Service 1 does not contain VM 2."), (401, "Not authorized"), (307, "")] {
        let (client, requests) = answering(&[(status, body)]).await;
        let error = client.with_patience(AMPLE, 5).vm(VmId(2)).await.unwrap_err();
        assert_eq!((error.is_gone(), error.is_refused(), requests()), (status == 400, status != 400, 1), "{error}");
    }
}

#[tokio::test]
async fn a_vm_is_gone_only_if_the_answer_names_it() {
    let unclear = [
        (400, "Service 1 does not contain VM 1."),
        (400, "Service 1 does not contain VM 22."),
        (400, "Service 1 is empty."),
        (404, "Service 1 does not contain VM 2."),
        (200, "<html>Sign in</html>"),
        (200, r#"{"VM": {"ID": "3", "STATE": "6", "LCM_STATE": "0"}}"#),
    ];
    for answer in unclear {
        let error = answering(&[answer]).await.0.vm(VmId(2)).await.unwrap_err();
        assert!(error.is_unknown(), "{answer:?}: {error}");
    }
}

#[tokio::test]
async fn a_closed_port_is_named() {
    // Bound but not listening, so that nobody else can take it.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    let error = client(address, "token").service().await.unwrap_err();
    assert!(
        error.is_unknown() && error.to_string().contains(&format!("cannot connect to http://{address}")),
        "{error}"
    );
}

#[tokio::test]
async fn a_servers_words_reach_the_log_short_and_on_one_line() {
    let (client, _) = answering(&[(502, &"\x1b[2J\n".repeat(1000))]).await;
    let message = client.service().await.unwrap_err().to_string();
    assert!(message.len() < 400 && !message.contains(char::is_control), "{message}");
}

#[tokio::test]
async fn one_odd_entry_does_not_spoil_the_rest() {
    let nodes = json!([
        {"deploy_id": 2, "vm_info": null},
        {"deploy_id": 3, "vm_info": {"VM": {"ID": "3", "STATE": "1", "LCM_STATE": "0", "TEMPLATE": {}}}},
        {"deploy_id": 4, "vm_info": {"VM": {"ID": "4", "STATE": "3", "LCM_STATE": "999", "USER_TEMPLATE": {"K": {}}}}},
        {"vm_info": null},
    ]);
    let roles = json!([{"name": "worker", "cardinality": 4, "state": 99, "nodes": nodes}, {"name": "gpu"}]);
    let service = showing(&service_of(roles)).await.service_extended().await.unwrap();

    let [worker, gpu] = &service.roles[..] else { panic!("{service:?}") };
    let members: Vec<_> =
        worker.members.iter().map(|member| (member.id.0, member.vm.as_ref().map(|vm| vm.state))).collect();
    assert_eq!(members, [(2, None), (3, Some(VmState::Pending)), (4, Some(VmState::Other))]);
    assert_eq!((worker.state, worker.unreadable), (ServiceState::Other(99), 1));
    assert_eq!(gpu.unreadable, 1, "a role with no list of VMs is not known to be empty");
}

#[tokio::test]
async fn a_service_without_roles_is_no_answer() {
    for reply in [service_of(json!([])), service_of(Json::Null), json!({})] {
        assert!(showing(&reply).await.service().await.unwrap_err().is_unknown(), "{reply}");
    }
}

#[tokio::test]
async fn addresses_are_found_in_every_recorded_shape_of_nic() {
    let addresses =
        |vm: &oneburst_onegate::Vm| vm.addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
    let exchanges = recording::load("nics");
    let service = showing(&exchanges[1].reply).await.service_extended().await.unwrap();
    let mut found = Vec::new();
    for (role, exchange) in service.roles.iter().zip(&exchanges[2..]) {
        let single = showing(&exchange.reply).await.vm(role.members[0].id).await.unwrap();
        found.push(format!(
            "{}: {} / {}",
            role.name,
            addresses(role.members[0].vm.as_ref().unwrap()),
            addresses(&single)
        ));
    }
    let expected = [
        "controller: 192.0.2.70 198.51.100.2 / 192.0.2.70 198.51.100.2",
        "v6: 2001:db8:1::44ff:fe3c:5c4 fd00:1::44ff:fe3c:5c4 / 2001:db8:1::44ff:fe3c:5c4",
        "v6static: 2001:db8:2::10 / ",
        "dual: 203.0.113.1 2001:db8:3::cbff:fe00:7101 / 203.0.113.1 2001:db8:3::cbff:fe00:7101",
        "ether:  / ",
        "bare:  / ",
    ];
    assert_eq!(found, expected);
}
