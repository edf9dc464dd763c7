//! Which name has which address, and which VMs have heard of it. Nothing here does I/O or reads a clock.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use oneburst_appliance::firewall::Members;
use oneburst_appliance::guest::infiniband::Subnet;
use oneburst_model::VmId;
use oneburst_slurm::NodeName;

use super::Hosts;

/// How long a worker's own word counts for more than Slurm's, which may still be about the VM before it.
const CLAIM_LIFE: Duration = Duration::from_secs(120);

/// A reading of Slurm that is older than this does not show that a name is free.
const OLDEST_READING: Duration = Duration::from_secs(10);

/// What a whole reading of Slurm says of names.
#[derive(Default)]
pub struct SlurmReading {
    /// The nodes of this cluster's VMs.
    pub workers: Vec<RegisteredNode>,
    /// Every node's name, whoever made it.
    pub names: BTreeSet<NodeName>,
    pub has_bookings: bool,
}

/// A node as Slurm has it.
pub struct RegisteredNode {
    pub name: NodeName,
    pub address: Ipv4Addr,
    pub vm: VmId,
    /// When its slurmd started. Of two nodes with one address, the later has it.
    pub registered: u64,
    /// False for a node that is down or silent. No new worker waits for such a one.
    pub answers: bool,
}

struct Entry {
    address: Ipv4Addr,
    vm: VmId,
    /// When its worker claimed it, until Slurm agrees.
    claimed: Option<Instant>,
    is_in_slurm: bool,
    answers: bool,
}

/// What a VM's greetings have told.
#[derive(Default)]
struct Caller {
    addresses: Members,
    open_connections: usize,
}

#[derive(Default)]
pub struct Table {
    entries: BTreeMap<NodeName, Entry>,
    /// Until Slurm has been read the table is unknown, which is not the same as empty.
    read_at: Option<Instant>,
    names_in_slurm: BTreeSet<NodeName>,
    has_bookings: bool,
    /// The workers that the cloud last listed.
    listed: BTreeSet<VmId>,
    /// The latest revision that each VM has written to its `/etc/hosts`.
    acknowledged: BTreeMap<VmId, u64>,
    /// VMs that were waited for in vain. They are not waited for again before they have been heard from.
    lagging: BTreeSet<VmId>,
    callers: BTreeMap<VmId, Caller>,
}

impl Table {
    pub fn hosts(&self) -> Option<Hosts> {
        self.read_at.map(|_| self.entries.iter().map(|(name, entry)| (name.clone(), entry.address)).collect())
    }

    /// Every address of the VMs that are in the cluster now. A parked VM keeps its name but is left out, since DHCP may
    /// give its address to another machine.
    pub fn members(&self, infiniband: Option<Subnet>) -> Option<Members> {
        self.read_at?;
        let mut members = Members::new();
        for entry in self.entries.values() {
            let caller = self.callers.get(&entry.vm);
            if entry.is_in_slurm || entry.claimed.is_some() || caller.is_some_and(|caller| caller.open_connections > 0)
            {
                members.insert(entry.address.into());
                members.extend(infiniband.map(|subnet| IpAddr::V4(subnet.host_for(entry.address))));
                members.extend(caller.into_iter().flat_map(|caller| &caller.addresses));
            }
        }
        Some(members)
    }

    /// Notes a connection from a VM that has these addresses.
    pub fn connect(&mut self, vm: VmId, addresses: Members) {
        let caller = self.callers.entry(vm).or_default();
        caller.addresses = addresses;
        caller.open_connections += 1;
    }

    pub fn disconnect(&mut self, vm: VmId) {
        self.callers.entry(vm).and_modify(|caller| caller.open_connections -= 1);
    }

    /// Whether a VM can register under this name, and be opened, with no look at Slurm.
    pub fn admits_newcomer(&self, name: &NodeName, vm: VmId, now: Instant) -> bool {
        // A VM that was parked still has its entry.
        let is_unclaimed = self.entries.get(name).is_none_or(|entry| entry.vm == vm && entry.claimed.is_none());
        let is_current = self.read_at.is_some_and(|at| now.duration_since(at) < OLDEST_READING);
        is_current && is_unclaimed && !self.has_bookings && !self.names_in_slurm.contains(name)
    }

    /// Gives a name and an address to a VM, and takes both from any other.
    pub fn claim(&mut self, name: &NodeName, address: Ipv4Addr, vm: VmId, now: Instant) {
        if self
            .entries
            .get(name)
            .is_none_or(|entry| (entry.address, entry.vm) != (address, vm) || !(entry.is_in_slurm || entry.answers))
        {
            self.entries.retain(|_, entry| entry.address != address && entry.vm != vm);
            let entry = Entry { address, vm, claimed: Some(now), is_in_slurm: false, answers: true };
            self.entries.insert(name.clone(), entry);
        }
    }

    /// Takes a whole reading of Slurm's nodes. It has workers that claimed nothing too, as those of release 0.1 do.
    pub fn follow_slurm(&mut self, reading: SlurmReading, now: Instant) {
        let SlurmReading { workers: mut nodes, names, has_bookings } = reading;
        (self.read_at, self.names_in_slurm, self.has_bookings) = (Some(now), names, has_bookings);
        for entry in self.entries.values_mut() {
            entry.claimed = entry.claimed.filter(|at| now.duration_since(*at) < CLAIM_LIFE);
            (entry.is_in_slurm, entry.answers) = (false, entry.claimed.is_some());
        }
        let mut holders: BTreeMap<_, _> = self.entries.iter().map(|(name, it)| (it.address, name.clone())).collect();
        nodes.sort_by_key(|node| std::cmp::Reverse(node.registered));
        for RegisteredNode { name, address, vm, answers, .. } in nodes {
            let rivals = [Some(&name), holders.get(&address)].into_iter().flatten();
            let is_outranked = rivals.filter_map(|rival| self.entries.get(rival)).any(|entry| {
                (entry.address, entry.vm) != (address, vm) && (entry.claimed.is_some() || entry.is_in_slurm)
            });
            if is_outranked {
                continue;
            }
            if let Some(holder) = holders.insert(address, name.clone())
                && self.entries.get(&holder).is_some_and(|entry| entry.address == address)
            {
                self.entries.remove(&holder);
            }
            self.entries.insert(name, Entry { address, vm, claimed: None, is_in_slurm: true, answers });
        }
    }

    /// Takes a whole listing of the workers. A name goes only when Slurm lacks it too: a slurmctld that has crashed
    /// forgets live nodes for a moment.
    pub fn follow_cloud(&mut self, vms: &BTreeSet<VmId>) {
        self.entries.retain(|_, entry| entry.is_in_slurm || entry.claimed.is_some() || vms.contains(&entry.vm));
        let known: BTreeSet<_> = self.entries.values().map(|entry| entry.vm).collect();
        self.acknowledged.retain(|vm, _| known.contains(vm));
        self.lagging.retain(|vm| known.contains(vm));
        self.callers.retain(|vm, caller| known.contains(vm) || caller.open_connections > 0);
        self.listed.clone_from(vms);
    }

    /// Whether every worker has its name, so that no further claim is to be expected. A listing that lacks a VM with a
    /// name is out of date, and may lack others.
    pub fn is_complete(&self) -> bool {
        self.entries.len() == self.listed.len() && self.entries.values().all(|entry| self.listed.contains(&entry.vm))
    }

    pub fn acknowledge(&mut self, vm: VmId, revision: u64) {
        self.acknowledged.insert(vm, revision);
        self.lagging.remove(&vm);
    }

    /// The VMs that could run a job and lack this revision.
    pub fn awaited(&self, revision: u64) -> impl Iterator<Item = VmId> {
        let vms = self.entries.values().filter(|entry| entry.answers).map(|entry| entry.vm);
        vms.filter(move |vm| !self.lagging.contains(vm) && self.acknowledged.get(vm).is_none_or(|has| *has < revision))
    }

    /// Stops waiting for the VMs that lack this revision, and returns them.
    pub fn give_up(&mut self, revision: u64) -> Vec<VmId> {
        let late: Vec<_> = self.awaited(revision).collect();
        self.lagging.extend(&late);
        late
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, host: u8, vm: u32) -> RegisteredNode {
        let (name, address) = (name.parse().unwrap(), Ipv4Addr::new(10, 0, 0, host));
        RegisteredNode { name, address, vm: VmId(vm), registered: vm.into(), answers: true }
    }

    fn reading(workers: Vec<RegisteredNode>) -> SlurmReading {
        SlurmReading { names: workers.iter().map(|node| node.name.clone()).collect(), workers, has_bookings: false }
    }

    fn claim(table: &mut Table, name: &str, host: u8, vm: u32, now: Instant) {
        let node = node(name, host, vm);
        table.claim(&node.name, node.address, node.vm, now);
    }

    fn shown(table: &Table) -> String {
        let hosts = table.hosts().unwrap();
        hosts.iter().map(|(name, address)| format!("{name}={}", address.octets()[3])).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn nothing_is_given_out_before_slurm_has_been_read() {
        let (mut table, now) = (Table::default(), Instant::now());
        claim(&mut table, "a", 1, 1, now);
        assert_eq!(table.hosts(), None);
        table.follow_slurm(reading(vec![node("b", 2, 2)]), now);
        assert_eq!(shown(&table), "a=1 b=2");
    }

    #[test]
    fn the_table_is_complete_when_just_the_listed_vms_have_names() {
        let (mut table, now) = (Table::default(), Instant::now());
        table.follow_cloud(&[VmId(1), VmId(2)].into());
        let after_each_claim = [("a", 1), ("b", 2), ("c", 3)].map(|(name, vm)| {
            claim(&mut table, name, vm, vm.into(), now);
            table.is_complete()
        });
        assert_eq!(after_each_claim, [false, true, false]);
    }

    #[test]
    fn a_successor_takes_a_name_or_an_address_at_once_though_slurm_still_has_the_dead_vm() {
        let (mut table, now) = (Table::default(), Instant::now());
        let dead = || vec![node("a", 1, 1), node("b", 2, 2)];
        table.follow_slurm(reading(dead()), now);
        claim(&mut table, "a", 3, 3, now);
        claim(&mut table, "c", 2, 4, now);
        table.follow_slurm(reading(dead()), now);
        assert_eq!(shown(&table), "a=3 c=2");

        table.follow_slurm(reading(vec![node("a", 3, 3), node("b", 2, 2), node("c", 2, 4)]), now + 2 * CLAIM_LIFE);
        assert_eq!(shown(&table), "a=3 c=2");
    }

    #[test]
    fn a_newcomer_is_admitted_only_under_a_name_that_is_surely_free() {
        let (mut table, now) = (Table::default(), Instant::now());
        let admits = |table: &Table, name: &str, vm, at| table.admits_newcomer(&name.parse().unwrap(), VmId(vm), at);
        assert!(!admits(&table, "c", 3, now), "Slurm has not been read");
        table.follow_slurm(reading(vec![node("a", 1, 1), node("b", 2, 2)]), now);
        table.follow_slurm(reading(vec![node("a", 1, 1)]), now);
        assert!(admits(&table, "c", 3, now) && !admits(&table, "c", 3, now + OLDEST_READING));
        assert!(!admits(&table, "a", 1, now), "it has a record from an earlier boot");
        assert!(admits(&table, "b", 2, now) && !admits(&table, "b", 3, now), "only the parked VM has its name back");
        claim(&mut table, "b", 2, 2, now);
        assert!(!admits(&table, "b", 2, now), "it may have registered since");
        table.follow_slurm(SlurmReading { has_bookings: true, ..reading(Vec::new()) }, now);
        assert!(!admits(&table, "c", 3, now));
    }

    #[test]
    fn a_name_goes_only_when_both_slurm_and_the_cloud_have_lost_it() {
        let (mut table, now) = (Table::default(), Instant::now());
        table.follow_slurm(reading(vec![node("a", 1, 1), node("b", 2, 2), node("c", 3, 3)]), now);
        table.follow_slurm(reading(vec![node("a", 1, 1)]), now);
        table.follow_cloud(&[VmId(2)].into());
        assert_eq!(shown(&table), "a=1 b=2");
    }

    #[test]
    fn a_vm_is_a_member_with_all_its_addresses_until_it_is_parked_and_a_login_node_while_it_is_connected() {
        let (mut table, now) = (Table::default(), Instant::now());
        let members = |table: &Table| {
            let members = table.members(Some("10.9.0.0/24".parse().unwrap())).unwrap();
            members.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ")
        };
        claim(&mut table, "worker", 1, 1, now);
        table.connect(VmId(1), ["fd00::1".parse().unwrap()].into());
        claim(&mut table, "login", 2, 2, now);
        table.connect(VmId(2), Members::new());
        table.follow_slurm(reading(vec![node("worker", 1, 1)]), now + CLAIM_LIFE);
        table.disconnect(VmId(1));
        assert_eq!(members(&table), "10.0.0.1 10.0.0.2 10.9.0.1 10.9.0.2 fd00::1");

        table.follow_slurm(reading(Vec::new()), now + CLAIM_LIFE);
        table.follow_cloud(&[VmId(1), VmId(2)].into());
        assert_eq!((shown(&table).as_str(), members(&table).as_str()), ("login=2 worker=1", "10.0.0.2 10.9.0.2"));
        table.disconnect(VmId(2));
        assert_eq!(members(&table), "");
    }

    #[test]
    fn a_vm_that_does_not_answer_holds_up_one_join_and_not_the_next() {
        let (mut table, now) = (Table::default(), Instant::now());
        let down = RegisteredNode { answers: false, ..node("c", 3, 3) };
        table.follow_slurm(reading(vec![node("a", 1, 1), node("b", 2, 2), down]), now);
        table.acknowledge(VmId(1), 1);
        assert_eq!(table.give_up(1), [VmId(2)]);
        assert_eq!(Vec::from_iter(table.awaited(2)), [VmId(1)]);
        table.acknowledge(VmId(2), 1);
        assert_eq!(Vec::from_iter(table.awaited(2)), [VmId(1), VmId(2)]);
    }

    #[test]
    fn no_address_ever_has_two_names_and_a_fresh_claim_always_stands() {
        let (mut table, mut now, mut random) = (Table::default(), Instant::now(), fastrand::Rng::with_seed(1));
        for vm in 0..2000 {
            let (name, host) = (format!("n{}", random.u8(..6)), random.u8(..6));
            claim(&mut table, &name, host, vm, now);
            let stale = (0..6).map(|number| node(&format!("n{number}"), random.u8(..6), 5000 + number)).collect();
            table.follow_slurm(reading(stale), now);
            let hosts = table.hosts().unwrap();
            assert_eq!(hosts[&name.parse::<NodeName>().unwrap()].octets()[3], host);
            assert_eq!(hosts.values().collect::<BTreeSet<_>>().len(), hosts.len(), "{hosts:?}");
            now += Duration::from_secs(random.u64(..100));
        }
    }
}
