//! The file in which the controller's own host keeps the VMs' names.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use oneburst_appliance::guest::system;
use oneburst_appliance::host;
use oneburst_cluster::Config;
use oneburst_model::program;
use oneburst_slurm::NodeName;

use super::table::Hosts;

/// A worker that joins waits for `after_write`, so that the site's nodes have its name by its first job.
const AFTER_WRITE_TIMEOUT: Duration = Duration::from_secs(20);
/// slurmctld looks up the host of a step's `srun` when it ends the step. Debian's tries a name that does not resolve for
/// ten seconds, and answers nobody meanwhile. So the name of a VM that has gone stays for at least this long.
const DEPARTED_NAME_TIME: Duration = Duration::from_secs(600);
/// Where such a name leads. A connection to it fails at once, and reaches no VM that has taken the old address.
const NOWHERE: Ipv4Addr = Ipv4Addr::BROADCAST;

#[derive(Default)]
pub struct HostsFile {
    /// `None` on a site's head node, unless the site names a file.
    path: Option<PathBuf>,
    after_write: Option<PathBuf>,
    /// Whether `after_write` has succeeded with the file as it is.
    is_distributed: AtomicBool,
    /// The names in the file that no VM has, and since when.
    departed: Mutex<BTreeMap<NodeName, Instant>>,
}

impl HostsFile {
    pub fn new(config: &Config) -> Self {
        let (path, after_write) = match &config.attach {
            Some(attach) => (attach.hosts_file.clone(), attach.after_write.clone()),
            None => (Some(host::HOSTS.into()), None),
        };
        Self { path, after_write, ..Self::default() }
    }

    /// The names that an earlier run of the agent has left in the file.
    pub(super) fn read(&self) -> Hosts {
        self.read_with_departed().into_iter().filter(|(_, address)| *address != NOWHERE).collect()
    }

    fn read_with_departed(&self) -> Hosts {
        let nodes = self.path.as_deref().map(host::nodes).unwrap_or_default();
        nodes.into_iter().filter_map(|(address, name)| Some((name.parse().ok()?, address))).collect()
    }

    pub(super) async fn write(&self, hosts: &Hosts) -> anyhow::Result<()> {
        self.replace(&self.with_departed(hosts, Instant::now())).await
    }

    fn with_departed(&self, hosts: &Hosts, now: Instant) -> Hosts {
        let mut departed = self.departed.lock().expect("nothing panics while it is locked");
        let gone = self.read_with_departed().into_keys().filter(|name| !hosts.contains_key(name));
        let since = |name: NodeName| (departed.get(&name).copied().unwrap_or(now), name);
        let recent = gone.map(since).filter(|(since, _)| now - *since < DEPARTED_NAME_TIME);
        *departed = recent.map(|(since, name)| (name, since)).collect();
        departed.keys().map(|name| (name.clone(), NOWHERE)).chain(hosts.clone()).collect()
    }

    async fn replace(&self, hosts: &Hosts) -> anyhow::Result<()> {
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
        self.replace(&Hosts::new()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_name_of_a_vm_that_has_gone_leads_nowhere_for_a_time_and_then_goes_too() {
        let dir = tempfile::tempdir().unwrap();
        let file = HostsFile { path: Some(dir.path().join("hosts")), ..HostsFile::default() };
        let address = Ipv4Addr::new(192, 0, 2, 1);
        let named = |name: &str| Hosts::from([(name.parse().unwrap(), address)]);
        for name in ["a", "b", "a"] {
            file.write(&named(name)).await.unwrap();
        }
        assert_eq!(Vec::from_iter(file.read_with_departed().into_values()), [address, NOWHERE]);
        assert_eq!(file.read(), named("a"));
        assert_eq!(file.with_departed(&named("a"), Instant::now() + DEPARTED_NAME_TIME), named("a"));
        file.clear().await.unwrap();
        assert_eq!(file.read_with_departed(), Hosts::new());
    }
}
