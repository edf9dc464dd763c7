//! OneFlow's REST API against its recording, and the rest of the front-end against OpenNebula's source.

use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use dxr::{FaultResponse, MethodCall, MethodResponse, Value};
use oneburst_emulator::{Account, Fault, FaultScope, FrontEnd, Inventory, Refusal, Settings};
use oneburst_model::{ServiceId, VmId, VmState};
use oneburst_onegate::{Context, ServiceState};
use serde_json::{Value as Json, json};
use tokio::time::{Instant, sleep_until, timeout};
use tower::ServiceExt;

use crate::cloud::{Cloud, cluster};
use crate::recording;

const VM_TEMPLATE: &str = "CPU=1\nMEMORY=128\nCONTEXT=[TOKEN=YES,NETWORK=YES,REPORT_READY=YES,SET_HOSTNAME=\"$NAME\"]";

fn alice() -> Account {
    Account::new(2, "alice", "secret")
}

/// A cloud whose VM templates 0 and 1 are alike.
fn front_end(settings: Settings) -> (Cloud, FrontEnd) {
    let cloud = Cloud::empty(settings, Duration::ZERO);
    let front_end = FrontEnd::new(cloud.emulator.clone(), Inventory::new(alice()));
    for name in ["a", "b"] {
        front_end.create_vm_template(&alice(), &format!("NAME={name}\n{VM_TEMPLATE}")).unwrap();
    }
    (cloud, front_end)
}

async fn send(router: Router, request: axum::http::request::Builder, body: String) -> (u16, String) {
    let response = router.oneshot(request.body(Body::from(body)).unwrap()).await.unwrap();
    let status = response.status().as_u16();
    let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
    (status, String::from_utf8(body.into()).unwrap())
}

async fn until(cloud: &Cloud, id: ServiceId, state: ServiceState) {
    let reached = cloud.emulator.wait_until(|emulator| emulator.service(id).unwrap().state == state);
    timeout(Duration::from_secs(600), reached).await.unwrap();
}

/// Drops what the emulator does not keep: times, a template's id, OneFlow's own counters, and networks' states.
fn comparable(mut reply: Json) -> Json {
    fn strip(json: &mut Json) {
        match json {
            Json::Object(fields) => {
                let unkept = ["registration_time", "start_time", "timestamp", "on_hold", "last_vmname"];
                fields.retain(|key, value| !unkept.contains(&key.as_str()) && (key != "cooldown" || *value != 300));
                if fields.get("TYPE").is_some_and(|kind| kind == "101") {
                    fields.remove("ID");
                }
                fields.values_mut().for_each(strip);
            }
            Json::Array(items) => {
                items.retain(|item| item["message"] != "New state: DEPLOYING_NETS");
                items.iter_mut().for_each(strip);
            }
            _ => {}
        }
    }
    // A refusal can end in JSON, whose keys the emulator sorts.
    if let Some((words, quoted)) = reply.as_str().and_then(|text| text.split_once(" from {")) {
        return json!([words, serde_json::from_str::<Json>(&format!("{{{quoted}")).unwrap()]);
    }
    strip(&mut reply);
    reply
}

#[tokio::test(start_paused = true)]
async fn a_replay_of_oneflows_rest_api_gets_the_recorded_answers() {
    let taken_vm_ids = (11..36).map(VmId).collect();
    let (cloud, front_end) = front_end(Settings {
        first_service_id: ServiceId(17),
        first_vm_id: VmId(10),
        taken_vm_ids,
        ..Settings::default()
    });
    let ready = |id| cloud.emulator.set_attribute(VmId(id), "READY", "YES").unwrap();
    let start = Instant::now();
    for exchange in recording::load("oneflow-rest") {
        match exchange.note.as_str() {
            "show" => [10, 36].into_iter().for_each(ready),
            "same value" => ready(37),
            _ => {}
        }
        sleep_until(start + Duration::from_secs_f64(exchange.time)).await;
        let path = exchange.path.replace("/service_template/8", "/service_template/0");
        let mut request = Request::builder().method(exchange.method.as_str()).uri(path);
        if exchange.token.is_some() {
            request = request.header("Authorization", format!("Basic {}", STANDARD.encode("alice:secret")));
        }
        let (status, text) = send(front_end.flow_router(), request, exchange.body).await;
        let reply = serde_json::from_str(&text).unwrap_or(Json::String(text));
        assert_eq!((status, comparable(reply)), (exchange.status, comparable(exchange.reply)), "{}", exchange.note);
    }

    // The recorded context is that of this service's first worker.
    let (real, emulated) = (Context::load(&recording::folder()).unwrap(), cloud.booted(VmId(36)).context);
    for name in
        ["DIRECT", "DOLLAR", "EMPTY", "LDAP_BASE", "MULTI", "MY_ROLE", "SECRET", "SET_HOSTNAME", "TRICKY", "VMID"]
    {
        assert_eq!(emulated.get(name), real.get(name), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn oneflow_deletes_a_reference_from_an_input_and_fails_on_a_final_backslash() {
    let (cloud, front_end) = front_end(Settings::default());
    let role = json!({ "name": "a", "type": "vm", "template_id": 0, "cardinality": 1 });
    let template = json!({ "name": "t", "roles": [role], "user_inputs": { "A": "O|text|a| |" } });
    let template = front_end.create_service_template(&alice(), template).unwrap();
    let start =
        |value| front_end.instantiate(&alice(), template, json!({ "user_inputs_values": { "A": value } })).unwrap();

    until(&cloud, start("a${x.y}b"), ServiceState::Running).await;
    assert_eq!(cloud.booted(VmId(1)).context.get("A"), Some("ab"));
    until(&cloud, start("a\\"), ServiceState::FailedDeploying).await;
}

#[tokio::test(start_paused = true)]
async fn an_ordinary_user_may_ask_for_gpus_but_finds_only_their_own_objects_by_name() {
    for exchange in recording::load("ordinary-user") {
        let cloud = Cloud::empty(Settings::default(), Duration::ZERO);
        let mut inventory = Inventory::new(Account::new(0, "oneadmin", "secret"));
        inventory.accounts.push(alice());
        let front_end = FrontEnd::new(cloud.emulator.clone(), inventory);
        front_end.create_vm_template(&alice(), &format!("NAME=a\n{VM_TEMPLATE}\n{}", exchange.body)).unwrap();
        let role = json!({ "name": "a", "type": "vm", "template_id": 0, "cardinality": 1 });
        let template = front_end.create_service_template(&alice(), json!({ "name": "t", "roles": [role] })).unwrap();
        let id = front_end.instantiate(&alice(), template, json!({})).unwrap();

        let Some(refusal) = exchange.reply.as_str() else {
            until(&cloud, id, ServiceState::Running).await;
            continue;
        };
        until(&cloud, id, ServiceState::FailedDeploying).await;
        let login = format!("Basic {}", STANDARD.encode("alice:secret"));
        let show = Request::get(format!("/service/{id}")).header("Authorization", login);
        let (_, service) = send(front_end.flow_router(), show, String::new()).await;
        assert!(service.contains(refusal), "{}: {service}", exchange.note);
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_is_deleted_children_first_and_after_a_failed_scale_leaves_vms_behind() {
    let cloud = Cloud::running(Settings::default(), cluster(1)).await;
    let (emulator, id) = (&cloud.emulator, cloud.service);
    emulator.start_fault(Fault::NoLease, FaultScope { role: None, room: 1 }).unwrap();
    emulator.scale(id, "worker", 3).await.unwrap_err();
    assert_eq!(emulator.undeploy(id, false).await, Err(Refusal::CannotUndeploy(ServiceState::FailedScaling)));

    emulator.undeploy(id, true).await.unwrap();
    assert_eq!(emulator.vm(VmId(1)).unwrap().state, VmState::Running);
    until(&cloud, id, ServiceState::Done).await;
    assert_eq!(emulator.vms().iter().map(|vm| vm.state == VmState::Done).collect::<Vec<_>>(), [true, true, false]);
}

#[tokio::test]
async fn oned_answers_with_a_flag_a_value_and_a_code_and_a_call_that_does_not_fit_with_a_fault() {
    let (_cloud, front_end) = front_end(Settings::default());
    let text = |text: &str| Value::String(text.into());
    let call = async |name: &str, params| {
        let xml = MethodCall { name: name.into(), params }.to_xml().unwrap();
        send(front_end.rpc_router(), Request::post("/RPC2"), xml).await.1
    };
    let allocate = async |credentials, template| {
        let answer = call("one.template.allocate", vec![text(credentials), text(template)]).await;
        MethodResponse::from_xml(&answer).unwrap().value
    };
    let refusal = |reason: &str, code| {
        let reason = text(&format!("[one.template.allocate] {reason}"));
        Value::Array(vec![Value::Boolean(false), reason, Value::Integer(code), Value::Integer(-1), Value::Long(-1)])
    };

    let made = Value::Array(vec![Value::Boolean(true), Value::Integer(2), Value::Integer(0)]);
    assert_eq!(allocate("alice:secret", "NAME=c").await, made);
    assert_eq!(
        allocate("alice:wrong", "NAME=d").await,
        refusal("User couldn't be authenticated, aborting call.", 0x100)
    );
    let taken = "NAME is already taken by TEMPLATE 2.";
    assert_eq!(allocate("alice:secret", "NAME=c").await, refusal(taken, 0x2000));
    let restricted = "User [2] : VM Template includes a restricted attribute RAW.";
    assert_eq!(allocate("alice:secret", "NAME=d RAW=[DATA=x]").await, refusal(restricted, 0x200));

    let misfit = call("one.vm.info", vec![text("alice:secret"), text("1")]).await;
    assert_eq!(FaultResponse::from_xml(&misfit).unwrap().fault.code(), -501);
}
