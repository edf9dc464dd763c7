//! What ties a Slurm node to its VM.

use std::fmt;

use oneburst_cluster::PoolName;
use oneburst_onegate::{ServiceId, VmId};
use oneburst_slurm::Node;
use serde::{Deserialize, Serialize};

/// Kept in the node's `Extra`, the one field that a worker can set as it registers and that survives a restart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeTag {
    pub service: ServiceId,
    pub vm: VmId,
    pub pool: PoolName,
}

impl NodeTag {
    pub fn of(node: &Node) -> Option<Self> {
        let mut parts = node.extra.strip_prefix("oneburst/")?.splitn(3, '/');
        Some(Self {
            service: parts.next()?.parse().ok()?,
            vm: parts.next()?.parse().ok()?,
            pool: parts.next()?.parse().ok()?,
        })
    }
}

impl fmt::Display for NodeTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "oneburst/{}/{}/{}", self.service, self.vm, self.pool)
    }
}
