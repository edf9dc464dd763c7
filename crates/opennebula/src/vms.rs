//! oned's calls for VMs.

use std::net::{IpAddr, Ipv4Addr};

use oneburst_model::{VmId, VmState};
use oneburst_onegate::plain_message;
use serde_json::Value as Json;

use crate::oned::MERGE;
use crate::xml::{each, number, text};
use crate::{Cloud, Error, Server};

/// The user's own, from the first id to the last, in any state but DONE.
const OWN_LIVE_VMS: (i32, i32, i32, i32) = (-3, -1, -1, -1);
const WHOLE_RECORDS: bool = true;
const NOT_ON_HOLD: bool = false;
const NOT_PERSISTENT: bool = false;

/// A VM as a listing shows it. `id` is the cloud's own.
#[derive(Clone, Debug, PartialEq)]
pub struct Vm {
    pub id: VmId,
    pub name: String,
    pub state: VmState,
    /// See [`VmState::is_in_an_operation`].
    pub is_in_an_operation: bool,
    pub address: Option<IpAddr>,
    /// False in a listing, which leaves attributes out.
    pub ready: bool,
    /// The scheduler's reason for not placing it, or why it failed to boot.
    pub trouble: Option<String>,
    /// Whether a lock keeps its owner from terminating it.
    pub is_locked: bool,
}

/// A VM's whole record. Its context may hold secrets, so it has no `Debug`.
pub struct VmRecord {
    pub vm: Vm,
    tree: Json,
}

impl VmRecord {
    /// The whole record, as [`crate::xml`] reads it.
    pub fn tree(&self) -> &Json {
        &self.tree
    }

    pub fn attribute(&self, key: &str) -> Option<&str> {
        text(&self.tree["USER_TEMPLATE"][key])
    }

    pub fn is_resizing_a_disk(&self) -> bool {
        const DISK_RESIZE: u32 = 62;
        number(&self.tree["LCM_STATE"]) == Some(DISK_RESIZE)
    }

    /// The id of the boot disk's image.
    pub fn image(&self) -> Option<u32> {
        number(&each(&self.tree["TEMPLATE"]["DISK"]).first()?["IMAGE_ID"])
    }

    pub fn context_variable(&self, name: &str) -> Option<&str> {
        text(&self.tree["TEMPLATE"]["CONTEXT"][name])
    }

    /// The address that oned has given its last NIC, which for a controller is on the cluster's network.
    pub fn last_address(&self) -> Option<Ipv4Addr> {
        number(&each(&self.tree["TEMPLATE"]["NIC"]).last().filter(|nic| !is_by_dhcp(nic))?["IP"])
    }

    /// Whether its first NIC gets its address by DHCP, so that oned's lease is not the guest's address.
    pub fn uses_dhcp(&self) -> bool {
        each(&self.tree["TEMPLATE"]["NIC"]).first().is_some_and(is_by_dhcp)
    }
}

fn is_by_dhcp(nic: &Json) -> bool {
    text(&nic["METHOD"]).is_some_and(|method| method.eq_ignore_ascii_case("dhcp"))
}

/// The address of the VM's first NIC. oned does not know one that DHCP gave, so the controller publishes its own.
fn first_address(record: &Json) -> Option<IpAddr> {
    let leased = |nic: &Json| {
        ["IP", "IP6_GLOBAL", "IP6"].into_iter().skip(usize::from(is_by_dhcp(nic))).find_map(|key| number(&nic[key]))
    };
    let published = || text(&record["USER_TEMPLATE"]["ONEBURST_ADDRESSES"])?.split(' ').next()?.parse().ok();
    let nics = each(&record["TEMPLATE"]["NIC"]);
    nics.first().and_then(leased).or_else(published).or_else(|| nics.iter().find_map(leased))
}

impl Cloud {
    fn read_vm(&self, record: &Json) -> Result<Vm, Error> {
        let (Some(id), Some(state), Some(lcm_state)) =
            (number(&record["ID"]), number(&record["STATE"]), number(&record["LCM_STATE"]))
        else {
            return Err(self.garbled(Server::Oned, "a VM has no id or no state"));
        };
        let is_in_an_operation = VmState::is_in_an_operation(state, lcm_state);
        let state = VmState::from_codes(state, lcm_state);
        let attribute = |key| text(&record["USER_TEMPLATE"][key]);
        // Both messages outlast their cause. A quota of the hosts' cluster leaves a VM pending with an error.
        let trouble = match state {
            VmState::Pending => attribute("SCHED_MESSAGE").or_else(|| attribute("ERROR")),
            VmState::BootFailure => attribute("ERROR"),
            _ => None,
        };
        Ok(Vm {
            id,
            name: self.quote(text(&record["NAME"]).unwrap_or_default()),
            state,
            is_in_an_operation,
            address: first_address(record),
            ready: attribute("READY") == Some("YES"),
            trouble: trouble.map(|message| self.quote(&plain_message(message))),
            // Level 3 keeps out only what an administrator does.
            is_locked: matches!(number(&record["LOCK"]["LOCKED"]), Some(1 | 2 | 4)),
        })
    }

    /// All of the user's VMs that are not DONE, in one call. Other people's are left out, even for an administrator.
    pub async fn own_vms(&self) -> Result<Vec<Vm>, Error> {
        let pool = self.tree("list the VMs", "one.vmpool.info", OWN_LIVE_VMS).await?;
        each(&pool["VM"]).iter().map(|record| self.read_vm(record)).collect()
    }

    pub async fn vm(&self, id: VmId) -> Result<Vm, Error> {
        Ok(self.vm_record(id).await?.vm)
    }

    pub async fn vm_record(&self, id: VmId) -> Result<VmRecord, Error> {
        let tree = self.tree("show a VM", "one.vm.info", id.0 as i32).await?;
        Ok(VmRecord { vm: self.read_vm(&tree)?, tree })
    }

    /// The whole records of these VMs, in one call. oned leaves out any that the user may not see.
    pub async fn vm_records(&self, ids: &[VmId]) -> Result<Vec<VmRecord>, Error> {
        let ids = ids.iter().map(VmId::to_string).collect::<Vec<_>>().join(",");
        let pool = self.tree("show VMs", "one.vmpool.infoset", (ids, WHOLE_RECORDS)).await?;
        each(&pool["VM"]).iter().map(|tree| Ok(VmRecord { vm: self.read_vm(tree)?, tree: tree.clone() })).collect()
    }

    /// Makes a VM from a template's text. Each call makes one, whatever its name.
    pub async fn allocate_vm(&self, template: String) -> Result<VmId, Error> {
        self.create("make a VM", "one.vm.allocate", (template, NOT_ON_HOLD)).await.map(VmId)
    }

    /// Makes a VM from a stored template. Each attribute in `extra` replaces all the template's of that name.
    pub async fn instantiate_vm(&self, template: u32, name: &str, extra: String) -> Result<VmId, Error> {
        let params = (template as i32, name, NOT_ON_HOLD, extra, NOT_PERSISTENT);
        self.create("make a VM", "one.template.instantiate", params).await.map(VmId)
    }

    /// `action` is as `onevm` names it, such as `terminate-hard`.
    pub async fn act_on_vm(&self, id: VmId, action: &str) -> Result<(), Error> {
        let words = if action.starts_with("terminate") { "terminate a VM" } else { "act on a VM" };
        self.command(words, "one.vm.action", (action, id.0 as i32)).await
    }

    pub async fn terminate_hard(&self, id: VmId) -> Result<(), Error> {
        self.act_on_vm(id, "terminate-hard").await
    }

    pub async fn grow_disk(&self, id: VmId, disk: u32, size_mib: u64) -> Result<(), Error> {
        self.command("grow a disk", "one.vm.diskresize", (id.0 as i32, disk as i32, size_mib.to_string())).await
    }

    /// Sets some of a VM's attributes, and leaves the others.
    pub async fn merge_attributes(&self, id: VmId, text: String) -> Result<(), Error> {
        self.command("set a VM's attributes", "one.vm.update", (id.0 as i32, text, MERGE)).await
    }

    /// Sets some variables of a VM's context. A guest that runs gets a new CONTEXT disk.
    pub async fn merge_context(&self, id: VmId, variables: &Json) -> Result<(), Error> {
        let text = crate::template_text::render([("CONTEXT", variables)]);
        self.command("change a VM's context", "one.vm.updateconf", (id.0 as i32, text, MERGE)).await
    }
}
