//! As much of oned's XML-RPC API as oneburst calls, and as tests need to stand in its way.

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::routing::post;
use dxr::{Fault, FaultResponse, MethodCall, MethodResponse, Value};
use oneburst_model::VmId;
use serde_json::{Value as Json, json};

use super::codes::{AUTHENTICATION, INTERNAL, NO_EXISTS, not_authorized};
use super::quota::Holder;
use super::{Account, FrontEnd, Rejection, VmTemplate, vm_template, vms};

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
        let outcome = match self.authenticate(credentials) {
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
            ("one.user.info", [Integer(id)] | [Integer(id), Boolean(_)]) => self.user_record(caller, *id).and_then(|it| xml("USER", &it)),
            ("one.user.login", [Text(user), Text(token), Integer(seconds), Integer(-1)]) if *user == caller.name => {
                self.log_in(caller, token, *seconds).map(Text)
            }
            ("one.group.info", [Integer(-1)]) => xml("GROUP", &self.group_record(caller)),
            ("one.user.quota", [Integer(id), Text(text)]) => self.set_quotas(caller, Holder::User(*id as u32), text).map(|()| Integer(*id)),
            ("one.group.quota", [Integer(id), Text(text)]) => self.set_quotas(caller, Holder::Group(*id as u32), text).map(|()| Integer(*id)),
            ("one.userquota.update", [Text(text)]) => self.set_quotas(caller, Holder::Default, text).map(|()| Text(String::new())),
            ("one.imagepool.info", [Integer(_), Integer(_), Integer(_)]) => pool("IMAGE", self.image_records().into_iter()),
            ("one.vnpool.info", [Integer(_), Integer(_), Integer(_)]) => pool("VNET", self.network_records().into_iter()),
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
            ("one.template.info", [Integer(id), ..]) => self.vm_template(*id).and_then(|it| {
                xml("VMTEMPLATE", &json!({ "ID": id, "UID": it.owner.id, "NAME": it.name, "TEMPLATE": vm_template::to_json(&it.attributes) }))
            }),
            ("one.template.update", [Integer(id), Text(text), Integer(merge @ (0 | 1))]) => {
                VmTemplate::parse(caller, text).and_then(|new| {
                    self.replace_vm_template(caller, *id, |old| {
                        let mut attributes = if *merge == 1 { old.attributes } else { Default::default() };
                        attributes.merge(new.attributes);
                        Some(VmTemplate { attributes, ..old })
                    })
                })
            }
            ("one.template.delete", [Integer(id)] | [Integer(id), Boolean(false)]) => {
                self.replace_vm_template(caller, *id, |_| None)
            }
            _ => return self.carry_out_on_vms(caller, method, arguments),
        })
    }

    fn carry_out_on_vms(
        &self,
        caller: &Account,
        method: &str,
        arguments: &[Value],
    ) -> Option<Result<Value, Rejection>> {
        use Value::{Boolean, Integer, String as Text};
        let (vm, id_of) = (|id: &i32| VmId(*id as u32), |vm: VmId| Integer(vm.0 as i32));
        Some(match (method, arguments) {
            ("one.vm.allocate", [Text(text), Boolean(on_hold)]) => self.allocate_vm(caller, text, *on_hold).map(id_of),
            ("one.template.instantiate", [Integer(id), Text(name), Boolean(on_hold), Text(extra), Boolean(false)]) => {
                self.instantiate_vm(caller, *id, name, *on_hold, extra).map(id_of)
            }
            ("one.vmpool.info", [Integer(owner), Integer(-1), Integer(-1), Integer(state)]) => {
                pool("VM", self.list_vms(caller, *owner, false, |vm| vms::is_in_state(vm, *state)).into_iter())
            }
            ("one.vmpool.infoset", [Text(ids), Boolean(whole)]) => pool(
                "VM",
                self.list_vms(caller, -2, *whole, |vm| ids.split(',').any(|id| id.parse() == Ok(vm.id.0))).into_iter(),
            ),
            ("one.vm.info", [Integer(id)] | [Integer(id), Boolean(_)]) => {
                self.vm_record(caller, vm(id)).and_then(|it| xml("VM", &it))
            }
            ("one.vm.action", [Text(action), Integer(id)]) => {
                self.act_on_vm(caller, action, vm(id)).map(|()| Integer(*id))
            }
            ("one.vm.update", [Integer(id), Text(text), Integer(1)]) => {
                self.merge_attributes(caller, vm(id), text).map(|()| Integer(*id))
            }
            ("one.vm.updateconf", [Integer(id), Text(text), Integer(1)]) => {
                self.merge_context(caller, vm(id), text).map(|()| Integer(*id))
            }
            ("one.vm.lock", [Integer(id), Integer(level), Boolean(false)]) => {
                self.lock_vm(caller, vm(id), Some(*level)).map(|()| Integer(*id))
            }
            ("one.vm.unlock", [Integer(id)]) => self.lock_vm(caller, vm(id), None).map(|()| Integer(*id)),
            _ => return self.carry_out_on_holdings(caller, method, arguments),
        })
    }

    pub(super) fn vm_template(&self, id: i32) -> Result<VmTemplate, Rejection> {
        let found = usize::try_from(id).ok().and_then(|id| self.records().vm_templates.get(id).cloned().flatten());
        found.ok_or_else(|| Rejection::new(NO_EXISTS, format!("Error getting virtual machine template [{id}].")))
    }

    fn replace_vm_template(
        &self,
        caller: &Account,
        id: i32,
        replace: impl FnOnce(VmTemplate) -> Option<VmTemplate>,
    ) -> Result<Value, Rejection> {
        let old = self.vm_template(id)?;
        if !caller.manages(&old.owner) {
            return Err(not_authorized(caller, &format!("MANAGE TEMPLATE [{id}]")));
        }
        self.records().vm_templates[id as usize] = replace(old);
        Ok(Value::Integer(id))
    }
}

fn xml(root: &str, record: &Json) -> Result<Value, Rejection> {
    let xml = quick_xml::se::to_string_with_root(root, record);
    xml.map(Value::String).map_err(|error| Rejection::new(INTERNAL, error.to_string()))
}

fn pool(kind: &str, records: impl Iterator<Item = Json>) -> Result<Value, Rejection> {
    xml(&format!("{kind}_POOL"), &json!({ kind: records.collect::<Json>() }))
}
