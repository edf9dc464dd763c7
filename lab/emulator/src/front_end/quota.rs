//! Quotas of users and groups, on the VMs that are made by XML-RPC.

use std::collections::BTreeMap;

use oneburst_model::VmState;
use serde_json::{Value as Json, json};

use super::codes::{AUTHORIZATION, INTERNAL, not_authorized};
use super::{Account, FrontEnd, Rejection};
use crate::model::Attributes;

/// The limit that stands for the default. Any other negative one is none.
const DEFAULT: f64 = -1.0;
const RUNNING: &str = "RUNNING_";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    User(u32),
    Group(u32),
    /// Every user who has no limit of their own.
    Default,
}

/// `VM`, `NETWORK` or `IMAGE`; the id of that network or image; and a key such as `CPU`.
type Quota = (String, Option<String>, String);
pub type Amounts = BTreeMap<Quota, f64>;
pub type Limits = BTreeMap<Holder, Amounts>;

/// What a VM of this template takes.
pub fn cost_of(vm: &Attributes) -> Amounts {
    let number = |text: Option<&str>| text.and_then(|text| text.parse().ok()).unwrap_or(0.0);
    let sizes = [
        ("VMS", 1.0),
        ("CPU", number(vm.text("CPU"))),
        ("MEMORY", number(vm.text("MEMORY"))),
        ("PCI_DEV", vm.vectors("PCI").count() as f64),
    ];
    let disks = vm.vectors("DISK").map(|disk| number(disk.get("SIZE").map(String::as_str))).sum();
    let keys =
        sizes.into_iter().flat_map(|(key, amount)| [(key.to_owned(), amount), (format!("{RUNNING}{key}"), amount)]);
    let mut cost: Amounts = keys
        .chain([("SYSTEM_DISK_SIZE".into(), disks)])
        .map(|(key, amount)| (("VM".into(), None, key), amount))
        .collect();
    for (device, kind, key) in [("NIC", "NETWORK", "LEASES"), ("DISK", "IMAGE", "RVMS")] {
        for id in vm.vectors(device).filter_map(|vector| vector.get(&format!("{kind}_ID"))) {
            *cost.entry((kind.into(), Some(id.clone()), key.into())).or_default() += 1.0;
        }
    }
    cost
}

impl FrontEnd {
    /// As the administrator's `oneuser quota` does.
    pub fn set_user_quotas(&self, user: u32, text: &str) -> Result<(), Rejection> {
        self.set_quotas(&Account::new(0, "oneadmin", ""), Holder::User(user), text)
    }

    pub(super) fn set_quotas(&self, caller: &Account, holder: Holder, text: &str) -> Result<(), Rejection> {
        if !caller.is_administrator() {
            return Err(not_authorized(caller, "ADMIN USER"));
        }
        let template = Attributes::parse(text).ok_or_else(|| Rejection::new(INTERNAL, "Parse error."))?;
        let mut records = self.records();
        for (kind, fields) in ["VM", "NETWORK", "IMAGE"]
            .into_iter()
            .flat_map(|kind| template.vectors(kind).map(move |vector| (kind, vector)))
        {
            let limits = fields.iter().filter(|(key, _)| *key != "ID");
            let limit = |(key, value): (&String, &String)| {
                Some(((kind.into(), fields.get("ID").cloned(), key.clone()), value.parse().ok()?))
            };
            records.limits.entry(holder).or_default().extend(limits.filter_map(limit));
        }
        Ok(())
    }

    fn used_by(&self, holder: Holder) -> Amounts {
        let records = self.records();
        let mut used = Amounts::new();
        let holds = |owner: &Account| [Holder::User(owner.id), Holder::Group(owner.group().0)].contains(&holder);
        for (id, made) in records.vms.iter().filter(|(_, made)| holds(&made.owner)) {
            let Some(state) = self
                .emulator
                .read(|model| model.oned.vm(*id).ok().map(|vm| vm.state()))
                .filter(|state| *state != VmState::Done)
            else {
                continue;
            };
            let runs = !matches!(state, VmState::PoweredOff | VmState::Parked);
            for (quota, amount) in made.cost.iter().filter(|((_, _, key), _)| runs || !key.starts_with(RUNNING)) {
                *used.entry(quota.clone()).or_default() += amount;
            }
        }
        used
    }

    fn limits_of(&self, holder: Holder) -> Amounts {
        self.records().limits.get(&holder).cloned().unwrap_or_default()
    }

    pub(super) fn check_quotas(&self, owner: &Account, cost: &Amounts) -> Result<(), Rejection> {
        let group = owner.group().0;
        let holders = [
            (Holder::User(owner.id), "user", owner.id, self.limits_of(Holder::Default)),
            (Holder::Group(group), "group", group, Amounts::new()),
        ];
        for (holder, who, id, mut limits) in holders {
            limits.extend(self.limits_of(holder).into_iter().filter(|(_, limit)| *limit != DEFAULT));
            limits.retain(|quota, limit| *limit >= 0.0 && cost.get(quota) > Some(&0.0));
            let used = if limits.is_empty() { Amounts::new() } else { self.used_by(holder) };
            if let Some(((kind, object, key), limit)) =
                limits.iter().find(|(resource, limit)| used.get(resource).unwrap_or(&0.0) + cost[resource] > **limit)
            {
                let object = object.as_ref().map(|id| format!(" with ID: {id}")).unwrap_or_default();
                let reason = format!(
                    "User [{}] : {who} [{id}] limit of {limit} reached for {key} quota in {kind}{object}.",
                    owner.id
                );
                return Err(Rejection::new(AUTHORIZATION, reason));
            }
        }
        Ok(())
    }

    /// The part of a user's or a group's record that has its quotas.
    pub(super) fn quotas_of(&self, holder: Holder) -> Json {
        let mut record = to_record(&self.limits_of(holder), &self.used_by(holder));
        if let Holder::User(_) = holder {
            record["DEFAULT_USER_QUOTAS"] = to_record(&self.limits_of(Holder::Default), &Amounts::new());
        }
        record
    }
}

fn to_record(limits: &Amounts, used: &Amounts) -> Json {
    let mut entries = BTreeMap::new();
    for quota @ (kind, id, key) in limits.keys().chain(used.keys()) {
        let entry =
            entries.entry((kind, id)).or_insert_with(|| id.iter().map(|id| ("ID", id.as_str())).collect::<Json>());
        entry[key] = json!(limits.get(quota).unwrap_or(&DEFAULT).to_string());
        entry[format!("{key}_USED")] = json!(used.get(quota).unwrap_or(&0.0).to_string());
    }
    let of_kind = |wanted: &str| {
        let all = entries.iter().filter(|((kind, _), _)| *kind == wanted).map(|(_, entry)| entry.clone());
        (format!("{wanted}_QUOTA"), json!({ wanted: all.collect::<Json>() }))
    };
    ["VM", "NETWORK", "IMAGE"].into_iter().map(of_kind).collect()
}
