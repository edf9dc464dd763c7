//! What kind of controller this host is. That is fixed when the cluster is deployed or attached.
//!
//! A [`Config`](oneburst_cluster::Config) only asks for a kind, and the check of a new one refuses any that differs.

use std::path::Path;

use oneburst_appliance::ATTACHED_DIR;
pub use oneburst_cluster::{ProviderKind, SlurmKind};
use oneburst_cluster::{has_attach_table, read_if_present};
use oneburst_model::persistent_state::DISKS_VARIABLE;
use oneburst_onegate::Context;
use oneburst_opennebula::direct::Deployment;

use crate::config::Setup;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    pub slurm: SlurmKind,
    pub provider: ProviderKind,
    /// Whether the state and `/home` are on disks that outlive the controller's VM.
    pub has_data_disks: bool,
    /// Whether those disks are under a mirror in this boot, so that the controller can have a standby or be one.
    pub is_mirrored: bool,
}

impl Mode {
    /// `context` is this host's, which `deploy` or `attach` has made.
    pub fn resolve(context: &Context) -> Self {
        let has = |variable| context.get(variable).is_some();
        Self {
            slurm: slurm_kind(),
            provider: if has(Deployment::VARIABLE) { ProviderKind::Direct } else { ProviderKind::OneFlow },
            has_data_disks: has(DISKS_VARIABLE),
            is_mirrored: crate::standby::is_mirrored(context),
        }
    }

    /// Whether the host is a VM of oneburst's. On a site's head node the agent changes nothing but its own files.
    pub fn owns_host(self) -> bool {
        self.slurm == SlurmKind::Managed
    }
}

/// [`Mode::slurm`], for a command that cannot read the context: one that any user runs, or `attach` itself.
pub fn slurm_kind() -> SlurmKind {
    if Path::new(ATTACHED_DIR).exists() { SlurmKind::Attached } else { SlurmKind::Managed }
}

/// Whether this host is a site's head node, also before `oneburst attach` has run.
pub fn is_head_node() -> bool {
    let local_file = || read_if_present(&Setup::local_file()).ok().flatten();
    slurm_kind() == SlurmKind::Attached || local_file().is_some_and(|text| has_attach_table(&text))
}

/// Keeps the agent from starting on a site's head node before `attach`, where it would take the host's Slurm over.
pub fn ensure_attached_if_configured() -> anyhow::Result<()> {
    let awaits_attach = slurm_kind() == SlurmKind::Managed && is_head_node();
    anyhow::ensure!(!awaits_attach, "this host is not attached yet: run `oneburst attach`");
    Ok(())
}
