//! Decides which of the provider's roles are pools, and so go into slurm.conf.
//!
//! A role is a pool if the cluster file names it, or a VM of it runs our worker agent. Any other role, such as a site's
//! own `login` or `storage`, is left alone.

use std::collections::BTreeSet;
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::cloud::{Listing, Role};
use oneburst_model::{Moment, PoolName, Problem, count};
use oneburst_slurm::{Job, JobState};

use crate::action::Action;
use crate::draft::Draft;
use crate::snapshot::Snapshot;

/// Slurm ends the waiting jobs of a partition that goes, so a role must stay unlisted for this long.
const ABSENCE_LIMIT: Duration = Duration::from_secs(30);

/// Returns the pools for the rest of this plan. Slurm's are changed only on a current listing.
pub(crate) fn choose(snapshot: &Snapshot, config: &Config, draft: &mut Draft, now: Moment) -> BTreeSet<PoolName> {
    let configured = snapshot.pools.clone().unwrap_or_default();
    let Some(cloud) = &snapshot.cloud else { return configured };
    let roles = cloud.roles.iter().filter_map(|(name, role)| Some((name.parse::<PoolName>().ok()?, role)));
    let roles = roles.filter(|(name, _)| !config.is_login(name.as_str()));
    let mut pools: BTreeSet<_> =
        roles.filter(|(name, role)| is_pool(name, role, cloud, snapshot, config)).map(|(name, _)| name).collect();
    if snapshot.current_listing(now).is_none() {
        return &pools | &configured;
    }
    let earlier = std::mem::take(&mut draft.memory.unlisted_pools);
    let makes_roles = cloud.abilities.makes_roles;
    for name in configured.iter().filter(|name| !cloud.roles.contains_key(name.as_str())) {
        let unlisted_at = earlier.get(name).copied().unwrap_or(cloud.read_at);
        draft.memory.unlisted_pools.insert(name.clone(), unlisted_at);
        if cloud.read_at.since(unlisted_at) < ABSENCE_LIMIT || (makes_roles && is_in_use(name, snapshot)) {
            pools.insert(name.clone());
        }
    }
    if snapshot.pools.as_ref() != Some(&pools) {
        let gained = pools.difference(&configured).map(|name| {
            if makes_roles { format!("pool {name} is configured") } else { format!("role {name} is a pool") }
        });
        let lost = configured.difference(&pools).map(|name| {
            if makes_roles {
                format!("pool {name} was removed, and has no VM or job left")
            } else if cloud.roles.contains_key(name.as_str()) {
                format!("role {name} is not in the cluster file, and no VM of it runs the worker agent")
            } else {
                format!("the service no longer has the role {name}")
            }
        });
        let changes: Vec<_> = gained.chain(lost).collect();
        let reason = if changes.is_empty() { "no role is known to be one".to_owned() } else { changes.join("; ") };
        draft.step(Action::SetPools { pools: pools.clone() }, reason);
    }
    pools
}

/// Names each removed pool in whose partition a job waits. Removing it is refused while one does, but a running job may be
/// requeued afterwards.
pub(crate) fn stranded_jobs(snapshot: &Snapshot, config: &Config) -> Vec<Problem> {
    let makes_roles = snapshot.cloud.as_ref().is_some_and(|cloud| cloud.abilities.makes_roles);
    let removed = snapshot.pools.iter().flatten().filter(|pool| makes_roles && !is_named(pool, config));
    let problem = |pool: &PoolName| {
        let waits_there = |job: &&Job| job.state == JobState::Pending && job.request.partitions == [pool.as_str()];
        let mut jobs = snapshot.queue.as_ref()?.jobs.iter().filter(waits_there);
        let first = jobs.next()?.id;
        Some(Problem::new(format!(
            "pool {pool} was removed, and its partition still has {} that cannot start. Move each, as in `scontrol \
             update jobid={first} partition=NAME`, or cancel it",
            count(1 + jobs.count(), "waiting job")
        )))
    };
    removed.filter_map(problem).collect()
}

/// Whether a job or a reservation names the pool's partition, as far as is known.
fn is_in_use(pool: &PoolName, snapshot: &Snapshot) -> bool {
    snapshot.queue.as_ref().is_none_or(|queue| {
        let of_jobs = queue.jobs.iter().flat_map(|job| &job.request.partitions);
        of_jobs.chain(queue.reservations.iter().map(|it| &it.partition)).any(|name| name == pool.as_str())
    })
}

fn is_pool(name: &PoolName, role: &Role, cloud: &Listing, snapshot: &Snapshot, config: &Config) -> bool {
    let has_had_a_node = || {
        let mut tags = snapshot.queue.iter().flat_map(|queue| &queue.nodes).filter_map(|node| node.tag());
        snapshot.shapes.keys().any(|it| it.pool == *name)
            || tags.any(|tag| tag.service == cloud.service && tag.pool == *name)
    };
    let details = || role.vms.iter().map(|vm| cloud.details.get(vm));
    // Unknown is not empty: a pool stays one while a record that could prove it is unread.
    let is_in_doubt = snapshot.pools.as_ref().is_some_and(|pools| pools.contains(name))
        && (snapshot.queue.is_none() || details().any(|detail| detail.is_none()));
    is_named(name, config)
        || is_in_doubt
        || has_had_a_node()
        || snapshot.reports.as_ref().is_some_and(|reports| role.vms.iter().any(|vm| reports.vms.contains_key(vm)))
        || details().flatten().any(|detail| detail.runs_worker_agent)
}

/// The roles that a configuration makes pools of, whatever their VMs run. With no listing, each pool is taken for one.
pub fn pools_named_by(config: &Config, cloud: Option<&Listing>) -> BTreeSet<PoolName> {
    match cloud.filter(|cloud| !cloud.abilities.makes_roles) {
        Some(cloud) => {
            cloud.roles.keys().filter_map(|name| name.parse().ok()).filter(|name| is_named(name, config)).collect()
        }
        None => config.worker_pools().map(|(name, _)| name.clone()).collect(),
    }
}

fn is_named(role: &PoolName, config: &Config) -> bool {
    let mut names = config
        .worker_pools()
        .map(|(name, _)| name)
        .chain(config.partitions.values().flat_map(|partition| &partition.pools));
    names.any(|name| name.as_str().eq_ignore_ascii_case(role.as_str()))
}
