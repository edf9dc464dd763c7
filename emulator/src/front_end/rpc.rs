//! As much of oned's XML-RPC API as deploying a cluster takes.

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::routing::post;
use dxr::{Fault, FaultResponse, MethodCall, MethodResponse, Value};
use oneburst_model::VmId;
use serde_json::{Value as Json, json};

use super::codes::{ACTION, AUTHENTICATION, AUTHORIZATION, INTERNAL, NO_EXISTS};
use super::{Account, FrontEnd, Rejection, VmTemplate, vm_template};
use crate::{Refusal, VmAction};

/// The faults of xmlrpc-c, which answers for oned when a call does not fit.
const WRONG_TYPES: i32 = -501;
const NOT_XML_RPC: i32 = -503;

pub fn router(front_end: FrontEnd) -> Router {
    let serve = |State(this): State<FrontEnd>, body: String| async move {
        let xml = match this.call(&body) {
            Ok(value) => MethodResponse { value }.to_xml(),
            Err(fault) => FaultResponse { fault }.to_xml(),
        };
        ([(CONTENT_TYPE, "text/xml")], xml.unwrap_or_default())
    };
    Router::new().route("/RPC2", post(serve)).with_state(front_end)
}

impl FrontEnd {
    fn call(&self, body: &str) -> Result<Value, Fault> {
        let MethodCall { name, params } = MethodCall::from_xml(body)
            .map_err(|_| Fault::new(NOT_XML_RPC, "Call XML not a proper XML-RPC call".into()))?;
        let misfit = || Fault::new(WRONG_TYPES, format!("Method '{name}' is not defined for these parameters"));
        let [Value::String(credentials), arguments @ ..] = &params[..] else { return Err(misfit()) };
        let outcome = match self.inventory.authenticate(credentials) {
            Some(caller) => self.carry_out(&caller, &name, arguments).ok_or_else(misfit)?,
            None => Err(Rejection::new(AUTHENTICATION, "User couldn't be authenticated, aborting call.")),
        };
        Ok(Value::Array(match outcome {
            Ok(value) => vec![Value::Boolean(true), value, Value::Integer(0)],
            Err(Rejection { code, reason }) => {
                let reason = Value::String(format!("[{name}] {reason}"));
                vec![Value::Boolean(false), reason, Value::Integer(code.into()), Value::Integer(-1), Value::Long(-1)]
            }
        }))
    }

    /// `None` if there is no such method, or its arguments are of other types.
    fn carry_out(&self, caller: &Account, method: &str, arguments: &[Value]) -> Option<Result<Value, Rejection>> {
        use Value::{Boolean, Integer, String as Text};
        Some(match (method, arguments) {
            ("one.system.version", []) => Ok(Text(self.inventory.version.clone())),
            ("one.user.info", [Integer(-1)] | [Integer(-1), Boolean(_)]) => {
                let template: Json = caller.ssh_key.iter().map(|key| ("SSH_PUBLIC_KEY", key.as_str())).collect();
                xml(
                    "USER",
                    &json!({ "ID": caller.id, "GID": caller.group().0, "NAME": caller.name, "TEMPLATE": template }),
                )
            }
            ("one.imagepool.info", [Integer(_), Integer(_), Integer(_)]) => {
                let images = self.inventory.images.iter().map(|image| {
                    let owner = self.inventory.accounts.iter().find(|account| account.id == image.owner);
                    json!({
                        "ID": image.id, "UID": image.owner, "UNAME": owner.map_or("", |it| &it.name), "NAME": image.name,
                        "SIZE": image.size_mib, "PERSISTENT": u8::from(image.persistent), "STATE": image.state,
                    })
                });
                pool("IMAGE", images)
            }
            ("one.vnpool.info", [Integer(_), Integer(_), Integer(_)]) => {
                pool("VNET", self.inventory.networks.iter().map(|it| json!({ "ID": it.id, "UID": 0, "NAME": it.name })))
            }
            ("one.templatepool.info", [Integer(_), Integer(_), Integer(_)]) => {
                let records = self.records();
                let templates = records.vm_templates.iter().enumerate().filter_map(|(id, template)| {
                    let VmTemplate { owner, name, attributes } = template.as_ref()?;
                    Some(json!({ "ID": id, "UID": owner.id, "NAME": name, "TEMPLATE": vm_template::to_json(attributes) }))
                });
                pool("VMTEMPLATE", templates)
            }
            ("one.template.allocate", [Text(text)]) => {
                self.create_vm_template(caller, text).map(|id| Integer(id as i32))
            }
            ("one.template.update", [Integer(id), Text(text), Integer(0)]) => {
                VmTemplate::parse(caller, text).and_then(|new| {
                    self.replace_vm_template(caller, *id, |old| Some(VmTemplate { attributes: new.attributes, ..old }))
                })
            }
            ("one.template.delete", [Integer(id)] | [Integer(id), Boolean(false)]) => {
                self.replace_vm_template(caller, *id, |_| None)
            }
            ("one.vm.info", [Integer(id)] | [Integer(id), Boolean(_)]) => self.vm_record(VmId(*id as u32)),
            ("one.vm.action", [Text(action), Integer(id)]) => {
                let action: VmAction = serde_json::from_value(json!(action)).ok()?;
                self.emulator.act(VmId(*id as u32), action).map(|()| Integer(*id)).map_err(rejection)
            }
            _ => return None,
        })
    }

    fn replace_vm_template(
        &self,
        caller: &Account,
        id: i32,
        replace: impl FnOnce(VmTemplate) -> Option<VmTemplate>,
    ) -> Result<Value, Rejection> {
        let mut records = self.records();
        let slot =
            usize::try_from(id).ok().and_then(|id| records.vm_templates.get_mut(id)).filter(|slot| slot.is_some());
        let slot =
            slot.ok_or_else(|| Rejection::new(NO_EXISTS, format!("Error getting virtual machine template [{id}].")))?;
        let old = slot.take_if(|template| caller.manages(&template.owner)).ok_or_else(|| {
            Rejection::new(
                AUTHORIZATION,
                format!("User [{}] : Not authorized to perform MANAGE TEMPLATE [{id}].", caller.id),
            )
        })?;
        *slot = replace(old);
        Ok(Value::Integer(id))
    }

    fn vm_record(&self, id: VmId) -> Result<Value, Rejection> {
        self.emulator.read(|model| {
            let vm = model.oned.vm(id).map_err(rejection)?;
            let (state, lcm_state, _) = vm.phase.on_the_wire();
            let record = json!({
                "ID": id, "NAME": vm.name, "STATE": state, "LCM_STATE": lcm_state,
                "TEMPLATE": { "NIC": { "NIC_ID": 0, "IP": vm.address, "MAC": vm.mac() } },
                "USER_TEMPLATE": vm_template::to_json(&vm.attributes),
            });
            xml("VM", &record)
        })
    }
}

fn rejection(refusal: Refusal) -> Rejection {
    match refusal {
        Refusal::NoVm(id) => Rejection::new(NO_EXISTS, format!("Error getting virtual machine [{id}].")),
        other => Rejection::new(ACTION, other.to_string()),
    }
}

fn xml(root: &str, record: &Json) -> Result<Value, Rejection> {
    let xml = quick_xml::se::to_string_with_root(root, record);
    xml.map(Value::String).map_err(|error| Rejection::new(INTERNAL, error.to_string()))
}

fn pool(kind: &str, records: impl Iterator<Item = Json>) -> Result<Value, Rejection> {
    xml(&format!("{kind}_POOL"), &json!({ kind: records.collect::<Json>() }))
}
