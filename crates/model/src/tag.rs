//! What ties a Slurm node to its VM.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{PoolName, ServiceId, VmId};

/// Kept in the node's `Extra`, the one field that a worker can set as it registers and that survives a restart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeTag {
    pub service: ServiceId,
    pub vm: VmId,
    pub pool: PoolName,
}

impl NodeTag {
    pub fn parse(extra: &str) -> Option<Self> {
        let mut parts = extra.strip_prefix("oneburst/")?.splitn(3, '/');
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
