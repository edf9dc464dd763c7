//! How many more VMs and images a user's or a group's quotas allow.

use serde_json::Value as Json;

use crate::xml::{each, number};

/// What a limit is set to where the cloud's default holds. Any other negative number is no limit.
const DEFAULT: f64 = -1.0;

/// What one VM takes of the quotas.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cost {
    pub cpus: f64,
    pub memory_mib: u64,
    pub disk_mib: u64,
    pub pci_devices: u32,
    pub image: Option<u32>,
    /// Once for each NIC.
    pub networks: Vec<u32>,
}

/// One limit: of VMs, or of the network, image or datastore with that id.
#[derive(Clone, Copy, PartialEq)]
struct Quota {
    kind: &'static str,
    id: Option<u32>,
    key: &'static str,
}

#[derive(Clone, Default)]
pub struct Quotas {
    holder: &'static str,
    own: Json,
    defaults: Json,
}

impl Quotas {
    pub(crate) fn read(holder: &'static str, record: &Json, defaults: &Json) -> Self {
        // The rest of a user's record holds its tokens.
        let kinds = ["VM_QUOTA", "NETWORK_QUOTA", "IMAGE_QUOTA", "DATASTORE_QUOTA"];
        let own = kinds.into_iter().map(|key| (key, record[key].clone())).collect();
        Self { holder, own, defaults: defaults.clone() }
    }

    /// How many VMs of that cost there is room for, and which quota says so. `None` if none limits them.
    pub fn room_for(&self, cost: &Cost) -> Option<(u32, String)> {
        let rooms = self.needs(cost).into_iter().filter_map(|(quota, amount)| self.room(quota, amount));
        rooms.min_by_key(|(vms, _)| *vms)
    }

    /// A sentence for each quota that has no room for so many VMs of each cost, all together.
    pub fn exceeded_by(&self, vms: &[(Cost, u32)]) -> Vec<String> {
        let mut totals: Vec<(Quota, f64)> = Vec::new();
        for (cost, count) in vms {
            let mut needs = self.needs(cost);
            needs.dedup();
            for (quota, amount) in needs {
                let amount = amount * f64::from(*count);
                match totals.iter_mut().find(|(known, _)| *known == quota) {
                    Some((_, total)) => *total += amount,
                    None => totals.push((quota, amount)),
                }
            }
        }
        let excess = |(quota, total): (Quota, f64)| match self.room(quota, total)? {
            (0, cause) => Some(format!("{cause}, where the cluster needs {total} more")),
            _ => None,
        };
        totals.into_iter().filter_map(excess).collect()
    }

    /// Whether a parked VM holds some of every quota that allows no more than `vms` VMs of that `cost`.
    pub fn is_held_by_parked(&self, parked: &Cost, cost: &Cost, vms: u32) -> bool {
        let holds = |quota: Quota| {
            let is_taken = |(taken, amount): &(Quota, f64)| *taken == quota && *amount > 0.0;
            !quota.key.starts_with("RUNNING_") && self.needs(parked).iter().any(is_taken)
        };
        let is_tight = |(quota, amount): &(Quota, f64)| self.room(*quota, *amount).is_some_and(|(room, _)| room <= vms);
        self.needs(cost).into_iter().filter(is_tight).all(|(quota, _)| holds(quota))
    }

    /// How much of each quota a running VM of that cost takes.
    fn needs(&self, cost: &Cost) -> Vec<(Quota, f64)> {
        let of_vms = |(key, amount)| (Quota { kind: "VM", id: None, key }, amount);
        let amounts = [1.0, cost.cpus, cost.memory_mib as f64, f64::from(cost.pci_devices)];
        let keys =
            ["VMS", "CPU", "MEMORY", "PCI_DEV", "RUNNING_VMS", "RUNNING_CPU", "RUNNING_MEMORY", "RUNNING_PCI_DEV"];
        let mut needs: Vec<_> = keys.into_iter().zip(amounts.into_iter().cycle()).map(of_vms).collect();
        // On some kinds of datastore a VM's disk does not count here, which shows in that nothing is used.
        if number(&entry(&self.own, "VM", None)["SYSTEM_DISK_SIZE_USED"]) > Some(0.0) {
            needs.push(of_vms(("SYSTEM_DISK_SIZE", cost.disk_mib as f64)));
        }
        for network in &cost.networks {
            let nics = cost.networks.iter().filter(|other| *other == network).count() as f64;
            needs.push((Quota { kind: "NETWORK", id: Some(*network), key: "LEASES" }, nics));
        }
        needs.extend(cost.image.map(|id| (Quota { kind: "IMAGE", id: Some(id), key: "RVMS" }, 1.0)));
        needs
    }

    /// How many more MiB of images there is room for in a datastore. `None` for no limit.
    pub(crate) fn mib_left_in(&self, datastore: u32) -> Option<u64> {
        self.room(Quota { kind: "DATASTORE", id: Some(datastore), key: "SIZE" }, 1.0).map(|(mib, _)| mib.into())
    }

    fn room(&self, Quota { kind, id, key }: Quota, amount: f64) -> Option<(u32, String)> {
        let own = entry(&self.own, kind, id);
        let limit = number(&own[key]).filter(|limit| *limit != DEFAULT);
        let limit: f64 = limit.or_else(|| number(&entry(&self.defaults, kind, id)[key]))?;
        let used: f64 = number(&own[format!("{key}_USED")]).unwrap_or(0.0);
        let object = id.map(|id| format!(" on {} {id}", kind.to_lowercase())).unwrap_or_default();
        let cause = format!("{} has a quota of {limit} for {key}{object}, and uses {used}", self.holder);
        // CPUs come in hundredths, which binary fractions do not hold exactly.
        (limit >= 0.0 && amount > 0.0).then(|| (((limit - used) / amount + 1e-6).max(0.0) as u32, cause))
    }
}

/// The quota of one network, image or datastore, or that of VMs. One for a cluster of hosts holds only once a VM is placed.
fn entry<'a>(quotas: &'a Json, kind: &str, id: Option<u32>) -> &'a Json {
    let is_meant = |it: &&Json| number(&it["ID"]) == id && crate::xml::text(&it["CLUSTER_IDS"]).is_none();
    each(&quotas[format!("{kind}_QUOTA")][kind]).iter().find(is_meant).unwrap_or(&Json::Null)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn room(own: Json, defaults: Json) -> Option<(u32, String)> {
        let cost =
            Cost { cpus: 0.1, memory_mib: 1024, disk_mib: 9000, pci_devices: 0, image: Some(3), networks: vec![5] };
        Quotas::read("the account", &own, &defaults).room_for(&cost)
    }

    fn of_vms(limits: Json) -> Json {
        json!({ "VM_QUOTA": { "VM": limits } })
    }

    #[test]
    fn the_tightest_quota_decides_and_is_named() {
        let mut own = of_vms(json!({ "VMS": "9", "VMS_USED": "2", "RUNNING_CPU": "1", "RUNNING_CPU_USED": "0.7" }));
        assert_eq!(room(own.clone(), json!({})).unwrap().0, 3);
        own["NETWORK_QUOTA"]["NETWORK"] =
            json!([{ "ID": "4", "LEASES": "0" }, { "ID": "5", "LEASES": "4", "LEASES_USED": "6" }]);
        let cause = "the account has a quota of 4 for LEASES on network 5, and uses 6".to_owned();
        assert_eq!(room(own, json!({})), Some((0, cause)));
    }

    #[test]
    fn a_parked_vm_holds_only_the_quotas_that_it_takes_and_none_of_running_resources() {
        let gpu_vm = Cost { cpus: 1.0, pci_devices: 1, ..Cost::default() };
        let cpu_vm = Cost { cpus: 1.0, ..Cost::default() };
        for (key, expected) in [("VMS", [true, true]), ("PCI_DEV", [true, false]), ("RUNNING_CPU", [false, false])] {
            let quotas = Quotas::read("", &of_vms(json!({ key: "0", "CPU": "9" })), &Json::Null);
            assert_eq!(
                [&gpu_vm, &cpu_vm].map(|parked| quotas.is_held_by_parked(parked, &gpu_vm, 0)),
                expected,
                "{key}"
            );
        }
    }

    #[test]
    fn minus_one_is_the_default_and_minus_two_is_no_limit() {
        let defaults = || of_vms(json!({ "MEMORY": "4096" }));
        assert_eq!(room(of_vms(json!({ "MEMORY": "-1", "MEMORY_USED": "1024" })), defaults()).unwrap().0, 3);
        assert_eq!(room(json!({ "VM_QUOTA": "" }), defaults()).unwrap().0, 4);
        assert_eq!(room(of_vms(json!({ "MEMORY": "-2" })), defaults()), None);
    }

    #[test]
    fn a_datastores_quota_is_its_own_or_else_the_default() {
        let quota =
            |size: &str| json!({ "DATASTORE_QUOTA": { "DATASTORE": { "ID": "1", "SIZE": size, "SIZE_USED": "30" } } });
        let left = ["100", "-1", "-2", "10"].map(|size| Quotas::read("", &quota(size), &quota("50")).mib_left_in(1));
        assert_eq!(left, [Some(70), Some(20), None, Some(0)]);
        assert_eq!(Quotas::read("", &quota("100"), &Json::Null).mib_left_in(2), None);
    }

    #[test]
    fn a_quota_that_may_not_apply_is_left_for_oned_to_judge() {
        let limits = json!([{ "CLUSTER_IDS": "100", "VMS": "0" }, { "PCI_DEV": "0", "SYSTEM_DISK_SIZE": "10" }]);
        assert_eq!(room(of_vms(limits), json!({})), None);
    }
}
