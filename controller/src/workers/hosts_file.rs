//! The file in which the controller's own host keeps the VMs' names.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oneburst_appliance::guest::system;
use oneburst_appliance::host;
use oneburst_cluster::Config;
use oneburst_model::program;

use super::table::Hosts;

/// A worker that joins waits for `after_write`, so that the site's nodes have its name by its first job.
const AFTER_WRITE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct HostsFile {
    /// `None` on a site's head node, unless the site names a file.
    path: Option<PathBuf>,
    after_write: Option<PathBuf>,
    /// Whether `after_write` has succeeded with the file as it is.
    is_distributed: AtomicBool,
}

impl HostsFile {
    pub fn new(config: &Config) -> Self {
        let (path, after_write) = match &config.attach {
            Some(attach) => (attach.hosts_file.clone(), attach.after_write.clone()),
            None => (Some(host::HOSTS.into()), None),
        };
        Self { path, after_write, is_distributed: AtomicBool::new(false) }
    }

    /// The names that an earlier run of the agent has left in the file.
    pub(super) fn read(&self) -> Hosts {
        let nodes = self.path.as_deref().map(host::nodes).unwrap_or_default();
        nodes.into_iter().filter_map(|(address, name)| Some((name.parse().ok()?, address))).collect()
    }

    pub(super) async fn write(&self, hosts: &Hosts) -> anyhow::Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        if host::set_nodes(path, hosts.iter().map(|(name, address)| (*address, name.as_str())))? {
            self.is_distributed.store(false, Ordering::SeqCst);
        }
        if let Some(after_write) = &self.after_write
            && !self.is_distributed.load(Ordering::SeqCst)
        {
            let doing = format!("run {} for {}", after_write.display(), path.display());
            system::run(&doing, program::command(after_write).arg(path), AFTER_WRITE_TIMEOUT).await?;
            self.is_distributed.store(true, Ordering::SeqCst);
        }
        Ok(())
    }

    /// Takes every name of oneburst's out of the file.
    pub async fn clear(&self) -> anyhow::Result<()> {
        self.write(&Hosts::new()).await
    }
}
