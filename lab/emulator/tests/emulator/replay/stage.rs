//! Sets the emulator up as the real servers were, and sends it a recording's requests at their recorded times.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::http::Request;
use oneburst_emulator::{Fault, FaultScope, RoleSpec, ServiceSpec, Settings, Size};
use oneburst_model::VmId;
use oneburst_onegate::plain_message;
use serde_json::Value as Json;
use tokio::time::{Instant, sleep, sleep_until};

use crate::cloud::Cloud;
use crate::recording::{self, Exchange};

/// Leases depend on what else the real cloud ran, and errors on its drivers. Both sides must have them.
const VARYING: [&str; 6] = ["IP", "MAC", "ETH0_IP", "ETH0_MAC", "NETWORK", "ERROR"];

/// Something that was done outside HTTP.
#[derive(Clone)]
pub enum Cue {
    Start(Fault),
    End(Fault),
    /// Creates a VM of this name outside the service.
    Standalone(&'static str),
    /// Reports READY for the VM with this id.
    Ready(u32),
}

pub struct Stage {
    exchanges: Vec<Exchange>,
    pub settings: Settings,
    spec: ServiceSpec,
    /// How long the hypervisor took over a boot or a shutdown.
    pub latency: Duration,
    /// Each is played before the first exchange whose note holds its words.
    cues: Vec<(&'static str, Cue)>,
}

impl Stage {
    /// Takes the service's name, id and roles from the first reply that shows it.
    pub fn of(name: &str) -> Self {
        let exchanges = recording::load(name);
        let service = exchanges.iter().find_map(|exchange| exchange.reply.get("SERVICE")).unwrap();
        let role = |role: &Json| {
            let name = role["name"].as_str().unwrap();
            RoleSpec {
                size: Size { cpus: 2, memory_mib: 16, gpus: 0 },
                context: [("REPORT_READY".into(), "YES".into())].into(),
                parents: if name == "controller" { vec![] } else { vec!["controller".into()] },
                cooldown: Duration::ZERO,
                ..RoleSpec::new(name, role["cardinality"].as_u64().unwrap() as u32)
            }
        };
        let roles = service["roles"].as_array().unwrap().iter().map(role).collect();
        let spec = ServiceSpec::new(service["name"].as_str().unwrap(), roles);
        let first_service_id = service["id"].as_str().unwrap().parse().unwrap();
        let settings = Settings { first_service_id, ..settings_with_recorded_ids(&exchanges) };
        Self { exchanges, settings, spec, latency: Duration::from_millis(150), cues: Vec::new() }
    }

    pub fn role(&mut self, name: &str) -> &mut RoleSpec {
        self.spec.roles.iter_mut().find(|role| role.name == name).unwrap()
    }

    pub fn cue(&mut self, words: &'static str, cue: Cue) {
        self.cues.push((words, cue));
    }

    pub async fn play(self) {
        let cloud = Cloud::empty(self.settings, self.latency);
        let unplaceable = self.spec.roles.iter().any(|role| role.name == "nofit");
        if unplaceable {
            cloud.emulator.start_fault(Fault::NoCapacity, FaultScope::role("nofit")).unwrap();
        }
        cloud.emulator.instantiate(self.spec).unwrap();
        if self.exchanges[0].note == "start: service is up" {
            cloud.bring_up().await;
        }
        play(&cloud, self.exchanges, self.cues).await;
    }
}

/// Plays a recording of writes, each read back, for which a VM outside any service was reset before every write.
pub async fn play_writes(name: &str) {
    for pair in recording::load(name).chunks(2) {
        let cloud = Cloud::empty(settings_with_recorded_ids(pair), Duration::ZERO);
        let template = RoleSpec { attributes: [("BASE".into(), "1".into())].into(), ..RoleSpec::new("", 1) };
        cloud.emulator.instantiate_vm(pair[1].reply["VM"]["NAME"].as_str().unwrap(), &template).unwrap();
        play(&cloud, pair.to_vec(), Vec::new()).await;
    }
}

/// The real cloud ran other services at the same time, so a recording's VM ids have gaps.
fn settings_with_recorded_ids(exchanges: &[Exchange]) -> Settings {
    let mut ids = BTreeSet::new();
    for exchange in exchanges {
        ids.extend(exchange.token.as_deref().and_then(token_owner));
        for role in exchange.reply["SERVICE"]["roles"].as_array().into_iter().flatten() {
            let nodes = role["nodes"].as_array().unwrap();
            ids.extend(nodes.iter().map(|node| VmId(node["deploy_id"].as_u64().unwrap() as u32)));
        }
    }
    let (first, last) = (*ids.first().unwrap(), *ids.last().unwrap());
    let taken_vm_ids = (first.0..last.0).map(VmId).filter(|id| !ids.contains(id)).collect();
    Settings { first_vm_id: first, taken_vm_ids, ..Settings::default() }
}

fn token_owner(token: &str) -> Option<VmId> {
    token.strip_prefix("<TOKEN:")?.strip_suffix('>')?.parse().ok()
}

async fn play(cloud: &Cloud, exchanges: Vec<Exchange>, mut cues: Vec<(&str, Cue)>) {
    let start = Instant::now();
    let mut checks = Vec::new();
    for exchange in exchanges {
        sleep_until(start + Duration::from_secs_f64(exchange.time)).await;
        for (_, cue) in cues.extract_if(.., |(words, _)| exchange.note.contains(*words)) {
            match cue {
                Cue::Start(fault) => {
                    // The one recorded shortage left two leases.
                    let room = if fault == Fault::NoLease { 2 } else { 0 };
                    cloud.emulator.start_fault(fault, FaultScope { role: None, room }).unwrap();
                }
                Cue::End(fault) => cloud.emulator.end_fault(fault),
                Cue::Ready(id) => cloud.emulator.set_attribute(VmId(id), "READY", "YES").unwrap(),
                Cue::Standalone(name) => _ = cloud.emulator.instantiate_vm(name, &RoleSpec::new("", 1)).unwrap(),
            }
        }
        // A call that blocks overlaps the next ones, as it did. The paused clock moves only once it is under way.
        checks.push(tokio::spawn(check(cloud.clone(), exchange)));
        sleep(Duration::from_millis(1)).await;
    }
    assert!(cues.is_empty(), "no note has the words {:?}", cues[0].0);
    for check in checks {
        check.await.unwrap();
    }
}

async fn check(cloud: Cloud, exchange: Exchange) {
    let place = format!("at {} s, {}", exchange.time, exchange.note);
    if exchange.oneflow {
        let body: Json = serde_json::from_str(&exchange.body).unwrap();
        let answer = match body["role_name"].as_str() {
            Some(role) => cloud.emulator.scale(cloud.service, role, body["cardinality"].as_u64().unwrap() as u32).await,
            None => cloud.emulator.recover(cloud.service),
        };
        return assert_eq!(answer.is_ok(), exchange.status == 204, "{place}: {answer:?}");
    }
    let token = exchange.token.map(|token| token_owner(&token).map_or(token, |id| cloud.booted(id).token.unwrap()));
    let mut request = Request::builder().method(&*exchange.method).uri(&exchange.path).header("Host", "127.0.0.1:5030");
    for (name, value) in
        [("X-ONEGATE-VMID", exchange.vmid), ("X-ONEGATE-TOKEN", token), ("Content-Type", exchange.label)]
    {
        if let Some(value) = value {
            request = request.header(name, value);
        }
    }
    let (status, mut reply) = cloud.send(request.body(exchange.body.into()).unwrap()).await;
    excuse(&mut reply, &exchange.reply);
    assert!(
        (status, &reply) == (exchange.status, &exchange.reply),
        "{place}\nemulated: {status} {reply}\nrecorded: {} {}",
        exchange.status,
        exchange.reply
    );
}

/// Takes out of a reply the differences that are not the emulator's: varying values, and what was trimmed
/// from the recordings of VMs.
fn excuse(reply: &mut Json, recorded: &Json) {
    match reply {
        Json::Array(items) => items.iter_mut().enumerate().for_each(|(index, item)| excuse(item, &recorded[index])),
        Json::Object(fields) => {
            if recorded.get("TEMPLATE").is_none() && recorded.get("STATE").is_some() {
                fields.remove("TEMPLATE");
            }
            fields.retain(|key, _| !["STIME", "BACKUPS", "HISTORY_RECORDS"].contains(&key.as_str()));
            for (key, value) in fields {
                let undated = |message: &Json| message.as_str().map(plain_message);
                let varies = VARYING.contains(&key.as_str()) || undated(value) == undated(&recorded[key]);
                if varies && value.is_string() && recorded[key].is_string() {
                    value.clone_from(&recorded[key]);
                }
                excuse(value, &recorded[key]);
            }
        }
        _ => {}
    }
}
