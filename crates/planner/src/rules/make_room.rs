//! Ends parked VMs that hold what is needed for other VMs: a place in their pool's `max`, or a cloud's quota, addresses
//! or hosts. A parked VM only saves a boot, so it never keeps a job, a booking or a `min` waiting.

use std::time::Duration;

use oneburst_model::cloud::{Intake, Placement, is_lack_of_room};
use oneburst_model::{PoolName, VmId};

use super::grow::{Wanted, short_of_min};
use super::terminate::{decide_to_terminate, is_about_to_end};
use crate::demand::{Demand, Wait};
use crate::memory::Memory;
use crate::view::{PoolView, View, Worker};

/// How long the end of parked VMs may take to show in a quota, or in what the scheduler says of a pending VM. VMs differ
/// in size, so only that tells whether more must go.
const TIME_TO_SHOW: Duration = Duration::from_secs(30);
/// A pool that backs off for want of room tries again this soon after some was made.
const RETRY_PAUSE: Duration = Duration::from_secs(10);

/// `wanted` is for each subpool of each pool.
pub(crate) fn end_parked_vms(view: &mut View, demand: &Demand, wanted: &[Vec<Wanted>], memory: &mut Memory) {
    let has_parked_vms = view.pools.iter().any(|pool| !pool.role.parked.is_empty());
    if !has_parked_vms || !matches!(view.cloud.intake, Intake::Open { .. }) {
        return;
    }
    for index in 0..view.pools.len() {
        if view.pools[index].is_scaling() {
            make_room_under_max(&mut view.pools[index], &wanted[index], memory);
            make_room_in_a_cloud(view, index, demand, wanted, memory);
        }
    }
}

/// A subpool's parked VMs that this plan does not wake.
fn spare_vms(pool: &PoolView, wanted: &[Wanted], subpool: usize) -> Vec<VmId> {
    pool.wakeable(subpool).skip(wanted[subpool].wakes as usize).map(|worker| worker.id).collect()
}

fn end(pool: &mut PoolView, vm: VmId, reason: &str, memory: &mut Memory) {
    if let Some(index) = pool.workers.iter().position(|worker| worker.id == vm) {
        decide_to_terminate(pool, index, reason, memory);
    }
}

/// A subpool wakes its own parked VMs first, so those that are left over are in clouds where they are of no use.
fn make_room_under_max(pool: &mut PoolView, wanted: &[Wanted], memory: &mut Memory) {
    let past_max: u32 = wanted.iter().map(|wanted| wanted.past_max).sum();
    let ending = pool.workers.iter().filter(|worker| is_about_to_end(worker, memory)).count();
    let spare: Vec<_> = (0..pool.subpools.len()).rev().flat_map(|subpool| spare_vms(pool, wanted, subpool)).collect();
    for vm in spare.into_iter().take((past_max as usize).saturating_sub(ending)) {
        end(pool, vm, "it is parked, and its place in max is needed for a VM in another cloud", memory);
    }
}

/// What one cloud lacks for a pool.
struct Shortage<'a> {
    vms: u32,
    /// The pools whose parked VMs hold some of it. `None` if any pool's may.
    holders: Option<&'a [PoolName]>,
}

/// Ends other pools' parked VMs in one of this pool's clouds. If that does not help, the next cloud has its turn.
fn make_room_in_a_cloud(view: &mut View, index: usize, demand: &Demand, wanted: &[Vec<Wanted>], memory: &mut Memory) {
    let pool = &view.pools[index];
    let made_at = |subpool: usize| memory.pools.get(&pool.subpools[subpool].name)?.room_made_at;
    let mut subpools: Vec<_> = (0..pool.subpools.len()).collect();
    if subpools.iter().any(|subpool| made_at(*subpool).is_some_and(|at| view.now.since(at) < TIME_TO_SHOW)) {
        return;
    }
    subpools.sort_by_key(|subpool| made_at(*subpool));
    let lacking = lacking_vms(pool, index, demand, &wanted[index]);
    let chosen = subpools.into_iter().find_map(|subpool| {
        let shortage = shortage(view, pool, subpool, lacking, wanted[index][subpool], memory)?;
        let name = &pool.subpools[subpool].name;
        let mut vms = Vec::new();
        for (other_index, other) in view.pools.iter().enumerate() {
            let holds_it = other_index != index && shortage.holders.is_none_or(|pools| pools.contains(other.name));
            let in_the_cloud = other.subpools.iter().position(|other| other.name.cloud == name.cloud);
            if let Some(in_the_cloud) = in_the_cloud.filter(|_| holds_it) {
                let spare = spare_vms(other, &wanted[other_index], in_the_cloud);
                vms.extend(spare.into_iter().map(|vm| (other_index, vm)));
            }
        }
        vms.truncate(shortage.vms as usize);
        (!vms.is_empty()).then(|| (name.clone(), vms))
    });
    let Some((name, vms)) = chosen else { return };
    let reason = format!("it is parked, and its room in the cloud is needed for a VM of pool {}", name.pool);
    for (other_index, vm) in vms {
        end(&mut view.pools[other_index], vm, &reason, memory);
    }
    let remembered = memory.pool(&name);
    remembered.room_made_at = Some(view.now);
    if let Some(failure) = remembered.failure.as_mut().filter(|failure| is_lack_of_room(&failure.cause)) {
        failure.retry_at = failure.retry_at.min(view.now + RETRY_PAUSE);
    }
}

/// How many more VMs the pool would ask for if its clouds gave them. Jobs that another pool serves count for none.
fn lacking_vms(pool: &PoolView, index: usize, demand: &Demand, wanted: &[Wanted]) -> u32 {
    let waits_for_it = |wait: &Wait| matches!(wait, Wait::Full { pool, .. } if *pool == index);
    let is_awaited =
        || pool.slots.iter().any(|slot| slot.due) || demand.waits.iter().any(|(_, wait)| waits_for_it(wait));
    let for_jobs = if demand.unmet[index] > 0 && is_awaited() { demand.unmet[index] } else { 0 };
    let planned: u32 = wanted.iter().map(|wanted| wanted.vms + wanted.wakes).sum();
    let for_min = short_of_min(pool).saturating_sub(planned).min(pool.room());
    let for_shape = pool.needs_shape() && pool.shapes().count() == 0 && pool.live() == 0 && planned == 0;
    for_jobs.max(for_min).max(for_shape.into())
}

fn shortage<'a>(
    view: &View,
    pool: &PoolView<'a>,
    index: usize,
    lacking: u32,
    wanted: Wanted,
    memory: &Memory,
) -> Option<Shortage<'a>> {
    let subpool = &pool.subpools[index];
    let has_no_host =
        |worker: &&Worker| worker.subpool == Some(index) && worker.placement() == Some(Placement::TurnedDown);
    let turned_down = pool.workers.iter().filter(has_no_host).count() as u32;
    let remembered = memory.pools.get(&subpool.name)?;
    if subpool.error.is_some() || (turned_down == 0 && lacking == 0) {
        None
    } else if turned_down > 0 {
        Some(Shortage { vms: turned_down, holders: None })
    } else if let Some(failure) = remembered.failure.as_ref().filter(|failure| view.now < failure.retry_at) {
        let is_news = Some(failure.at) > remembered.room_made_at;
        (is_news && is_lack_of_room(&failure.cause)).then_some(Shortage { vms: lacking, holders: None })
    } else {
        let allowance = subpool.allowance?;
        let vms = (lacking + wanted.vms).saturating_sub(allowance.vms);
        Some(Shortage { vms, holders: Some(&allowance.shared_with) })
    }
}
