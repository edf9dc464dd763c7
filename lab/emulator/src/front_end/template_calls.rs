//! oned's calls for VM templates.

use dxr::Value;
use serde_json::{Value as Json, json};

use super::codes::{ACTION, NO_EXISTS, not_authorized};
use super::locks::{MANAGE, Object};
use super::rpc::{pool, xml};
use super::{Account, FrontEnd, Records, Rejection, VmTemplate, vm_template};

impl Records {
    fn show_template(&self, id: usize, template: &VmTemplate) -> Json {
        let record = json!({
            "ID": id, "UID": template.owner.id, "NAME": template.name, "REGTIME": template.registered,
            "TEMPLATE": vm_template::to_json(&template.attributes),
        });
        self.with_lock(Object::Template(id as u32), record)
    }
}

impl FrontEnd {
    /// `None` if it is no such call.
    pub(super) fn carry_out_on_templates(
        &self,
        caller: &Account,
        method: &str,
        arguments: &[Value],
    ) -> Option<Result<Value, Rejection>> {
        use Value::{Boolean, Integer, String as Text};
        let object = |id: &i32| Object::Template(*id as u32);
        Some(match (method, arguments) {
            ("one.templatepool.info", [Integer(_), Integer(_), Integer(_)]) => {
                let records = self.records();
                let all = records.vm_templates.iter().enumerate();
                pool("VMTEMPLATE", all.filter_map(|(id, template)| Some(records.show_template(id, template.as_ref()?))))
            }
            ("one.template.allocate", [Text(text)]) => {
                self.create_vm_template(caller, text).map(|id| Integer(id as i32))
            }
            ("one.template.info", [Integer(id), ..]) => self
                .vm_template(*id)
                .and_then(|template| xml("VMTEMPLATE", &self.records().show_template(*id as usize, &template))),
            ("one.template.update", [Integer(id), Text(text), Integer(merge @ (0 | 1))]) => {
                VmTemplate::parse(caller, text).and_then(|new| {
                    self.replace_vm_template(caller, *id, |old| {
                        let mut attributes = if *merge == 1 { old.attributes } else { Default::default() };
                        attributes.merge(new.attributes);
                        Some(VmTemplate { attributes, ..old })
                    })
                })
            }
            ("one.template.rename", [Integer(id), Text(name)]) => self.rename_vm_template(caller, *id, name),
            ("one.template.delete", [Integer(id)] | [Integer(id), Boolean(false)]) => {
                self.replace_vm_template(caller, *id, |_| None)
            }
            ("one.template.lock", [Integer(id), Integer(level), Boolean(test)]) => self
                .own_vm_template(caller, *id)
                .and_then(|_| self.lock(caller, object(id), *level, *test))
                .map(|()| Integer(*id)),
            ("one.template.unlock", [Integer(id)]) => {
                self.own_vm_template(caller, *id).map(|_| self.unlock(object(id))).map(|()| Integer(*id))
            }
            _ => return None,
        })
    }

    pub(super) fn vm_template(&self, id: i32) -> Result<VmTemplate, Rejection> {
        let found = usize::try_from(id).ok().and_then(|id| self.records().vm_templates.get(id).cloned().flatten());
        found.ok_or_else(|| Rejection::new(NO_EXISTS, format!("Error getting virtual machine template [{id}].")))
    }

    fn own_vm_template(&self, caller: &Account, id: i32) -> Result<VmTemplate, Rejection> {
        let template = self.vm_template(id)?;
        if caller.manages(&template.owner) {
            Ok(template)
        } else {
            Err(not_authorized(caller, &format!("MANAGE TEMPLATE [{id}]")))
        }
    }

    fn rename_vm_template(&self, caller: &Account, id: i32, name: &str) -> Result<Value, Rejection> {
        let owner = self.own_vm_template(caller, id)?.owner;
        let twin = self.records().template_named(&owner, name).filter(|twin| *twin != id as usize);
        if let Some(twin) = twin {
            let kind = "virtual machine template";
            let reason = format!("{kind} cannot be renamed to {name} because it collides with {kind} {twin}");
            return Err(Rejection::new(ACTION, reason));
        }
        self.replace_vm_template(caller, id, |old| Some(VmTemplate { name: name.into(), ..old }))
    }

    fn replace_vm_template(
        &self,
        caller: &Account,
        id: i32,
        replace: impl FnOnce(VmTemplate) -> Option<VmTemplate>,
    ) -> Result<Value, Rejection> {
        let old = self.own_vm_template(caller, id)?;
        self.check_lock(caller, Object::Template(id as u32), MANAGE)?;
        self.records().vm_templates[id as usize] = replace(old);
        Ok(Value::Integer(id))
    }
}
