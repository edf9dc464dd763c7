//! Which silent workers the controller cannot reach, and what other VMs, their witnesses, say of them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use oneburst_model::{Moment, VmId};
use oneburst_planner::{Testimony, Unreachable};
use oneburst_slurm::WORKER_PORT;

use super::Table;
use super::roster::Member;

const WITNESSES_FOR_EACH_WORKER: usize = 3;
/// Limit on the workers that one VM probes, since each probe takes a file descriptor.
const WORKERS_FOR_EACH_WITNESS: usize = 16;

/// A silent worker that the latest probe has not reached.
pub(super) struct Suspect {
    address: Ipv4Addr,
    since: Moment,
    probed_at: Moment,
    witnesses: Vec<VmId>,
}

impl Table {
    /// The silent workers that should be running, and slurmd's port. `None` if a round of probes could change nothing.
    pub fn workers_to_probe(&self) -> Option<(Vec<(VmId, Ipv4Addr)>, u16)> {
        let cluster = self.cluster.as_ref()?;
        let members = self.roster.members.iter();
        let workers: Vec<_> =
            members.filter_map(|(vm, member)| Some((*vm, self.address_to_probe(*vm, member)?))).collect();
        let port = cluster.site_slurm.as_ref().map_or(WORKER_PORT, |site| site.slurmd_port);
        (!workers.is_empty() || !self.suspects.is_empty() || !self.witnesses.is_empty()).then_some((workers, port))
    }

    fn address_to_probe(&self, vm: VmId, member: &Member) -> Option<Ipv4Addr> {
        let is_expected = !member.is_parked && !member.is_off && !member.is_fenced;
        if !is_expected || self.is_heard(vm) || self.cluster.as_ref()?.is_login(&member.pool) {
            return None;
        }
        Some(member.host.as_ref()?.address)
    }

    /// Takes the workers that a whole round of probes has not reached.
    pub fn take_probes(&mut self, unanswered: impl Iterator<Item = (VmId, Ipv4Addr)>, began: Moment, now: Moment) {
        let earlier = std::mem::take(&mut self.suspects);
        for (vm, address) in unanswered {
            let member = self.roster.members.get(&vm);
            if member.and_then(|member| self.address_to_probe(vm, member)) == Some(address) {
                let since = earlier.get(&vm).map_or(began, |earlier| earlier.since);
                self.suspects.insert(vm, Suspect { address, since, probed_at: now, witnesses: Vec::new() });
            }
        }
        self.news.reports |= !self.suspects.keys().eq(earlier.keys());
        self.news.probes |= !self.suspects.is_empty();
        self.choose_witnesses();
    }

    /// Those in a worker's own cloud come first, and then the oldest: its firewall lets in only the VMs that it has
    /// heard of.
    fn choose_witnesses(&mut self) {
        let members = &self.roster.members;
        let candidates: Vec<_> =
            members.iter().filter(|(vm, member)| self.is_heard(**vm) && !member.is_parked).collect();
        let mut duties = BTreeMap::<VmId, BTreeSet<Ipv4Addr>>::new();
        for (vm, suspect) in &mut self.suspects {
            let in_cloud =
                |is_own| candidates.iter().filter(move |(_, other)| (other.cloud == members[vm].cloud) == is_own);
            let has_room =
                |witness: &VmId| duties.get(witness).is_none_or(|duty| duty.len() < WORKERS_FOR_EACH_WITNESS);
            let in_order = in_cloud(true).chain(in_cloud(false)).map(|(witness, _)| **witness);
            suspect.witnesses = in_order.filter(has_room).take(WITNESSES_FOR_EACH_WORKER).collect();
            for witness in &suspect.witnesses {
                duties.entry(*witness).or_default().insert(suspect.address);
            }
        }
        let earlier = std::mem::replace(&mut self.witnesses, duties);
        for witness in earlier.keys().chain(self.witnesses.keys()) {
            if earlier.get(witness) != self.witnesses.get(witness) {
                self.wake(*witness);
            }
        }
    }

    pub(super) fn unreachable(&self) -> BTreeMap<VmId, Unreachable> {
        let describe = |suspect: &Suspect| {
            let answers = || suspect.witnesses.iter().filter_map(|witness| self.probe_by(*witness, suspect.address));
            let testimony = match answers().max() {
                Some(true) => Testimony::Reached,
                None if !suspect.witnesses.is_empty() => Testimony::Awaited,
                Some(false) | None => Testimony::NotReached,
            };
            Unreachable { since: suspect.since, probed_at: suspect.probed_at, testimony }
        };
        self.suspects.iter().map(|(vm, suspect)| (*vm, describe(suspect))).collect()
    }
}
