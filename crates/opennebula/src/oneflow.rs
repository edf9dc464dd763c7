//! OneFlow's REST API.

use oneburst_model::{ServiceId, VmId};
use oneburst_onegate::ServiceState;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, StatusCode};
use secrecy::ExposeSecret;
use serde_json::{Value as Json, json};

use crate::error::Action;
use crate::{Cloud, Error, Server, xml};

/// A service as OneFlow's API shows it. That includes passwords among its inputs, so it has no `Debug`.
pub struct Service {
    pub id: ServiceId,
    pub owner: u32,
    pub name: String,
    pub description: String,
    pub state: ServiceState,
    pub roles: Vec<Role>,
    /// What OneFlow has logged as errors, oldest first.
    pub errors: Vec<String>,
    pub inputs: Json,
    /// The whole record, which an update must give back.
    pub body: Json,
}

pub struct Role {
    pub name: String,
    pub state: ServiceState,
    pub vms: Vec<VmId>,
    pub template: Option<i64>,
    /// What it adds to its VM template, as JSON text.
    pub contents: String,
}

impl Service {
    pub fn vms(&self) -> impl Iterator<Item = VmId> {
        self.roles.iter().flat_map(|role| role.vms.iter().copied())
    }

    pub fn role(&self, name: &str) -> Option<&Role> {
        self.roles.iter().find(|role| role.name == name)
    }

    /// The VMs of one role. A role that the service lacks has none.
    pub fn vms_of(&self, role: &str) -> &[VmId] {
        self.role(role).map_or(&[], |role| &role.vms)
    }

    pub fn state_name(&self) -> String {
        match self.state.code() {
            11 => "DEPLOYING_NETS".to_owned(),
            12 => "UNDEPLOYING_NETS".to_owned(),
            13 => "FAILED_DEPLOYING_NETS".to_owned(),
            14 => "FAILED_UNDEPLOYING_NETS".to_owned(),
            _ => self.state.to_string(),
        }
    }
}

fn items(list: &Json) -> impl Iterator<Item = &Json> {
    list.as_array().into_iter().flatten()
}

fn number(value: &Json) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

fn state(of: &Json) -> ServiceState {
    ServiceState::from_code(number(&of["state"]).unwrap_or(-1))
}

fn role(role: &Json) -> Role {
    let id = |node: &Json| u32::try_from(number(&node["deploy_id"])?).ok().map(VmId);
    Role {
        name: role["name"].as_str().unwrap_or_default().to_owned(),
        state: state(role),
        vms: items(&role["nodes"]).filter_map(id).collect(),
        template: number(role.get("template_id").unwrap_or(&role["vm_template"])),
        contents: role.get("template_contents").unwrap_or(&role["vm_template_contents"]).to_string(),
    }
}

impl Cloud {
    pub fn oneflow_endpoint(&self) -> &str {
        self.flow.as_str()
    }

    /// Every service that the user can see, other people's too.
    pub async fn services(&self) -> Result<Vec<Service>, Error> {
        let listing =
            self.read(&self.require("list the services", Method::GET, "service", None).await?, "DOCUMENT_POOL")?;
        // An empty pool has no `DOCUMENT`, and may be no object at all.
        items(&listing["DOCUMENT"]).map(|document| self.service_of(document)).collect()
    }

    /// `None` once the service has been deleted.
    pub async fn service(&self, id: ServiceId) -> Result<Option<Service>, Error> {
        let text = self.request("show the service", Method::GET, &format!("service/{id}"), None).await?;
        let service = text.map(|text| self.service_of(&self.read(&text, "DOCUMENT")?)).transpose()?;
        // Before 7.0 the record could outlive the service.
        Ok(service.filter(|service| service.state != ServiceState::Done))
    }

    pub async fn create_service_template(&self, template: &Json) -> Result<u32, Error> {
        let text = self.require("store the service template", Method::POST, "service_template", Some(template)).await?;
        self.id(&self.read(&text, "DOCUMENT")?["ID"])
    }

    pub async fn delete_service_template(&self, id: u32) -> Result<(), Error> {
        let path = format!("service_template/{id}");
        self.request("delete the service template", Method::DELETE, &path, None).await.map(drop)
    }

    pub async fn instantiate(&self, template: u32, merge: Json) -> Result<ServiceId, Error> {
        let action = json!({ "action": { "perform": "instantiate", "params": { "merge_template": merge } } });
        let path = format!("service_template/{template}/action");
        let text = self.require("start the service", Method::POST, &path, Some(&action)).await?;
        self.id(&self.read(&text, "DOCUMENT")?["ID"]).map(ServiceId)
    }

    pub async fn add_role(&self, id: ServiceId, role: Json) -> Result<(), Error> {
        self.act_on_roles(id, "add a role", "add_role", json!(role.to_string())).await
    }

    /// OneFlow terminates the role's VMs.
    pub async fn remove_role(&self, id: ServiceId, name: &str) -> Result<(), Error> {
        self.act_on_roles(id, "remove a role", "remove_role", json!(name)).await
    }

    async fn act_on_roles(&self, id: ServiceId, action: Action, perform: &str, role: Json) -> Result<(), Error> {
        let request = json!({ "action": { "perform": perform, "params": { "role": role } } });
        self.require(action, Method::POST, &format!("service/{id}/role_action"), Some(&request)).await.map(drop)
    }

    /// Refused if OneFlow has changed its log or its VMs since `body` was read.
    pub async fn update_service(&self, id: ServiceId, body: &Json) -> Result<(), Error> {
        self.require("update the service", Method::PUT, &format!("service/{id}"), Some(body)).await.map(drop)
    }

    /// Starts to delete a service, whatever its state.
    pub async fn delete_service(&self, id: ServiceId) -> Result<(), Error> {
        let action = "delete the service";
        match self.request(action, Method::DELETE, &format!("service/{id}"), None).await {
            // A plain delete is refused while the service is failed or busy, which it can become at any moment.
            Err(Error::Refused { .. }) => {
                let forced = json!({ "action": { "perform": "recover", "params": { "delete": true } } });
                self.request(action, Method::POST, &format!("service/{id}/action"), Some(&forced)).await.map(drop)
            }
            outcome => outcome.map(drop),
        }
    }

    async fn require(&self, action: Action, method: Method, path: &str, body: Option<&Json>) -> Result<String, Error> {
        let text = self.request(action, method, path, body).await?;
        text.ok_or_else(|| self.garbled(Server::OneFlow, format!("it has no /{path}")))
    }

    /// `None` where oned says that the document does not exist. Any other 404 is from the wrong server.
    async fn request(
        &self,
        action: Action,
        method: Method,
        path: &str,
        body: Option<&Json>,
    ) -> Result<Option<String>, Error> {
        let url = format!("{}/{path}", self.flow.as_str().trim_end_matches('/'));
        let mut request = self.http.request(method, url).basic_auth(&self.user, Some(self.password.expose_secret()));
        if let Some(body) = body {
            request = request.header(CONTENT_TYPE, "application/json").body(body.to_string());
        }
        match self.send(Server::OneFlow, request).await? {
            (status, text) if status.is_success() => Ok(Some(text)),
            (StatusCode::NOT_FOUND, text) if text.contains("Error getting document") => Ok(None),
            (StatusCode::UNAUTHORIZED, text) if !text.contains("[one.") => Err(Error::Unauthenticated(Server::OneFlow)),
            (status, text) if matches!(status.as_u16(), 400 | 401 | 403 | 500) => {
                Err(self.refused(Server::OneFlow, action, &text))
            }
            (status, _) => Err(self.garbled(Server::OneFlow, status)),
        }
    }

    /// The part of an answer that is under `key`.
    fn read(&self, text: &str, key: &str) -> Result<Json, Error> {
        let mut answer: Json = serde_json::from_str(text).map_err(|error| self.garbled(Server::OneFlow, error))?;
        answer
            .get_mut(key)
            .map(Json::take)
            .ok_or_else(|| self.garbled(Server::OneFlow, format!("its answer has no {key}")))
    }

    fn id(&self, value: &Json) -> Result<u32, Error> {
        xml::number(value).ok_or_else(|| self.garbled(Server::OneFlow, "an id is not a number"))
    }

    /// The body is read leniently, as anyone's services are listed, and one odd record must not hide the rest.
    fn service_of(&self, document: &Json) -> Result<Service, Error> {
        let body = &document["TEMPLATE"]["BODY"];
        let errors = items(&body["log"]).filter(|entry| entry["severity"] == "E");
        Ok(Service {
            id: ServiceId(self.id(&document["ID"])?),
            owner: self.id(&document["UID"])?,
            description: body["description"].as_str().unwrap_or_default().to_owned(),
            state: state(body),
            roles: items(&body["roles"]).map(role).collect(),
            errors: errors.filter_map(|entry| entry["message"].as_str()).map(|message| self.quote(message)).collect(),
            inputs: body.get("user_inputs_values").unwrap_or(&body["custom_attrs_values"]).clone(),
            body: body.clone(),
            name: document["NAME"].as_str().unwrap_or_default().to_owned(),
        })
    }
}
