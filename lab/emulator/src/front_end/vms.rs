//! oned's calls that make, show and change VMs.

use oneburst_model::{VmId, VmState};
use serde_json::{Value as Json, json};

use super::codes::{ACTION, ALLOCATE, AUTHORIZATION, INTERNAL, NO_EXISTS, not_authorized};
use super::locks::{MANAGE, Object, USE};
use super::quota::{self, Amounts};
use super::vm_template::{self, not_allocated};
use super::{Account, FrontEnd, Records, Rejection, role};
use crate::model::{Attributes, Oned, Vm};
use crate::{Refusal, RoleSpec, VmAction};

const LONGEST_NAME: usize = 128;
/// The attributes that the short form of a VM's record has.
const LISTED: [&str; 3] = ["ERROR", "LABELS", "SCHED_MESSAGE"];

pub struct Made {
    pub owner: Account,
    pub cost: Amounts,
}

pub fn parse(text: &str) -> Result<Attributes, Rejection> {
    Attributes::parse(text).ok_or_else(|| Rejection::new(INTERNAL, "Parse error."))
}

fn no_vm(id: VmId) -> Rejection {
    Rejection::new(NO_EXISTS, format!("Error getting virtual machine [{id}]."))
}

impl Records {
    /// `None` for a VM that the emulator's own administrator made, which anyone may manage.
    fn owner_of(&self, vm: &Vm) -> Option<&Account> {
        self.vms.get(&vm.id).map(|made| &made.owner).or_else(|| Some(&self.services.get(&vm.service?)?.owner))
    }

    /// `whole` adds the context, the disks and every attribute.
    fn show(&self, vm: &Vm, oned: &Oned, whole: bool) -> Json {
        let (state, lcm_state, _) = vm.phase.on_the_wire();
        let mut record = json!({
            "ID": vm.id, "UID": self.owner_of(vm).map_or(0, |owner| owner.id), "NAME": vm.name,
            "STATE": state, "LCM_STATE": lcm_state, "STIME": oned.epoch + vm.created.as_secs(),
            "ETIME": vm.ended.map_or(0, |ended| oned.epoch + ended.as_secs()),
            "TEMPLATE": { "NIC": { "NIC_ID": 0, "IP": vm.address, "MAC": vm.mac() } },
            "USER_TEMPLATE": LISTED.iter().filter_map(|key| Some((*key, vm.attributes.text(key)?))).collect::<Json>(),
        });
        if whole {
            record["TEMPLATE"]["CONTEXT"] = vm.context(&oned.settings).iter().collect();
            record["TEMPLATE"]["VCPU"] = json!(vm.size.cpus);
            record["TEMPLATE"]["MEMORY"] = json!(vm.size.memory_mib);
            if oned.settings.uses_dhcp {
                record["TEMPLATE"]["NIC"]["METHOD"] = json!("dhcp");
            }
            record["USER_TEMPLATE"] = vm_template::to_json(&vm.attributes);
            oned.add_disks_to_record(&mut record, vm);
        }
        self.with_lock(Object::Vm(vm.id.0), record)
    }
}

/// Why oned would not give an object this name.
fn defect_of_name(name: &str) -> Option<String> {
    match name.chars().find(|char| "&|:\\\";/'#{}$<>".contains(*char)) {
        Some(char) => Some(format!("Invalid NAME, char '{char}' is not allowed")),
        None => (name.len() > LONGEST_NAME).then(|| format!("Invalid NAME, max length is {LONGEST_NAME} chars")),
    }
}

impl FrontEnd {
    /// Each attribute of `extra` replaces all the template's of that name.
    pub(super) fn instantiate_vm(
        &self,
        caller: &Account,
        template: i32,
        name: &str,
        on_hold: bool,
        extra: &str,
    ) -> Result<VmId, Rejection> {
        let stored = self.vm_template(template)?;
        self.check_lock(caller, Object::Template(template as u32), USE)?;
        let name = if name.is_empty() { stored.name.as_str() } else { name };
        self.make_vm(caller, name, stored.attributes, parse(extra)?, on_hold)
    }

    pub(super) fn allocate_vm(&self, caller: &Account, text: &str, on_hold: bool) -> Result<VmId, Rejection> {
        let vm = parse(text)?;
        let name = vm.text("NAME").unwrap_or("one").to_owned();
        // This call words the refusal of a disk differently from a template's instantiation.
        self.make_vm(caller, &name, Attributes::default(), vm, on_hold).map_err(|rejection| {
            match rejection.reason.split_once(". DISK ") {
                Some((_, reason)) if rejection.code == ALLOCATE => Rejection::new(INTERNAL, format!("DISK {reason}")),
                _ => rejection,
            }
        })
    }

    fn make_vm(
        &self,
        caller: &Account,
        name: &str,
        base: Attributes,
        extra: Attributes,
        on_hold: bool,
    ) -> Result<VmId, Rejection> {
        let mut vm = base.clone();
        vm.merge(extra);
        vm.remove("NAME");
        if let Some(key) = vm_template::restricted_change(caller, &base, &vm)
            .or_else(|| vm_template::restricted_change(caller, &vm, &base))
        {
            let reason = format!("User [{}] : User Template includes a restricted attribute {key}.", caller.id);
            return Err(Rejection::new(AUTHORIZATION, reason));
        }
        let cost = quota::cost_of(&vm);
        self.check_quotas(caller, &cost)?;
        if let Some(defect) = defect_of_name(name) {
            return Err(not_allocated(&defect));
        } else if vm.text("MEMORY") == Some("0") {
            return Err(not_allocated("MEMORY attribute must be a positive integer value."));
        }
        let mut spec = RoleSpec::new("", 1);
        role::check_devices(&vm, caller, &self.present_inventory())
            .and_then(|images| role::equip(&mut spec, &vm, images, caller))
            .map_err(|reason| not_allocated(&reason))?;
        let mut records = self.records();
        let made = self.emulator.change(|model| match on_hold {
            true => model.oned.create_on_hold(name.into(), &spec, None),
            false => model.oned.create(name.into(), &spec, None),
        });
        let network = vm.vectors("NIC").find_map(|nic| nic.get("NETWORK_ID")).map_or("0", String::as_str);
        let id = made.map_err(|refusal| match refusal {
            Refusal::Defective(reason) => not_allocated(&reason),
            _ => not_allocated(&format!("Cannot get IP/MAC lease from virtual network {network}.")),
        })?;
        records.vms.insert(id, Made { owner: caller.clone(), cost });
        Ok(id)
    }

    /// `owner` is -3 for the caller's own, -2 for all that the caller may see, or a user's id.
    pub(super) fn list_vms(
        &self,
        caller: &Account,
        owner: i32,
        whole: bool,
        is_meant: impl Fn(&Vm) -> bool,
    ) -> Vec<Json> {
        let records = self.records();
        let is_shown = |vm: &&Vm| {
            let actual = records.owner_of(vm).unwrap_or(caller);
            is_meant(vm)
                && caller.manages(actual)
                && (owner == -2 || actual.id as i32 == if owner == -3 { caller.id as i32 } else { owner })
        };
        // Newest first.
        let mut listed: Vec<_> = self
            .emulator
            .read(|model| model.oned.vms().filter(is_shown).map(|vm| records.show(vm, &model.oned, whole)).collect());
        listed.reverse();
        listed
    }

    pub(super) fn vm_record(&self, caller: &Account, id: VmId) -> Result<Json, Rejection> {
        self.authorize(caller, "USE", id)?;
        let records = self.records();
        self.emulator
            .read(|model| model.oned.vm(id).map(|vm| records.show(vm, &model.oned, true)))
            .map_err(|_| no_vm(id))
    }

    /// `right` is `USE`, which no lock keeps out here, or `MANAGE`.
    pub(super) fn authorize(&self, caller: &Account, right: &str, id: VmId) -> Result<(), Rejection> {
        let records = self.records();
        let owner =
            self.emulator.read(|model| model.oned.vm(id).map(|vm| records.owner_of(vm))).map_err(|_| no_vm(id))?;
        if owner.is_some_and(|owner| !caller.manages(owner)) {
            return Err(not_authorized(caller, &format!("{right} VM [{id}]")));
        }
        drop(records);
        if right == "MANAGE" { self.check_lock(caller, Object::Vm(id.0), MANAGE) } else { Ok(()) }
    }

    pub(super) fn act_on_vm(&self, caller: &Account, name: &str, id: VmId) -> Result<(), Rejection> {
        self.authorize(caller, "MANAGE", id)?;
        let refuse = |reason: String| Rejection::new(ACTION, reason);
        let wrong_state = |state: &str| {
            let reason = match name.trim_end_matches("-hard") {
                "terminate" => format!("Could not terminate VM {id}, wrong state {state}."),
                _ => format!("This action is not available for state {state}"),
            };
            refuse(format!("Error performing action \"{name}\": {reason}"))
        };
        if name == "release" {
            return self
                .emulator
                .change(|model| model.oned.release(id))
                .then_some(())
                .ok_or_else(|| wrong_state("other than HOLD"));
        }
        let action = serde_json::from_value(json!(name)).ok().filter(|action| *action != VmAction::Retry);
        let action = action.ok_or_else(|| refuse(format!("Action \"{name}\" is not supported")))?;
        self.emulator.act(id, action).map_err(|refusal| match refusal {
            Refusal::WrongState { state, .. } => wrong_state(state),
            other => refuse(other.to_string()),
        })
    }

    pub(super) fn merge_attributes(&self, caller: &Account, id: VmId, text: &str) -> Result<(), Rejection> {
        self.authorize(caller, "MANAGE", id)?;
        self.emulator
            .change(|model| model.oned.merge_attributes(id, text))
            .map_err(|refusal| Rejection::new(INTERNAL, refusal.to_string()))
    }

    pub(super) fn merge_context(&self, caller: &Account, id: VmId, text: &str) -> Result<(), Rejection> {
        self.authorize(caller, "MANAGE", id)?;
        let template = parse(text)?;
        let vm = self.emulator.vm(id).map_err(|_| no_vm(id))?;
        let given = || template.vectors("CONTEXT").flatten();
        if let Some((name, _)) = given().find(|(name, _)| name.starts_with("ETH0_")) {
            return Err(Rejection::new(
                INTERNAL,
                format!("Unable to update {name}, update NIC to update network context"),
            ));
        }
        let mut known = Attributes::default();
        vm.attributes.iter().chain([(&"NAME".to_owned(), &vm.name)]).for_each(|(key, value)| known.set(key, value));
        let variables = given().map(|(name, value)| (name.clone(), role::expand(value, &known, caller))).collect();
        let refusal =
            || Rejection::new(INTERNAL, format!("configuration cannot be updated in state {}", vm.state_name));
        self.emulator.merge_context(id, variables).then_some(()).ok_or_else(refusal)?;
        let backup_config =
            template.vectors("BACKUP_CONFIG").flatten().map(|(key, value)| (key.clone(), value.clone()));
        self.emulator.change(|model| model.oned.configure_backups(id, backup_config.collect()));
        Ok(())
    }

    pub(super) fn rename_vm(&self, caller: &Account, id: VmId, name: &str) -> Result<(), Rejection> {
        self.authorize(caller, "MANAGE", id)?;
        match defect_of_name(name) {
            Some(defect) => Err(Rejection::new(ACTION, defect)),
            None => self.emulator.rename(id, name).map_err(|_| no_vm(id)),
        }
    }
}

/// `state` is -1 for any but DONE, and -2 for any at all.
pub fn is_in_state(vm: &Vm, state: i32) -> bool {
    state == -2 || (state == -1 && vm.state() != VmState::Done) || vm.phase.on_the_wire().0 == i64::from(state)
}
