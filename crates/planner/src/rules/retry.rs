//! Ends a pool's back-off when its cause may have been mended: at `oneburst pool retry`, and when its settings change.

use std::sync::Arc;

use oneburst_cluster::Config;
use oneburst_model::cloud::Listing;
use oneburst_model::{Moment, PoolName};

use crate::action::Action;
use crate::draft::Draft;
use crate::memory::{Memory, PoolMemory};
use crate::snapshot::Snapshot;

pub(crate) fn end_back_offs(snapshot: &Snapshot, config: &Config, draft: &mut Draft, now: Moment) {
    if let Some(listing) = &snapshot.cloud {
        follow_vm_settings(listing, &mut draft.memory, now);
    }
    follow_config(config, &mut draft.memory, now);
    for (pool, _) in snapshot.orders.iter().filter(|(_, orders)| orders.retry) {
        for (_, remembered) in draft.memory.pools.iter_mut().filter(|(subpool, _)| subpool.pool == *pool) {
            forget_failures(remembered, now);
        }
        draft.step(Action::EndBackOff { pool: pool.clone() }, "the administrator has asked for that");
    }
}

fn forget_failures(remembered: &mut PoolMemory, now: Moment) {
    remembered.failure = None;
    remembered.retried_at = now;
}

/// Only the provider knows of a change that is not in the cluster file, such as `deploy --image`.
fn follow_vm_settings(listing: &Listing, memory: &mut Memory, now: Moment) {
    for (subpool, remembered) in &mut memory.pools {
        let offer = subpool.cloud.as_ref().and_then(|cloud| listing.clouds.get(cloud)?.offers.get(&subpool.pool));
        let Some(offer) = offer else { continue };
        let earlier = remembered.changed_after.replace(offer.changed_after);
        if earlier.is_some_and(|earlier| earlier != offer.changed_after) {
            if remembered.failure.is_some() {
                remembered.failed_settings_up_to = offer.changed_after;
            }
            forget_failures(remembered, now);
        }
    }
}

fn follow_config(config: &Config, memory: &mut Memory, now: Moment) {
    if memory.config.as_deref() == Some(config) {
        return;
    }
    let Some(earlier) = memory.config.replace(Arc::new(config.clone())) else { return };
    for (subpool, remembered) in &mut memory.pools {
        if bears_on_pool(&earlier, config, &subpool.pool) {
            forget_failures(remembered, now);
        }
    }
}

/// Whether a change is of anything that could keep the pool's VMs from being made, from joining or from running a job.
fn bears_on_pool(old: &Config, new: &Config, name: &PoolName) -> bool {
    let software = |config: &Config| config.software(&config.pool(name.as_str())?.software());
    old.pool(name.as_str()) != new.pool(name.as_str())
        || software(old) != software(new)
        || old.clouds != new.clouds
        || old.inputs != new.inputs
        || old.mounts != new.mounts
        || old.slurm != new.slurm
        || old.firewall != new.firewall
        || old.attach != new.attach
}
