//! As much of oned's XML-RPC API as oneburst calls, and as tests need to stand in its way.

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::routing::post;
use dxr::{Fault, FaultResponse, MethodCall, MethodResponse, Value};
use oneburst_model::VmId;
use serde_json::{Value as Json, json};

use super::codes::{AUTHENTICATION, INTERNAL};
use super::locks::Object;
use super::quota::Holder;
use super::{Account, FrontEnd, Rejection, datastores, vms};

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
            Some(_) if self.emulator.read(|model| model.oned.faults.affects(crate::Fault::Election, "")) => {
                Err(Rejection::new(INTERNAL, "Cannot process request, oned cluster in election mode"))
            }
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
            ("one.user.info", [Integer(id)] | [Integer(id), Boolean(_)]) => {
                self.user_record(caller, *id).and_then(|record| xml("USER", &record))
            }
            ("one.user.login", [Text(user), Text(token), Integer(seconds), Integer(-1)]) if *user == caller.name => {
                self.log_in(caller, token, *seconds).map(Text)
            }
            ("one.group.info", [Integer(-1)]) => xml("GROUP", &self.group_record(caller)),
            ("one.user.quota", [Integer(id), Text(text)]) => {
                self.set_quotas(caller, Holder::User(*id as u32), text).map(|()| Integer(*id))
            }
            ("one.group.quota", [Integer(id), Text(text)]) => {
                self.set_quotas(caller, Holder::Group(*id as u32), text).map(|()| Integer(*id))
            }
            ("one.userquota.update", [Text(text)]) => {
                self.set_quotas(caller, Holder::Default, text).map(|()| Text(String::new()))
            }
            ("one.vnpool.info", [Integer(_), Integer(_), Integer(_)]) => {
                pool("VNET", self.network_records().into_iter())
            }
            ("one.datastorepool.info", []) => {
                pool("DATASTORE", self.inventory.datastores.iter().map(datastores::record))
            }
            ("one.datastore.info", [Integer(id), ..]) => {
                self.datastore(*id).and_then(|datastore| xml("DATASTORE", &datastores::record(datastore)))
            }
            _ => {
                let groups = [
                    Self::carry_out_on_vms,
                    Self::carry_out_on_vm_disks,
                    Self::carry_out_on_templates,
                    Self::carry_out_on_images,
                    Self::carry_out_on_reservations,
                ];
                return groups.iter().find_map(|carry_out| carry_out(self, caller, method, arguments));
            }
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
                self.vm_record(caller, vm(id)).and_then(|record| xml("VM", &record))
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
            ("one.vm.rename", [Integer(id), Text(name)]) => self.rename_vm(caller, vm(id), name).map(|()| Integer(*id)),
            ("one.vm.lock", [Integer(id), Integer(level), Boolean(test)]) => self
                .authorize(caller, "USE", vm(id))
                .and_then(|()| self.lock(caller, Object::Vm(*id as u32), *level, *test))
                .map(|()| Integer(*id)),
            ("one.vm.unlock", [Integer(id)]) => self
                .authorize(caller, "USE", vm(id))
                .map(|()| self.unlock(Object::Vm(*id as u32)))
                .map(|()| Integer(*id)),
            _ => return None,
        })
    }
}

pub fn xml(root: &str, record: &Json) -> Result<Value, Rejection> {
    let xml = quick_xml::se::to_string_with_root(root, record);
    xml.map(Value::String).map_err(|error| Rejection::new(INTERNAL, error.to_string()))
}

pub fn pool(kind: &str, records: impl Iterator<Item = Json>) -> Result<Value, Rejection> {
    xml(&format!("{kind}_POOL"), &json!({ kind: records.collect::<Json>() }))
}
