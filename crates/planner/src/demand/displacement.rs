//! A job that a pool could run, but for the VMs that hold the places of its `max` in clouds of no use to that job.

use std::collections::BTreeSet;

use oneburst_model::{Moment, VmId};

use super::Demand;
use super::node_group::{Pick, Source};
use super::route::room_at_max;
use crate::memory::Memory;
use crate::view::{Phase, PoolView, View, Worker};

#[derive(Clone)]
pub(crate) struct Displacement {
    pub pool: usize,
    /// The subpools that the job would get its VMs from.
    subpools: BTreeSet<usize>,
    /// How many VMs of the pool's other subpools must go.
    vms: usize,
}

impl Displacement {
    /// `picks` are what the job would get if its pools had no VM yet.
    pub(super) fn of(view: &View, picks: &[Pick]) -> Option<Self> {
        let new = || picks.iter().filter(|pick| pick.source == Source::New);
        new().map(|pick| pick.pool).collect::<BTreeSet<_>>().into_iter().find_map(|index| {
            let pool = &view.pools[index];
            let own: Vec<_> = new().filter(|pick| pick.pool == index).map(|pick| pick.subpool).collect();
            let subpools: BTreeSet<_> = own.iter().copied().collect();
            let usable = pool.workers.iter().filter(|worker| worker.phase == Phase::Usable);
            let (useful, others): (Vec<_>, Vec<_>) = usable.partition(|worker| is_in(worker, &subpools));
            let vms = own.len().saturating_sub(useful.len() + room_at_max(pool) as usize);
            (1..=others.len()).contains(&vms).then_some(Self { pool: index, subpools, vms })
        })
    }

    /// The idle VMs that are to go now, whatever the pool's `min`. There are none until that would let the job start.
    pub fn vms_to_end(&self, pool: &PoolView, demand: &Demand, memory: &Memory, now: Moment) -> Vec<VmId> {
        let is_spare = |worker: &&Worker| {
            worker.is_idle() && !worker.is_held && !is_in(worker, &self.subpools) && !demand.needed.contains(&worker.id)
        };
        let mut spare: Vec<_> = pool.workers.iter().filter(is_spare).collect();
        spare.sort_by_key(|worker| worker.mark.is_none());
        let can_grow = self.subpools.iter().all(|subpool| pool.subpools[*subpool].on_offer(memory, now) > 0);
        let chosen = spare.get(..self.vms).filter(|_| can_grow).unwrap_or_default();
        chosen.iter().map(|worker| worker.id).collect()
    }
}

fn is_in(worker: &Worker, subpools: &BTreeSet<usize>) -> bool {
    worker.subpool.is_some_and(|subpool| subpools.contains(&subpool))
}
