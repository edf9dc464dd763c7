//! Gives each VM a name, and keeps the list of names and addresses that every VM is to have.
//!
//! That list changes in numbered revisions. A new node is opened only once a revision with its name has reached every VM.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use oneburst_appliance::firewall::{Members, Rules};
use oneburst_appliance::guest::infiniband::Subnet;
use oneburst_model::{CONTROLLER_HOST, NodeTag, VmId};
use oneburst_slurm::{Node, NodeName};

use super::Table;
use super::roster::{Host, Member};

pub type Hosts = BTreeMap<NodeName, Ipv4Addr>;

#[derive(Default)]
pub struct Revision {
    /// Zero before the first.
    pub number: u64,
    pub hosts: Hosts,
    /// The addresses that firewalls let in. Empty in a cluster with no firewall.
    pub members: BTreeMap<IpAddr, ()>,
    /// The firewall of workers and login nodes.
    pub rules: Option<Rules>,
}

impl Revision {
    /// Whether a VM with this revision resolves the member's name, and lets it in.
    pub(super) fn includes(&self, member: &Member) -> bool {
        let has_name = member.host.as_ref().is_some_and(|host| self.hosts.get(&host.name) == Some(&host.address));
        has_name && (self.rules.is_none() || member.addresses.iter().all(|address| self.members.contains_key(address)))
    }
}

/// What Slurm has under one name.
pub(super) struct SlurmNode {
    tag: Option<NodeTag>,
    /// `None` for a node that has lost its address on being set down.
    address: Option<Ipv4Addr>,
    slurmd_started: u64,
    /// False for a node that is down or silent. No join waits for such a one.
    answers: bool,
}

impl Table {
    pub fn follow_slurm<'a>(&mut self, nodes: impl Iterator<Item = &'a Node>) {
        let describe = |node: &Node| SlurmNode {
            tag: node.tag(),
            address: node.address.parse().ok().filter(|_| !node.is_abandoned()),
            slurmd_started: node.slurmd_started,
            answers: !node.state.down && (node.state.summoned || !node.state.silent),
        };
        self.nodes = Some(nodes.map(|node| (node.name.clone(), describe(node))).collect());
        self.is_revision_due = true;
        self.note_new_reading();
    }

    /// Whether Slurm's node of that name is this VM's, and has not been taken for dead.
    pub(super) fn has_node(&self, vm: VmId, name: &NodeName) -> bool {
        let node = self.nodes.as_ref().and_then(|nodes| nodes.get(name));
        node.is_some_and(|node| node.address.is_some() && node.tag.as_ref().is_some_and(|tag| tag.vm == vm))
    }

    /// The nodes of VMs that have an address, the latest to register first.
    fn registered_nodes(&self) -> Vec<(VmId, Host)> {
        let mut nodes: Vec<_> = self.nodes.iter().flatten().collect();
        nodes.sort_by_key(|(_, node)| std::cmp::Reverse(node.slurmd_started));
        let registered = |(name, node): (&NodeName, &SlurmNode)| {
            Some((node.tag.as_ref()?.vm, Host { name: name.clone(), address: node.address? }))
        };
        nodes.into_iter().filter_map(registered).collect()
    }

    /// Gives a VM the name that it asks for, or else `<pool>-<vm>`, and takes that name and `address` from any other.
    pub(super) fn claim_name(
        &mut self,
        vm: VmId,
        asked: Option<NodeName>,
        address: Ipv4Addr,
    ) -> Result<NodeName, String> {
        let spare = default_name(vm, &self.roster.members[&vm]);
        let choices = [asked.unwrap_or_else(|| spare.clone()), spare];
        let Some(name) = choices.iter().find(|name| self.is_free_for(vm, name)) else {
            return Err(format!("the node names {} and {} both belong to other machines", choices[0], choices[1]));
        };
        for (id, member) in &mut self.roster.members {
            if *id == vm {
                member.host = Some(Host { name: name.clone(), address });
            } else if member.host.take_if(|host| host.address == address).is_some() {
                // The controller's firewall shuts a fenced VM's address out until the next turn.
                self.news.reports |= member.is_fenced;
            }
        }
        self.is_revision_due = true;
        Ok(name.clone())
    }

    /// Whether another listed VM has the name, and shows signs that the listing is out of date: it is silent, or
    /// `asker` has its address.
    pub(super) fn holder_may_have_ended(&self, name: &NodeName, asker: VmId, address: Ipv4Addr) -> bool {
        self.roster.members.iter().any(|(vm, member)| {
            let host = member.host.as_ref().filter(|host| host.name == *name && *vm != asker);
            host.is_some_and(|host| host.address == address || !self.is_heard(*vm))
        })
    }

    /// The name of a VM that has ended is free, even while Slurm still has its node.
    fn is_free_for(&self, vm: VmId, name: &NodeName) -> bool {
        let has_name = |member: &Member| member.host.as_ref().is_some_and(|host| host.name == *name);
        let is_claimed = self.roster.members.iter().any(|(id, member)| *id != vm && has_name(member));
        let is_replaceable =
            |tag: &NodeTag| Some(tag.service) == self.service() && (tag.vm == vm || !self.is_member(tag.vm));
        let node = self.nodes.as_ref().and_then(|nodes| nodes.get(name));
        name.as_str() != CONTROLLER_HOST
            && !is_claimed
            && node.is_none_or(|node| node.tag.as_ref().is_some_and(is_replaceable))
    }

    /// The table as a revision with no number yet. `None` while a part is unknown, since VMs would drop what it lacks.
    pub fn draft_revision(&mut self) -> Option<Revision> {
        self.service()?;
        self.nodes.as_ref()?;
        let policy = self.policy.clone()?;
        let hosts = self.settle_hosts();
        let mut members = Members::new();
        if policy.other_vms.is_some() {
            members = &self.addresses(policy.infiniband) | &policy.fixed_members;
        }
        let members = members.into_iter().map(|address| (address, ())).collect();
        Some(Revision { number: 0, hosts, members, rules: policy.other_vms })
    }

    /// Adds to the names that VMs have claimed those of VMs that have not connected. A member keeps its name from then
    /// on, since a slurmctld that has crashed forgets live nodes for a moment.
    fn settle_hosts(&mut self) -> Hosts {
        let claimed = self.roster.members.values().filter_map(|member| member.host.clone());
        let mut hosts: Hosts = claimed.map(|host| (host.name, host.address)).collect();
        let mut addresses: BTreeSet<_> = hosts.values().copied().collect();
        let inherited =
            self.roster.members.iter().filter_map(|(vm, member)| Some((*vm, self.guess_host(*vm, member)?)));
        let candidates: Vec<_> = self.registered_nodes().into_iter().chain(inherited).collect();
        for (vm, host) in candidates {
            let member = self.roster.members.get_mut(&vm);
            let has_host = member.as_ref().is_some_and(|member| member.host.is_some());
            if has_host || hosts.contains_key(&host.name) || !addresses.insert(host.address) {
                continue;
            }
            hosts.insert(host.name.clone(), host.address);
            if let Some(member) = member {
                member.host = Some(host);
            }
        }
        hosts
    }

    /// The name and address of a VM with an earlier release's agent and no node, such as a login node.
    fn guess_host(&self, vm: VmId, member: &Member) -> Option<Host> {
        if !member.is_inherited || member.host.is_some() {
            return None;
        }
        let mut leases = member.addresses.iter().filter_map(|lease| match lease {
            IpAddr::V4(lease) => Some(*lease),
            IpAddr::V6(_) => None,
        });
        let named_lease = leases.clone().find(|lease| self.earlier_hosts.values().any(|known| known == lease));
        let address = self.exports.get(&vm).copied().or(named_lease).or_else(|| leases.next())?;
        let earlier_name = self.earlier_hosts.iter().find(|(_, known)| **known == address);
        Some(Host { name: earlier_name.map_or_else(|| default_name(vm, member), |(name, _)| name.clone()), address })
    }

    /// Every address of the VMs that are in the cluster now. One that is parked or off keeps its name but is left out,
    /// since DHCP may give its address to another machine.
    pub fn addresses(&self, infiniband: Option<Subnet>) -> Members {
        let nodes = self.registered_nodes();
        let with_node: BTreeSet<_> = nodes.iter().map(|(vm, _)| *vm).collect();
        let mut main: Vec<_> = nodes.iter().map(|(_, host)| host.address).collect();
        let mut addresses = Members::new();
        for (vm, member) in &self.roster.members {
            let is_out = member.is_parked || member.is_off || member.is_fenced;
            if is_out && !with_node.contains(vm) && !self.is_heard(*vm) {
                continue;
            }
            let address = member.host.as_ref().map(|host| host.address).or(self.exports.get(vm).copied());
            main.extend(address);
            // On a DHCP network the cloud's leases are not the guest's addresses.
            if !member.is_inherited || address.is_none_or(|address| member.addresses.contains(&address.into())) {
                addresses.extend(&member.addresses);
            }
        }
        for address in main {
            addresses.insert(address.into());
            addresses.extend(infiniband.map(|subnet| IpAddr::V4(subnet.host_for(address))));
        }
        addresses
    }

    /// Has the draft sent to every VM, and says so, unless it is the same as the last revision.
    pub fn begin_revision(&mut self, draft: Revision) -> bool {
        let latest = &self.latest;
        let is_same = latest.hosts == draft.hosts && latest.members == draft.members && latest.rules == draft.rules;
        if is_same && latest.number > 0 {
            return false;
        }
        self.latest = Arc::new(Revision { number: latest.number + 1, ..draft });
        self.wake_all();
        true
    }

    /// The VMs that could run a job or a login, and lack the latest revision.
    pub fn awaited(&self) -> impl Iterator<Item = VmId> {
        let node_answers = |member: &Member| {
            let node = member.host.as_ref().and_then(|host| self.nodes.as_ref()?.get(&host.name));
            node.is_some_and(|node| node.answers)
        };
        let is_awaited = move |vm: VmId, member: &Member| {
            self.acknowledged_revision(vm) < self.latest.number
                && !self.lagging.contains(&vm)
                && !member.is_parked
                && (self.is_heard(vm) || node_answers(member))
        };
        self.roster.members.iter().filter(move |(vm, member)| is_awaited(**vm, member)).map(|(vm, _)| *vm)
    }

    /// Takes the latest revision for having reached every VM, and returns those that it has not.
    pub fn finish_revision(&mut self) -> Vec<VmId> {
        let late: Vec<_> = self.awaited().collect();
        self.lagging.extend(&late);
        self.everywhere = Arc::clone(&self.latest);
        for vm in self.callers.keys().copied().collect::<Vec<_>>() {
            self.review_opening(vm);
        }
        late
    }

    /// Whether no further VM is expected to connect.
    pub fn have_all_connected(&self) -> bool {
        self.roster.members.iter().all(|(vm, member)| member.is_parked || member.is_inherited || self.is_heard(*vm))
    }
}

fn default_name(vm: VmId, member: &Member) -> NodeName {
    member.pool.node_name(vm).parse().expect("a host name can name a node")
}
