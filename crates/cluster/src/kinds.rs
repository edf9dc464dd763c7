//! The kind of cluster that a configuration asks for.

use crate::Config;

/// Whose slurmctld the cluster has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlurmKind {
    /// oneburst's own, on a controller VM. The agent writes its files and keeps it running.
    Managed,
    /// A site's own, on its head node. The agent adds one file to its configuration.
    Attached,
}

/// How the controller gets its VMs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProviderKind {
    /// It scales the roles of its OneFlow service, through OneGate.
    OneFlow,
    /// It asks oned for each VM, in one cloud or in several.
    Direct,
}

impl Config {
    pub fn slurm_kind(&self) -> SlurmKind {
        if self.attach.is_some() { SlurmKind::Attached } else { SlurmKind::Managed }
    }

    pub fn provider(&self) -> ProviderKind {
        if self.clouds.is_empty() { ProviderKind::OneFlow } else { ProviderKind::Direct }
    }
}
