//! Where the controller's own host keeps the nodes' names.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oneburst_appliance::guest::system;
use oneburst_appliance::host;
use oneburst_cluster::Config;

use super::{Hosts, write_hosts};
use crate::Result;

/// A worker that joins waits for this, so that the site's nodes have its name by its first job.
const AFTER_WRITE_LIMIT: Duration = Duration::from_secs(20);

pub struct OwnCopy {
    /// `None` on a site's head node, unless the site names a file.
    file: Option<PathBuf>,
    after_write: Option<PathBuf>,
    /// Whether `after_write` has yet to succeed with the file as it is.
    is_owed: AtomicBool,
}

impl OwnCopy {
    pub fn new(config: &Config) -> Self {
        let (file, after_write) = match &config.attach {
            Some(attach) => (attach.hosts_file.clone(), attach.after_write.clone()),
            None => (Some(host::HOSTS.into()), None),
        };
        Self { file, after_write, is_owed: AtomicBool::new(true) }
    }

    pub(super) async fn write(&self, hosts: &Hosts) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        self.is_owed.fetch_or(write_hosts(file, hosts)?, Ordering::SeqCst);
        if let Some(program) = self.after_write.as_ref().filter(|_| self.is_owed.load(Ordering::SeqCst)) {
            let doing = format!("run {} for {}", program.display(), file.display());
            system::run(&doing, oneburst_model::program::command(program).arg(file), AFTER_WRITE_LIMIT).await?;
            self.is_owed.store(false, Ordering::SeqCst);
        }
        Ok(())
    }

    /// Takes every name of oneburst's out of the file.
    pub async fn clear(&self) -> Result<()> {
        self.write(&Hosts::new()).await
    }
}
