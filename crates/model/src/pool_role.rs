//! What a pool's VMs are for.

use serde::{Deserialize, Serialize};

/// Every pool's VMs are made, watched and replaced alike. The role says what they do in between.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PoolRole {
    /// They run slurmd, and are Slurm's nodes.
    #[default]
    Compute,
    /// Users log in to them. They run no slurmd, and are in no partition.
    Login,
}
