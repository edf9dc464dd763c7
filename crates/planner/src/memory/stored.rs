//! The part of the memory that outlives the agent, in the form of `state.json`. Its times are the wall clock's, since
//! each run of the agent has a steady clock of its own.

use std::collections::BTreeMap;

use oneburst_model::{Moment, Now, Subpool, Time};
use serde::{Deserialize, Serialize};

use super::{Failure, GrowRequest, Memory, PoolMemory};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredMemory {
    pools: BTreeMap<Subpool, StoredPool>,
    request: Option<StoredRequest>,
    /// The other requests, with a provider that takes several at a time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    further_requests: Vec<StoredRequest>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct StoredPool {
    asked_at: Time,
    boot_millis: Option<u64>,
    failure: Option<StoredFailure>,
    #[serde(rename = "scouting")]
    learning_shape: bool,
    #[serde(rename = "nudged_at")]
    restarted_vm_at: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct StoredFailure {
    rounds: u32,
    at: Time,
    retry_at: Time,
    cause: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct StoredRequest {
    pool: Subpool,
    to: u32,
    at: Time,
}

impl Memory {
    pub fn to_stored(&self, now: Now) -> StoredMemory {
        let time =
            |moment: Moment| if moment == Moment::default() { Time::default() } else { now.wall_time_of(moment) };
        let stored_pool = |pool: &PoolMemory| StoredPool {
            asked_at: time(pool.asked_at),
            boot_millis: pool.boot_millis,
            failure: pool.failure.as_ref().map(|failure| StoredFailure {
                rounds: failure.rounds,
                at: time(failure.at),
                retry_at: time(failure.retry_at),
                cause: failure.cause.clone(),
            }),
            learning_shape: pool.learning_shape,
            restarted_vm_at: time(pool.restarted_vm_at),
        };
        let mut requests = self.pools.iter().filter_map(|(name, pool)| {
            let request = pool.request.as_ref()?;
            Some(StoredRequest { pool: name.clone(), to: request.to, at: time(request.at) })
        });
        StoredMemory {
            pools: self.pools.iter().map(|(name, pool)| (name.clone(), stored_pool(pool))).collect(),
            request: requests.next(),
            further_requests: requests.collect(),
        }
    }

    /// A time that lies ahead, since the wall clock has been set back, counts as now.
    pub fn from_stored(stored: StoredMemory, now: Now) -> Self {
        let moment = |time: Time| match time == Time::default() {
            true => Moment::default(),
            false => now.moment_of(time).min(now.steady),
        };
        let pool_memory = |pool: StoredPool| PoolMemory {
            asked_at: moment(pool.asked_at),
            boot_millis: pool.boot_millis,
            failure: pool.failure.map(|failure| Failure {
                rounds: failure.rounds,
                at: moment(failure.at),
                retry_at: moment(failure.at) + failure.retry_at.since(failure.at),
                cause: failure.cause,
            }),
            learning_shape: pool.learning_shape,
            restarted_vm_at: moment(pool.restarted_vm_at),
            ..PoolMemory::default()
        };
        let pools = stored.pools.into_iter().map(|(name, pool)| (name, pool_memory(pool))).collect();
        let mut memory = Self { pools, ..Self::default() };
        for StoredRequest { pool, to, at } in stored.request.into_iter().chain(stored.further_requests) {
            memory.pool(&pool).request = Some(GrowRequest { to, at: moment(at), answer: None });
        }
        memory
    }
}
