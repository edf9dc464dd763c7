//! Keeps `/etc/hosts`, the firewall and a login node's files as the controller has them.
//!
//! A new node takes no job until every other VM has done this, so it is a task of its own, which no mount or software
//! installation holds up. A change of names or members starts no process.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use oneburst_appliance::clock::next_tick;
use oneburst_appliance::firewall::{self, Firewall, Members, Redirect, Redirection, Rules};
use oneburst_appliance::{Result, host};
use oneburst_protocol::{Changes, MAX_ADDRESSES};
use oneburst_slurm::NodeName;
use tokio::sync::mpsc;
use tokio::time::timeout_at;

use crate::login;
use crate::obstacle::ErrorLog;
use crate::shared::{Assigned, Progress, Shared};

/// How soon a failure is tried again, a flushed firewall is put back, and a new address is reported.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// The parts of one assignment that change as other VMs come and go.
pub struct Update {
    /// The assignment's number, counted over all connections.
    pub number: u64,
    /// Whether the changes start from nothing, as the first of a connection do.
    pub is_whole: bool,
    pub firewall: Option<Rules>,
    pub redirect: Option<Redirect>,
    pub hosts: Changes<NodeName, Ipv4Addr>,
    pub members: Changes<IpAddr, ()>,
    pub files: Changes<PathBuf, String>,
}

/// IPv4 addresses sort first, and so are the last to be left out.
pub fn own_addresses() -> Members {
    firewall::own_addresses().into_iter().take(MAX_ADDRESSES).collect()
}

/// Gives this VM its host name, and makes that, the controller's and those of a site's hosts resolve. Whatever needs
/// them calls this first; it writes nothing that is there already.
pub fn set_own_names(assigned: &Assigned) -> Result<()> {
    let name = assigned.name.as_str();
    host::set_name(name)?;
    host::set_addresses(&[(assigned.route.controller, assigned.slurmctld_host()), (assigned.route.own_address, name)])?;
    match &assigned.settings.site_slurm {
        Some(site) => host::set_site_hosts(site.hosts.iter().map(|(address, name)| (*address, name.as_str()))),
        None => Ok(()),
    }
}

pub async fn follow(mut updates: mpsc::UnboundedReceiver<Update>, shared: &Shared) -> Infallible {
    let mut network = Network::default();
    let mut log = ErrorLog::default();
    loop {
        let mut next = timeout_at(next_tick(CHECK_INTERVAL), updates.recv()).await.ok().flatten();
        while let Some(update) = next {
            network.merge(update);
            next = updates.try_recv().ok();
        }
        // Until the controller has said otherwise, the hosts and the firewall that an earlier agent left are right.
        if network.latest_assignment == 0 {
            continue;
        }
        let progress = Progress::from(network.apply(shared.assigned()).await);
        match &progress {
            Progress::Failed(error) => log.error(error.clone()),
            Progress::Pending | Progress::Done => log.clear(),
        }
        shared.update_status(|status| {
            status.applied_assignments = network.latest_assignment;
            status.network = progress;
            status.addresses = own_addresses();
        });
    }
}

#[derive(Default)]
struct Network {
    latest_assignment: u64,
    hosts: BTreeMap<NodeName, Ipv4Addr>,
    hosts_are_written: bool,
    /// The assignment whose own names are in `/etc/hosts`.
    named_for: Option<Arc<Assigned>>,
    files: BTreeMap<PathBuf, String>,
    files_are_written: bool,
    rules: Option<Rules>,
    members: BTreeMap<IpAddr, ()>,
    firewall: Firewall,
    redirect: Option<Redirect>,
    redirection: Redirection,
}

impl Network {
    fn merge(&mut self, update: Update) {
        if update.is_whole {
            self.hosts.clear();
            self.members.clear();
            self.files.clear();
        }
        self.hosts_are_written &= !update.is_whole && update.hosts.is_empty();
        self.files_are_written &= update.files.is_empty();
        update.hosts.apply_to(&mut self.hosts);
        update.members.apply_to(&mut self.members);
        update.files.apply_to(&mut self.files);
        self.rules = update.firewall;
        self.redirect = update.redirect;
        self.latest_assignment = update.number;
    }

    /// One part that fails keeps no other from being done.
    async fn apply(&mut self, assigned: Option<Arc<Assigned>>) -> Result<()> {
        let hosts = self.write_hosts(assigned);
        let files = self.write_files();
        let firewall = self.load_firewall().await;
        let redirect = if let Some(redirect) = self.redirect { self.redirection.set(redirect).await } else { Ok(()) };
        hosts.and(files).and(firewall).and(redirect)
    }

    fn write_hosts(&mut self, assigned: Option<Arc<Assigned>>) -> Result<()> {
        if assigned.as_ref().map(Arc::as_ptr) != self.named_for.as_ref().map(Arc::as_ptr) {
            assigned.as_deref().map(set_own_names).transpose()?;
            self.named_for = assigned;
            // A node's line is left out while this VM's own lines have its name or address.
            self.hosts_are_written = false;
        }
        if !self.hosts_are_written {
            let hosts = self.hosts.iter().map(|(name, address)| (*address, name.as_str()));
            host::set_nodes(Path::new(host::HOSTS), hosts)?;
            self.hosts_are_written = true;
        }
        Ok(())
    }

    fn write_files(&mut self) -> Result<()> {
        if !self.files_are_written && !self.files.is_empty() {
            login::write_files(&self.files)?;
        }
        self.files_are_written = true;
        Ok(())
    }

    async fn load_firewall(&mut self) -> Result<()> {
        let members = self.members.keys().copied().collect();
        // The members go first, so that new rules come into force with them. If the table has been flushed that fails,
        // and is made good once the rules are back.
        self.firewall.add_members(&members).ok();
        self.firewall.set_rules(self.rules.as_ref()).await?;
        self.firewall.set_members(&members)
    }
}
