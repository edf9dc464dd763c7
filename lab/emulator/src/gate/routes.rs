//! OneGate's routes, with its checks in its order and its errors in its words.

use oneburst_model::{ServiceId, VmId};
use serde_json::{Value as Json, json};

use super::params::{Params, leading_integer};
use super::{Gate, Notes, Reply, Request, view, write};
use crate::model::{Model, Service, Vm};
use crate::{Fault, VmAction};

impl Gate {
    pub(super) async fn route(&self, request: &Request, notes: &mut Notes) -> Result<Reply, Reply> {
        let params = Params::of(request)?;
        let emulator = &self.emulator;
        let caller = || emulator.read(|model| authenticate(model, request));
        let target = |id| caller().and_then(|caller| emulator.read(|model| reach(model, caller, id)));
        let show = |id| emulator.read(|model| Ok(Reply::new(200, view::vm(record(model, id)?).to_string())));
        let update = |id| emulator.change(|model| write::apply(model, id, &params));

        let path: Vec<_> = request.uri.path().split('/').skip(1).collect();
        let unsupported = Err(Reply::new(400, "OneGate server doesn't support this feature"));
        if path.len() > 1 && path.contains(&"") {
            return unsupported;
        }
        match (request.method.as_str(), path.as_slice()) {
            ("GET", [""]) => {
                caller()?;
                let base = format!("http://{}", request.header("host").unwrap_or_default());
                let links = json!({"vm_info": format!("{base}/vm"), "service_info": format!("{base}/service")});
                Ok(Reply::new(200, links.to_string()))
            }
            ("GET", ["vm"]) => show(caller()?),
            ("GET", ["vms", id]) => show(target(id)?),
            ("PUT", ["vm"]) => update(caller()?),
            ("PUT", ["vms", id]) => update(target(id)?),
            ("POST", ["vms", id, "action"]) => self.act(target(id)?, &params, notes),
            ("GET", ["service"]) => {
                notes.extended = params.get("extended").is_some();
                self.show_service(caller()?, notes.extended)
            }
            ("PUT", ["service", "role", role]) => self.scale(caller()?, role, &params, notes).await,
            ("GET", ["vrouter"]) => caller().and(Err(Reply::new(400, "Empty or invalid VROUTER_ID"))),
            ("GET", ["vnet", _]) => caller()
                .and(Err(Reply::new(400, "Virtual networks information can only be retrieved from Virtual Routers."))),
            _ => unsupported,
        }
    }

    fn show_service(&self, caller: VmId, extended: bool) -> Result<Reply, Reply> {
        self.emulator.read(|model| {
            let info = membership(model, caller, caller)?.1.info();
            let body =
                if extended { view::extended(&info, model).to_string().into() } else { self.plain_view.of(info) };
            Ok(Reply { status: 200, body })
        })
    }

    async fn scale(&self, caller: VmId, role: &str, params: &Params<'_>, notes: &mut Notes) -> Result<Reply, Reply> {
        notes.held_by = Some((Fault::ScaleUnanswered, role.into()));
        let cardinality = params.json().map(|body| match &body["cardinality"] {
            Json::String(text) => leading_integer(text),
            // So a body that forgets the cardinality empties the role.
            other => other.as_f64().unwrap_or(0.0) as i64,
        });
        notes.cardinality = cardinality.clone().ok();
        let id = self.emulator.read(|model| membership(model, caller, caller).map(|(id, _)| id))?;
        let cardinality = cardinality.map_err(|complaint| Reply::new(500, complaint))?;
        match self.emulator.request_scale(id, role, cardinality).await {
            Ok(()) => Ok(Reply::new(200, "")),
            Err(refusal) => {
                // As with the real servers, the reason is only in the log.
                tracing::info!("OneFlow refuses to scale role {role} to {cardinality}: {refusal}");
                Err(Reply::new(400, format!("Error performing action on service {id} role {role}")))
            }
        }
    }

    fn act(&self, id: VmId, params: &Params, notes: &mut Notes) -> Result<Reply, Reply> {
        let body = params.json().map_err(|complaint| Reply::new(400, complaint))?;
        let wanted = body.get("action").ok_or_else(|| Reply::new(400, "Error parsing JSON: Wrong resource type"))?;
        let name = wanted["perform"].as_str().unwrap_or_default();
        let argument = &wanted["params"];
        let action = vm_action(name, !matches!(argument, Json::Null | Json::Bool(false)));
        notes.action = Some(action.map_or_else(|| name.chars().take(40).collect(), |action| action.to_string()));
        if name.eq_ignore_ascii_case("reboot") {
            return Err(Reply::new(403, format!("Action ({name}) is not allowed on this resource")));
        }
        self.emulator.change(|model| {
            notes.held_by = Some((Fault::ActionUnanswered, record(model, id)?.role.clone()));
            let done = match (action, name, argument.as_str()) {
                (Some(action), ..) => model.oned.act(id, action).is_ok(),
                (None, "rename", Some(new_name)) => model.oned.rename(id, new_name).is_ok(),
                _ => false,
            };
            if done { Ok(Reply::new(204, "")) } else { Err(Reply::internal_error()) }
        })
    }
}

fn vm_action(name: &str, hard: bool) -> Option<VmAction> {
    Some(match (name, hard) {
        ("terminate" | "shutdown", false) => VmAction::Terminate,
        ("terminate" | "shutdown", true) | ("delete", _) => VmAction::TerminateHard,
        ("poweroff", false) => VmAction::Poweroff,
        ("poweroff", true) => VmAction::PoweroffHard,
        ("undeploy", false) => VmAction::Undeploy,
        ("undeploy", true) => VmAction::UndeployHard,
        ("suspend", _) => VmAction::Suspend,
        ("stop", _) => VmAction::Stop,
        ("resume", _) => VmAction::Resume,
        _ => return None,
    })
}

/// A token stays good after its VM has ended.
fn authenticate(model: &Model, request: &Request) -> Result<VmId, Reply> {
    let holds_token =
        |id: &VmId| model.oned.vm(*id).is_ok_and(|vm| Some(&*vm.token) == request.header("x-onegate-token"));
    request.claimed_caller().filter(holds_token).ok_or_else(|| Reply::new(401, "Not authorized"))
}

fn record(model: &Model, id: VmId) -> Result<&Vm, Reply> {
    model.oned.vm(id).map_err(|_| Reply::new(404, format!("[one.vm.info] Error getting virtual machine [{id}].")))
}

/// The VM that a path names, if the caller may reach it. It reaches itself without OneFlow.
fn reach(model: &Model, caller: VmId, id: &str) -> Result<VmId, Reply> {
    let id = VmId(leading_integer(id).try_into().unwrap_or(u32::MAX));
    if id == caller {
        return Ok(id);
    }
    if !record(model, caller)?.attributes.contains("SERVICE_ID") {
        return Err(Reply::new(
            400,
            "This VM does not belong to any Virtual Router or Service, \
             so it cannot retrieve information from other VMs",
        ));
    }
    membership(model, caller, id).map(|_| id)
}

/// The caller's service, if it lists `member`. Whether it still lists the caller is not asked.
fn membership(model: &Model, caller: VmId, member: VmId) -> Result<(ServiceId, &Service), Reply> {
    let id = record(model, caller)?.attributes.text("SERVICE_ID").and_then(|id| id.parse().ok());
    let id = id.ok_or_else(|| Reply::new(400, "Empty or invalid SERVICE_ID"))?;
    let service = model.service(id).ok().filter(|_| !model.flow_is_down());
    let service = service.ok_or_else(|| Reply::new(404, format!("Service {id} not found")))?;
    if !service.lists(member) {
        return Err(Reply::new(400, format!("Service {id} does not contain VM {member}.")));
    }
    Ok((id, service))
}
