//! A pool's share in one cloud.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{CloudName, Feature, NameError, PoolName, node_features};

/// The VMs that a pool has in one cloud. Each fails, backs off and may be shaped by itself.
///
/// It is written `worker@home`, or `worker` where there is no cloud to tell apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Subpool {
    pub pool: PoolName,
    pub cloud: Option<CloudName>,
}

impl Subpool {
    /// The features of the subpool's nodes and placeholders. `own` are those that the pool's settings give.
    pub fn features(&self, own: &[Feature]) -> Vec<String> {
        node_features(&self.pool, own).into_iter().chain(self.cloud.iter().map(CloudName::to_string)).collect()
    }

    /// As a message names it: `pool worker`, or `pool worker in cloud home`.
    pub fn in_words(&self) -> String {
        format!("pool {}{}", self.pool, self.cloud.as_ref().map(|it| format!(" in cloud {it}")).unwrap_or_default())
    }
}

impl From<PoolName> for Subpool {
    fn from(pool: PoolName) -> Self {
        Self { pool, cloud: None }
    }
}

impl fmt::Display for Subpool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.pool)?;
        self.cloud.iter().try_for_each(|cloud| write!(f, "@{cloud}"))
    }
}

impl FromStr for Subpool {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let (pool, cloud) = text.split_once('@').map_or((text, None), |(pool, cloud)| (pool, Some(cloud)));
        Ok(Self { pool: pool.parse()?, cloud: cloud.map(str::parse).transpose()? })
    }
}

impl TryFrom<String> for Subpool {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        text.parse()
    }
}

impl From<Subpool> for String {
    fn from(subpool: Subpool) -> Self {
        subpool.to_string()
    }
}
