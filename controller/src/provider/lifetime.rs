//! When a cloud made and ended a VM. The usage record asks that for the times in which the agent could not look.

use std::collections::BTreeMap;

use oneburst_model::{CloudName, Time, VmId};
use serde::{Deserialize, Serialize};

/// A worker, as its cloud knows it even after it has ended.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CloudVm {
    /// Its number in the cluster.
    pub number: VmId,
    pub cloud: CloudName,
    /// The cloud's own id for it.
    pub id: VmId,
}

/// By the cloud's clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lifetime {
    pub made_at: Time,
    pub ended_at: Option<Time>,
}

/// `None` for a VM of which no cloud will ever tell. One whose cloud has not answered this time is left out.
pub type Lifetimes = BTreeMap<CloudVm, Option<Lifetime>>;
