//! What one plan hands to the next. All of it is safe to lose: that only restarts timers and back-offs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use oneburst_cluster::PoolName;
use oneburst_onegate::VmId;
use oneburst_slurm::JobId;
use serde::{Deserialize, Serialize};

use crate::time::Time;

/// Only `pools` and `request` are stored. Timers start again with the agent, which has not been watching.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub(super) pools: BTreeMap<PoolName, PoolMemory>,
    /// The scale that has been asked for, and has yet to show in a listing.
    pub(super) request: Option<ScaleRequest>,
    #[serde(skip)]
    pub(super) vms: BTreeMap<VmId, VmMemory>,
    /// When both Slurm and OneGate were last in sight.
    #[serde(skip)]
    pub(super) watched_at: Option<Time>,
    #[serde(skip)]
    pub(super) arrivals: Arrivals,
    /// Since when each job (and array task) has fitted on free nodes without starting.
    #[serde(skip)]
    pub(super) fitting: BTreeMap<(JobId, u32), Time>,
    /// Jobs that Slurm did not start although it had a node: until when they ask for nothing, and Slurm's reason.
    #[serde(skip)]
    pub(super) set_aside: BTreeMap<JobId, (Time, Arc<str>)>,
    /// When each job that Slurm held for want of a node was last released.
    #[serde(skip)]
    pub(super) released: BTreeMap<JobId, Time>,
    /// When to try next to free each job that waits for a deleted node, and the pause before that.
    #[serde(skip)]
    pub(super) stranded: BTreeMap<JobId, (Time, Duration)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct PoolMemory {
    pub asked_at: Time,
    /// A running mean of the time from a new VM to a usable node.
    pub boot_millis: Option<u64>,
    pub failure: Option<Failure>,
    /// Its one VM was booted only to learn its shape.
    pub scouting: bool,
    pub nudged_at: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Failure {
    /// Requests in a row that went wrong.
    pub rounds: u32,
    pub at: Time,
    pub retry_at: Time,
    pub cause: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ScaleRequest {
    pub pool: PoolName,
    pub to: u32,
    pub at: Time,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct VmMemory {
    pub noticed: Time,
    /// It was noticed before it had a node, and has not had a usable one yet.
    pub fresh: bool,
    /// When its present node record was first seen. Older news of the VM says nothing about that node.
    pub node_since: Option<Time>,
    pub slurmd_started: u64,
    pub unusable_since: Option<Time>,
    pub idle_since: Option<Time>,
    /// The time of the first reading that showed it gone.
    pub gone_at: Option<Time>,
    /// Why it is to be terminated.
    pub condemned: Option<Arc<str>>,
    pub terminates: u32,
    pub power_actions: u32,
    /// When OneGate was last asked to do something to it.
    pub acted_at: Option<Time>,
    pub marked_ready_at: Option<Time>,
}

/// Tells a burst of submissions from its end, so that one request can serve it all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Arrivals {
    /// How many jobs wanted new VMs at the last reading.
    pub waiting: u32,
    pub first_at: Time,
    pub last_at: Time,
    pub jobs: u32,
}

impl Memory {
    pub(super) fn pool(&mut self, name: &PoolName) -> &mut PoolMemory {
        self.pools.entry(name.clone()).or_default()
    }

    pub(super) fn vm(&mut self, id: VmId) -> &mut VmMemory {
        self.vms.entry(id).or_default()
    }

    pub(super) fn failure(&self, pool: &PoolName) -> Option<&Failure> {
        self.pools.get(pool)?.failure.as_ref()
    }

    pub(super) fn is_backing_off(&self, pool: &PoolName, now: Time) -> bool {
        self.failure(pool).is_some_and(|failure| now < failure.retry_at)
    }

    /// Deadlines count only time that was watched: no worker can join while Slurm or OneGate is down.
    pub(super) fn skip_unwatched_time(&mut self, now: Time) {
        const LONGEST_TICK: Duration = Duration::from_secs(8);
        let gap = self.watched_at.replace(now).map_or(Duration::ZERO, |then| now.since(then));
        if gap > LONGEST_TICK {
            for since in self.vms.values_mut().filter_map(|vm| vm.unusable_since.as_mut()) {
                *since = (*since + (gap - LONGEST_TICK)).min(now);
            }
        }
    }
}
