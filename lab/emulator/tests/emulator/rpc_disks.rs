//! Replays calls about disks and the scheduler that were recorded from OpenNebula 7.4.0, with its QEMU driver, its
//! `local` and `rsync` datastores, and the lab's faults.
//!
//! Each line of a recording switches a fault, or is a call. A word such as `$vm` stands for the id that the latest call
//! which `names` it has returned. A record in a reply is cut down to some of its fields, and was read once oned had
//! nothing more to do.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use dxr::{MethodCall, MethodResponse, Value};
use oneburst_emulator::{Account, Datastore, Fault, FaultScope, FrontEnd, Inventory, Settings};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tower::ServiceExt;

use crate::cloud::Cloud;

#[derive(Deserialize)]
#[serde(untagged)]
enum Step {
    Fault {
        fault: Fault,
        on: bool,
    },
    Call {
        note: String,
        method: String,
        login: String,
        arguments: Vec<Json>,
        code: i32,
        reply: Json,
        names: Option<String>,
    },
}

/// Returns the code and the reply.
async fn call(front_end: &FrontEnd, login: &str, method: &str, arguments: impl Iterator<Item = Value>) -> (i32, Json) {
    let params = [Value::String(format!("{login}:secret"))].into_iter().chain(arguments).collect();
    let xml = MethodCall { name: method.into(), params }.to_xml().unwrap();
    let request = axum::http::Request::post("/RPC2").body(Body::from(xml)).unwrap();
    let response = front_end.rpc_router().oneshot(request).await.unwrap();
    let text = String::from_utf8(to_bytes(response.into_body(), usize::MAX).await.unwrap().into()).unwrap();
    let Ok(MethodResponse { value: Value::Array(fields) }) = MethodResponse::from_xml(&text) else { panic!("{text}") };
    match &fields[1..3] {
        [Value::String(text), Value::Integer(code)] => (*code, json!(text)),
        [Value::Integer(id), Value::Integer(code)] => (*code, json!(id)),
        _ => panic!("{method}: {text}"),
    }
}

fn argument(recorded: &Json, ids: &BTreeMap<String, i32>) -> Value {
    match recorded {
        Json::Bool(flag) => Value::Boolean(*flag),
        Json::String(name) if ids.contains_key(name) => Value::Integer(ids[name]),
        Json::String(text) => {
            Value::String(ids.iter().fold(text.clone(), |text, (name, id)| text.replace(name, &id.to_string())))
        }
        number => Value::Integer(number.as_i64().unwrap() as i32),
    }
}

/// The text of the last element at a path such as `TEMPLATE/DISK/SIZE`. The emulator writes no CDATA or attributes.
fn field<'a>(record: &'a str, path: &str) -> Option<&'a str> {
    let mut open = Vec::new();
    let mut found = None;
    for (tag, text) in record.split('<').filter_map(|piece| piece.split_once('>')) {
        if tag.starts_with('/') {
            open.pop();
        } else if !tag.ends_with('/') {
            open.push(tag);
            found = if open[1..].join("/") == path { Some(text) } else { found };
        }
    }
    found
}

/// Without what differs from run to run: ids and times in a text, and the date before a message.
fn comparable(reply: &Json) -> Json {
    let field = |(path, value): (&String, &Json)| match value.as_str() {
        Some(_) if path.ends_with("BACKUP_IDS/ID") => (path.clone(), json!("an id")),
        Some(message) if path.ends_with("MESSAGE") => (path.clone(), json!(message.split_once(": ").unwrap().1)),
        _ => (path.clone(), value.clone()),
    };
    match reply {
        Json::Object(fields) => fields.iter().map(field).collect(),
        Json::String(text) => json!(text.replace(|c: char| c.is_ascii_digit(), "")),
        _ => json!("an id"),
    }
}

async fn replay(recording: &str, settings: Settings) {
    let cloud = Cloud::empty(settings, Duration::ZERO);
    let mut inventory = Inventory::new(Account::new(0, "oneadmin", "secret"));
    inventory.accounts.push(Account::new(2, "user", "secret"));
    inventory.datastores = vec![Datastore::system(100), Datastore::copying(101), Datastore::backup(102)];
    let front_end = FrontEnd::new(cloud.emulator.clone(), inventory);

    let lines = std::fs::read_to_string(crate::recording::folder().join(recording)).unwrap();
    let mut ids = BTreeMap::new();
    let mut differences = Vec::new();
    for (number, line) in (1..).zip(lines.lines()) {
        match serde_json::from_str(line).unwrap() {
            Step::Fault { fault, on: true } => cloud.emulator.start_fault(fault, FaultScope::default()).unwrap(),
            Step::Fault { fault, on: false } => cloud.emulator.end_fault(fault),
            Step::Call { note, method, login, arguments, code, reply: recorded, names } => {
                let arguments = arguments.iter().map(|recorded| argument(recorded, &ids));
                let (own_code, mut reply) = call(&front_end, &login, &method, arguments).await;
                if let (Json::Object(paths), Json::String(record)) = (&recorded, &reply) {
                    reply = paths.keys().map(|path| (path.clone(), field(record, path))).collect();
                }
                if (own_code, comparable(&reply)) != (code, comparable(&recorded)) {
                    differences.push(format!("line {number}, {note}: {own_code} {reply}, and not {code} {recorded}"));
                }
                // A backup's id is in its VM's record, and a restored image's is the last word of the reply.
                let id = reply.get("BACKUPS/BACKUP_IDS/ID").unwrap_or(&reply).to_string();
                ids.extend(names.zip(id.trim_matches('"').rsplit(' ').next().and_then(|id| id.parse().ok())));
            }
        }
        // The clock is paused, so this lets everything end that no fault holds up.
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
    assert!(!ids.is_empty() && differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test(start_paused = true)]
async fn disks_are_copied_saved_backed_up_and_lost_as_on_the_real_oned() {
    replay("rpc-disks.jsonl", Settings::default()).await;
}

#[tokio::test(start_paused = true)]
async fn a_paced_scheduler_deploys_one_vm_at_a_time_as_the_stock_one_did() {
    replay("rpc-scheduler.jsonl", Settings { is_scheduler_paced: true, ..Settings::default() }).await;
}

/// Makes a persistent image in datastore 1, for the tests that follow its contents.
pub async fn make_disk(front_end: &FrontEnd, login: &str, size_mib: u64) -> u32 {
    let template = format!("NAME=home\nTYPE=DATABLOCK\nPERSISTENT=YES\nSIZE={size_mib}");
    let arguments = [Value::String(template), Value::Integer(1)];
    call(front_end, login, "one.image.allocate", arguments.into_iter()).await.1.as_u64().unwrap() as u32
}
