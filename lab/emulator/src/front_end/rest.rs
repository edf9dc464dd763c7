//! OneFlow's REST API.

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_model::ServiceId;
use oneburst_onegate::ServiceState;
use serde_json::{Value as Json, json};

use super::{Account, Document, FrontEnd, Rejection, document};
use crate::model::Entry;
use crate::{NodeInfo, Refusal};

const SERVICE: &str = "100";
const SERVICE_TEMPLATE: &str = "101";

/// A status and, but for 204, a body.
type Answer = Result<(u16, Option<Json>), Rejection>;

const DONE: Answer = Ok((204, None));

pub fn router(front_end: FrontEnd) -> Router {
    Router::new().fallback(serve).with_state(front_end)
}

async fn serve(State(this): State<FrontEnd>, method: Method, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let (status, text) = match this.answer(&method, uri.path(), &headers, &body).await {
        Ok((status, body)) => (status, body.map(|body| format!("{body:#}")).unwrap_or_default()),
        Err(Rejection { code, reason }) => (code, reason),
    };
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    (status, [(CONTENT_TYPE, "text/html;charset=utf-8")], text).into_response()
}

impl FrontEnd {
    async fn answer(&self, method: &Method, path: &str, headers: &HeaderMap, body: &[u8]) -> Answer {
        if self.emulator.read(|model| model.flow_is_down()) {
            return Err(Rejection::new(503, "Service Unavailable"));
        }
        let caller = &self.caller(headers)?;
        let body = || serde_json::from_slice::<Json>(body).map_err(|_| Rejection::new(400, "unexpected token"));
        let segments: Vec<_> = path.trim_matches('/').split('/').collect();
        let id = segments.get(1).map_or(Ok(0), |id| id.parse::<u32>().map_err(|_| Rejection::no_document(id)))?;
        let template = id as usize;
        let service = ServiceId(id);
        match (method.as_str(), &segments[..]) {
            ("POST", ["service_template"]) => {
                let id = self.create_service_template(caller, body()?)?;
                Ok((201, Some(json!({ "DOCUMENT": wrap(id, SERVICE_TEMPLATE, self.service_template(caller, id)?) }))))
            }
            ("DELETE", ["service_template", _]) => {
                self.service_template(caller, template)?;
                self.records().service_templates[template] = None;
                DONE
            }
            ("POST", ["service_template", _, "action"]) if body()?["action"]["perform"] == "instantiate" => {
                let id = self.instantiate(caller, template, body()?["action"]["params"]["merge_template"].clone())?;
                Ok((201, Some(json!({ "DOCUMENT": self.as_first_stored(caller, id)? }))))
            }
            ("GET", ["service"]) => {
                let ids: Vec<_> = self.records().services.keys().copied().collect();
                let services: Vec<_> = ids.into_iter().filter_map(|id| self.show(caller, id).ok()).collect();
                let pool = if services.is_empty() { json!({}) } else { json!({ "DOCUMENT": services }) };
                Ok((200, Some(json!({ "DOCUMENT_POOL": pool }))))
            }
            ("GET", ["service", _]) => Ok((200, Some(json!({ "DOCUMENT": self.show(caller, service)? })))),
            ("DELETE", ["service", _]) => {
                self.service(caller, service)?;
                outcome(self.emulator.undeploy(service, false).await)
            }
            ("POST", ["service", _, "action"]) if body()?["action"]["perform"] == "recover" => {
                self.service(caller, service)?;
                let delete = body()?["action"]["params"]["delete"] == true;
                outcome(if delete {
                    self.emulator.undeploy(service, true).await
                } else {
                    self.emulator.recover(service)
                })
            }
            ("PUT", ["service", _]) => self.update_service(caller, service, body()?).and(DONE),
            ("POST", ["service", _, "role_action"]) => self.act_on_roles(caller, service, &body()?["action"]).and(DONE),
            ("POST", ["service", _, "scale"]) => {
                self.service(caller, service)?;
                self.scale(service, &body()?).await
            }
            _ => Err(Rejection::new(404, "<h1>Not Found</h1>")),
        }
    }

    fn caller(&self, headers: &HeaderMap) -> Result<Account, Rejection> {
        let encoded = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Basic "));
        let encoded = encoded.ok_or_else(|| Rejection::new(401, "A username and password must be provided"))?;
        let credentials = STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let account = credentials.and_then(|credentials| self.authenticate(&credentials));
        account.ok_or_else(|| Rejection::new(401, "Invalid credentials"))
    }

    /// OneFlow deletes the record of a service once it is undeployed.
    pub(super) fn service(&self, caller: &Account, id: ServiceId) -> Result<Document, Rejection> {
        let exists = self.emulator.service(id).is_ok_and(|service| service.state != ServiceState::Done);
        let found = self.records().services.get(&id).cloned();
        found.filter(|service| exists && caller.manages(&service.owner)).ok_or_else(|| Rejection::no_document(id))
    }

    /// The answer to an instantiation is read before the deployment starts.
    fn as_first_stored(&self, caller: &Account, id: ServiceId) -> Result<Json, Rejection> {
        let mut service = self.service(caller, id)?;
        service.body["state"] = json!(0);
        document::roles_mut(&mut service.body).for_each(|role| role["state"] = json!(0));
        Ok(wrap(id, SERVICE, service))
    }

    pub(super) fn show(&self, caller: &Account, id: ServiceId) -> Result<Json, Rejection> {
        let Document { owner, body: stored } = self.service(caller, id)?;
        let live = self.emulator.read(|model| model.service(id).map(|service| (service.info(), service.log.clone())));
        let (info, log) = live.map_err(|_| Rejection::no_document(id))?;
        let node = |node: &NodeInfo| {
            let vm = identity(node.id, &node.name, &owner);
            json!({ "deploy_id": node.id, "vm_info": { "VM": vm } })
        };
        let mut body = stored.clone();
        for (role, live) in document::roles_mut(&mut body).zip(&info.roles) {
            role["template_contents"] = document::filled_contents(&stored, role).unwrap_or_default();
            role["state"] = json!(live.state.code());
            role["cardinality"] = json!(live.cardinality);
            role["nodes"] = live.nodes.iter().map(node).collect();
        }
        body["state"] = json!(info.state.code());
        body["log"] = log.iter().map(|entry| log_line(entry, &stored)).collect();
        Ok(wrap(id, SERVICE, Document { owner, body }))
    }

    async fn scale(&self, id: ServiceId, request: &Json) -> Answer {
        let role = request["role_name"].as_str().unwrap_or_default();
        let cardinality = request["cardinality"].as_i64();
        let reason = match self.emulator.request_scale(id, role, cardinality.unwrap_or(0)).await {
            Err(Refusal::AboveMax(max)) => format!("Can't scale service {id}: Maximum cardinality is {max}"),
            Err(Refusal::BelowMin(min)) => format!("Can't scale service {id}: Minimum cardinality is {min}"),
            Err(Refusal::SameCardinality(same)) => format!("Cardinality of {role} is already at {same}"),
            other => return outcome(other),
        };
        Err(Rejection::new(500, reason))
    }
}

fn outcome(result: Result<(), Refusal>) -> Answer {
    result.map_or_else(|refusal| Err(Rejection::new(500, in_their_words(&refusal))), |()| DONE)
}

fn in_their_words(refusal: &Refusal) -> String {
    match refusal {
        Refusal::CannotScale(state) => format!("Service cannot be scaled in state: {state}"),
        Refusal::CannotRecover(state) => format!("Service cannot be recovered in state: {state}"),
        Refusal::CannotUndeploy(state) => format!("Service cannot be undeployed in state: {state}"),
        Refusal::NoRole(role) => format!("Role {role} not found"),
        Refusal::NoLease => "[one.template.instantiate] Error allocating a new virtual machine template. \
                             Cannot get IP/MAC lease from virtual network 0."
            .into(),
        Refusal::Defective(defect) => format!("[one.template.instantiate] {defect}"),
        other => other.to_string(),
    }
}

fn log_line(entry: &Entry, body: &Json) -> Json {
    match entry {
        Entry::Entered(state) => json!({ "severity": "I", "message": format!("New state: {state}") }),
        Entry::Refused(index, refusal) => {
            let role = &body["roles"][index];
            let name = role["name"].as_str().unwrap_or_default();
            let template = &role["template_id"];
            let message =
                format!("Role {name} : Instantiate failed for template {template}; {}", in_their_words(refusal));
            json!({ "severity": "E", "message": message })
        }
    }
}

fn identity(id: impl ToString, name: &str, owner: &Account) -> Json {
    let (group, group_name) = owner.group();
    json!({
        "ID": id.to_string(), "NAME": name,
        "UID": owner.id.to_string(), "UNAME": owner.name, "GID": group.to_string(), "GNAME": group_name,
    })
}

fn wrap(id: impl ToString, kind: &str, Document { owner, body }: Document) -> Json {
    let mut document = identity(id, body["name"].as_str().unwrap_or_default(), &owner);
    document["TYPE"] = json!(kind);
    document["TEMPLATE"] = json!({ "BODY": body });
    document
}
