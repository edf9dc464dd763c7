//! OneFlow's requests that change a running service: an update of its body, and adding or removing a role.

use oneburst_model::ServiceId;
use oneburst_onegate::ServiceState;
use serde_json::Value as Json;

use super::{Account, Document, FrontEnd, Rejection, document, role};
use crate::RoleSpec;

const FIXED_IN_A_SERVICE: [&str; 9] = [
    "user_inputs",
    "user_inputs_values",
    "deployment",
    "log",
    "name",
    "networks",
    "networks_values",
    "ready_status_gate",
    "state",
];
const FIXED_IN_A_ROLE: [&str; 6] = ["name", "cardinality", "nodes", "parents", "state", "template_id"];

fn refused(reason: impl ToString) -> Rejection {
    Rejection::new(500, reason.to_string())
}

impl FrontEnd {
    pub(super) fn update_service(&self, caller: &Account, id: ServiceId, new: Json) -> Result<(), Rejection> {
        use ServiceState::{Running, Warning};
        let shown = self.show(caller, id)?["TEMPLATE"]["BODY"].take();
        let state = self.emulator.service(id).map_err(refused)?.state;
        let changed =
            |keys: &[&'static str], old: &Json, new: &Json| keys.iter().copied().find(|key| old[key] != new[key]);
        let in_a_role = || {
            document::roles(&shown)
                .zip(document::roles(&new))
                .find_map(|(old, new)| changed(&FIXED_IN_A_ROLE, old, new))
        };
        let count = (document::roles(&shown).count() != document::roles(&new).count()).then_some("roles size");
        if !matches!(state, Running | Warning) {
            return Err(refused(format!("Service cannot be updated in state: {state}")));
        } else if let Some(key) = count.or_else(|| changed(&FIXED_IN_A_SERVICE, &shown, &new)).or_else(in_a_role) {
            return Err(refused(format!("Immutable value: `{key}` changed")));
        }
        for spec in self.store(id, Document { body: new, ..self.service(caller, id)? }) {
            self.emulator.edit_role(id, &spec.name.clone(), |role| *role = spec).map_err(refused)?;
        }
        Ok(())
    }

    pub(super) fn act_on_roles(&self, caller: &Account, id: ServiceId, action: &Json) -> Result<(), Rejection> {
        let mut service = self.service(caller, id)?;
        let given = &action["params"]["role"];
        let live = self.emulator.service(id).map_err(refused)?;
        if live.state != ServiceState::Running
            || self.emulator.read(|model| model.service(id).is_ok_and(|service| service.is_locked()))
        {
            return Err(refused(format!("Cannot modify roles in state: {}", live.state)));
        }
        let roles = service.body["roles"].as_array_mut().ok_or_else(|| refused("the service has no roles"))?;
        match (action["perform"].as_str(), given.as_str()) {
            (Some("add_role"), text) => {
                let mut new = text
                    .map_or(Ok(given.clone()), serde_json::from_str)
                    .map_err(|error| Rejection::new(400, error.to_string()))?;
                document::validate_role(&mut new)?;
                if roles.iter().any(|role| role["name"] == new["name"]) {
                    return Err(refused(format!("Role {} already exists", new["name"].as_str().unwrap_or_default())));
                }
                roles.push(new);
                let spec = self.store(id, service).pop().ok_or_else(|| refused("the service has no roles"))?;
                self.emulator
                    .change(|model| model.in_flow(id, |service, oned| service.add_role(oned, spec)))
                    .map_err(refused)
            }
            (Some("remove_role"), Some(name)) => {
                let removed =
                    self.emulator.change(|model| model.in_flow(id, |service, oned| service.remove_role(oned, name)));
                removed.map_err(|_| refused(format!("Role {name} does not exist")))?;
                roles.retain(|role| role["name"] != name);
                self.store(id, service);
                Ok(())
            }
            _ => Err(refused(format!("Action {} not supported", action["perform"]))),
        }
    }

    /// Returns the roles as oned would make their VMs.
    fn store(&self, id: ServiceId, service: Document) -> Vec<RoleSpec> {
        let mut records = self.records();
        let spec = role::service_spec(&service.body, &service.owner, &records.vm_templates, &self.present_inventory());
        records.services.insert(id, service);
        spec.roles
    }
}
