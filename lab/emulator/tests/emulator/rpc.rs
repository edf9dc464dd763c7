//! Replays calls that were recorded from the XML-RPC of OpenNebula 7.4.0, made by ordinary users.
//!
//! `recordings/rpc.jsonl` has one to a line. A record in a reply is cut down to its states, its lock, and whether it has
//! an `ERROR`. Each note says what had been done before the call, and [`Stage::prepare`] does that to the emulator.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use dxr::{MethodCall, MethodResponse, Value};
use oneburst_emulator::{
    Account, Emulator, Fault, FaultScope, FrontEnd, HostEvent, Image, Inventory, Network, Settings, VmAction,
};
use oneburst_model::VmId;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tower::ServiceExt;

const ADMINISTRATOR: &str = "oneadmin:throwaway-oneadmin";
const TEMPLATE: &str = "CPU=1\nMEMORY=512\nDISK=[IMAGE_ID=0,SIZE=4096]\nNIC=[NETWORK_ID=0]";
const FAILURE_DELAY: Duration = Duration::from_millis(50);

#[derive(Deserialize)]
struct Call {
    recording: String,
    note: String,
    method: String,
    login: String,
    arguments: Vec<Json>,
    code: i32,
    reply: Json,
}

struct Stage {
    emulator: Emulator,
    front_end: FrontEnd,
    /// The VM that the calls are about.
    vm: VmId,
    /// The emulator's token for each random one of the recording.
    tokens: BTreeMap<String, String>,
}

impl Stage {
    fn new() -> Self {
        let users = [(0, "oneadmin"), (2, "alice"), (3, "bob"), (6, "cora"), (7, "quinn"), (11, "lena")];
        let accounts = users.map(|(id, name)| Account::new(id, name, &format!("throwaway-{name}"))).to_vec();
        let images = vec![
            Image { size_mib: 1024, ..Image::new(0, "oneburst", 0) },
            Image { state: 3, ..Image::new(2, "disabled", 0) },
        ];
        let networks = [(0, "private"), (1, "tiny")].map(|(id, name)| Network { id, name: name.into() }).to_vec();
        let (emulator, _) = Emulator::new(Settings { failure_delay: FAILURE_DELAY, ..Settings::default() });
        let inventory =
            Inventory { images, networks, accounts: accounts.clone(), ..Inventory::new(accounts[0].clone()) };
        let front_end = FrontEnd::new(emulator.clone(), inventory);
        for name in ["first", "second"] {
            front_end.create_vm_template(&accounts[0], &format!("NAME={name}\n{TEMPLATE}")).unwrap();
        }
        Self { emulator, front_end, vm: VmId(0), tokens: BTreeMap::new() }
    }

    /// Returns the code and the reply.
    async fn send(&self, login: &str, method: &str, arguments: &[Json]) -> (i32, Json) {
        let value = |argument: &Json| match argument {
            Json::Bool(flag) => Value::Boolean(*flag),
            Json::String(text) => {
                Value::String(self.tokens.iter().fold(text.clone(), |text, (real, own)| text.replace(real, own)))
            }
            number => Value::Integer(number.as_i64().unwrap() as i32),
        };
        let xml =
            MethodCall { name: method.into(), params: [json!(login)].iter().chain(arguments).map(value).collect() }
                .to_xml();
        let request = axum::http::Request::post("/RPC2").body(Body::from(xml.unwrap())).unwrap();
        let body = to_bytes(self.front_end.rpc_router().oneshot(request).await.unwrap().into_body(), usize::MAX)
            .await
            .unwrap();
        let text = String::from_utf8_lossy(&body);
        let Ok(MethodResponse { value: Value::Array(fields) }) = MethodResponse::from_xml(&text) else {
            panic!("{method}: {text}")
        };
        match &fields[1..3] {
            [Value::String(record), Value::Integer(code)] if record.starts_with('<') => (*code, json!(outline(record))),
            [Value::String(text), Value::Integer(code)] => (*code, json!(text)),
            [Value::Integer(id), Value::Integer(code)] => (*code, json!(id)),
            _ => panic!("{method}: {text}"),
        }
    }

    async fn make_vm(&mut self, login: &str, on_hold: bool) {
        let (_, id) = self.send(login, "one.vm.allocate", &[json!(TEMPLATE), json!(on_hold)]).await;
        self.vm = VmId(id.as_u64().unwrap() as u32);
    }

    async fn run_vm(&mut self, login: &str) {
        self.make_vm(login, false).await;
        self.emulator.report(self.vm, HostEvent::Running);
    }

    async fn prepare(&mut self, Call { recording, note, login, .. }: &Call) {
        let fault = |emulator: &Emulator, fault| emulator.start_fault(fault, FaultScope::default()).unwrap();
        match (recording.as_str(), note.as_str()) {
            (_, "expired token") => tokio::time::sleep(Duration::from_secs(3)).await,
            (_, "an 11th token") => {
                while self.send(login, "one.user.login", &[json!("cora"), json!(""), json!(-1), json!(-1)]).await.0 == 0
                {
                }
            }
            (_, "no free lease") => fault(&self.emulator, Fault::NoLease),
            (_, "someone else's image by name alone") => self.make_vm("alice:throwaway-alice", true).await,
            (_, "lock level 1" | "lock level 4" | "updateconf, merge (1), on a running VM") => self.run_vm(login).await,
            (_, "host in ERROR: the VM is UNKNOWN") => {
                self.run_vm(login).await;
                self.emulator.report(self.vm, HostEvent::Lost);
                fault(&self.emulator, Fault::TerminateFails);
            }
            ("lost-host", "after it") => self.emulator.report(self.vm, HostEvent::Lost),
            (_, "state 6: DONE only") => {
                self.run_vm(login).await;
                self.emulator.vanish(self.vm).unwrap();
            }
            ("quota", _) => self.reach_quota(login, note).await,
            ("terminate", _) => {
                self.reach_state(login, note.split(" in ").nth(1).unwrap().split(' ').next().unwrap()).await
            }
            _ => {}
        }
    }

    async fn reach_quota(&mut self, login: &str, note: &str) {
        *self = Self::new();
        self.make_vm(login, true).await;
        for (name, extra) in [("third", ""), ("fourth", ""), ("gpu", "PCI=[VENDOR=10de]")] {
            self.send(ADMINISTRATOR, "one.template.allocate", &[json!(format!("NAME={name}\n{TEMPLATE}\n{extra}"))])
                .await;
        }
        let (method, arguments) = match note {
            "user quota of leases" => ("one.user.quota", json!([7, "NETWORK=[ID=0,LEASES=1]"])),
            "user quota of VMs per image" => ("one.user.quota", json!([7, "IMAGE=[ID=0,RVMS=1]"])),
            "group quota" => ("one.group.quota", json!([1, "VM=[VMS=1]"])),
            "default user quota (own limit is -1)" => ("one.userquota.update", json!(["VM=[VMS=1]"])),
            _ => ("one.user.quota", json!([7, format!("VM=[{}]", note.trim_start_matches("user quota "))])),
        };
        assert_eq!(self.send(ADMINISTRATOR, method, arguments.as_array().unwrap()).await.0, 0);
    }

    async fn reach_state(&mut self, login: &str, state: &str) {
        self.emulator.end_fault(Fault::NoCapacity);
        let action = match state {
            "HOLD" | "BOOT" => return self.make_vm(login, state == "HOLD").await,
            "PENDING" => {
                self.emulator.start_fault(Fault::NoCapacity, FaultScope::default()).unwrap();
                return self.make_vm(login, false).await;
            }
            "RUNNING" => return self.run_vm(login).await,
            "SHUTDOWN" => VmAction::Terminate,
            _ => serde_json::from_value(json!(state.trim_start_matches("SHUTDOWN_").to_lowercase())).unwrap(),
        };
        self.run_vm(login).await;
        self.emulator.act(self.vm, action).unwrap();
        if !state.starts_with("SHUTDOWN") {
            self.emulator.report(self.vm, HostEvent::Stopped);
        }
    }
}

fn outline(record: &str) -> String {
    let value = |tag: &'static str| {
        record
            .split(&format!("<{tag}>"))
            .skip(1)
            .map(move |rest| (tag, rest.split('<').next().unwrap()))
            .collect::<Vec<_>>()
    };
    let found = ["STATE", "LCM_STATE", "LOCKED", "ERROR"].into_iter().flat_map(value);
    found
        .map(|(tag, value)| if tag == "ERROR" { tag.to_owned() } else { format!("{tag}={value}") })
        .collect::<Vec<_>>()
        .join(" ")
}

/// VMs have other ids here.
fn comparable(reply: &Json, call: &Call) -> String {
    let text = reply.as_str().unwrap_or("an id");
    if call.method == "one.vm.action" || text.contains(" VM [") {
        text.replace(|c: char| c.is_ascii_digit(), "")
    } else {
        text.to_owned()
    }
}

#[tokio::test]
async fn oned_answers_as_the_real_one_did() {
    let lines = std::fs::read_to_string(crate::recording::folder().join("rpc.jsonl")).unwrap();
    let calls: Vec<Call> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut differences = Vec::new();
    for recording in calls.chunk_by(|one, next| one.recording == next.recording) {
        let mut stage = Stage::new();
        for call in recording {
            stage.prepare(call).await;
            let mut arguments = call.arguments.clone();
            match (call.method.as_str(), &mut arguments[..]) {
                ("one.vmpool.infoset", [ids, ..]) if *ids != "" => *ids = json!(stage.vm.to_string()),
                ("one.vm.action", [_, id]) if *id != 99_999 => *id = json!(stage.vm),
                (method, [id, ..]) if method.starts_with("one.vm.") && id.is_u64() && *id != 99_999 => {
                    *id = json!(stage.vm)
                }
                _ => {}
            }
            let (code, reply) = stage.send(&call.login, &call.method, &arguments).await;
            match (call.method.as_str(), code, reply.as_u64()) {
                ("one.template.instantiate", 0, Some(id)) => stage.vm = VmId(id as u32),
                ("one.user.login", 0, _) if arguments[1] == "" && call.reply != "" => {
                    stage.tokens.insert(call.reply.as_str().unwrap().into(), reply.as_str().unwrap().into());
                }
                _ => {}
            }
            let recorded =
                stage.tokens.iter().fold(comparable(&call.reply, call), |text, (real, own)| text.replace(real, own));
            if (code, comparable(&reply, call)) != (call.code, recorded) {
                differences.push(format!(
                    "{}, {}: {code} {reply}, and not {} {}",
                    call.recording, call.note, call.code, call.reply
                ));
            }
        }
    }
    assert!(calls.len() > 100 && differences.is_empty(), "{}", differences.join("\n"));
}
