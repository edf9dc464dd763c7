//! The controller's end of [the protocol](oneburst_protocol): one listener for all workers and login nodes.
//!
//! It changes nothing in Slurm, the cloud or the exports. The loop tells it what it has observed, and takes the VMs'
//! [reports](Workers::reports) into the planner's snapshot. It has a thread of its own, so no caller holds the loop up.
//!
//! | Module | Job |
//! |---|---|
//! | `listener`, `credentials` | Accept a connection, and find out which VM it is from |
//! | `session` | Exchange messages with one VM |
//! | `usage_query` | Answer `oneburst usage` for a login node |
//! | `table` | All that is known of the VMs, and what each is to be told. It does no I/O. |
//! | `broadcast` | Spread the VMs' names and addresses, and wait until every VM has them |
//! | `probes` | Try to reach the workers whose agents are silent |

mod authority;
mod broadcast;
mod credentials;
mod firewall_policy;
mod hosts_file;
mod listener;
mod login_files;
mod probes;
mod session;
mod table;
#[cfg(test)]
mod tests;
mod usage_query;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use oneburst_appliance::clock;
use oneburst_appliance::files::PRIVATE;
use oneburst_appliance::firewall::{Firewall, Rules};
use oneburst_appliance::guest::record::UsersAndMounts;
use oneburst_appliance::store::Store;
use oneburst_cluster::Config;
use oneburst_model::cloud::Listing;
use oneburst_model::record::{PoolRecord, SlurmRelease, SlurmdPaths};
use oneburst_model::site_slurm::SiteSlurm;
use oneburst_model::{Moment, PoolName, VmId, channel};
use oneburst_planner::{Queue, Reports};
use oneburst_protocol::Settings;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, oneshot, watch};

use crate::store;
pub use authority::Authority;
pub use credentials::Credentials;
pub use firewall_policy::FirewallPolicy;
pub use hosts_file::HostsFile;
use login_files::LoginFiles;
use table::{Roster, Table};

const ROSTER_FILE: &str = "workers.json";

/// Deletes the authority and the roster, once the agent has ended for good. A later cluster numbers its VMs from 1 again,
/// so under the same secret it would accept this one's join tokens.
pub fn forget() -> anyhow::Result<()> {
    for file in [authority::FILE, ROSTER_FILE] {
        oneburst_appliance::guest::system::remove(Path::new(store::DIR).join(file))?;
    }
    Ok(())
}

/// What VMs need in order to use the cluster's Slurm. Each is told of its own pool only.
#[derive(PartialEq)]
pub struct Cluster {
    /// In standard base64.
    pub munge_key: String,
    pub slurm_release: SlurmRelease,
    pub slurmd_paths: SlurmdPaths,
    pub site_slurm: Option<SiteSlurm>,
    pub controllers: Option<oneburst_model::standby::Controllers>,
    pub pools: BTreeMap<PoolName, PoolRecord>,
}

impl Cluster {
    /// A role of a service that is no pool gets the defaults.
    fn settings_of(&self, pool: &PoolName) -> Settings {
        Settings {
            munge_key: self.munge_key.clone(),
            slurm_release: self.slurm_release,
            slurmd_paths: self.slurmd_paths.clone(),
            site_slurm: self.site_slurm.clone(),
            pool: self.pools.get(pool).cloned().unwrap_or_default(),
            clouds: self.pools.values().flat_map(|pool| pool.clouds.iter().cloned()).collect(),
        }
    }

    fn is_login(&self, pool: &PoolName) -> bool {
        self.pools.get(pool).is_some_and(|pool| pool.is_login)
    }
}

/// What has happened that the loop should turn for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct News {
    /// A VM has connected and may need its export, or its node may be opened.
    pub joins: bool,
    /// A report has changed in a way that takes a whole plan.
    pub reports: bool,
    /// The cloud is worth reading: a VM has fallen silent, or one has connected that the listing lacks.
    pub cloud: bool,
    /// A round of probes has ended, and has not reached some worker.
    pub probes: bool,
}

/// The loop's handle on the listener, which stops when this is dropped.
pub struct Workers {
    shared: Arc<Shared>,
    runtime: Handle,
    thread: JoinHandle<()>,
    _stop: oneshot::Sender<()>,
}

impl Workers {
    pub fn start(config: &Config, authority: Arc<Authority>, credentials: Credentials) -> anyhow::Result<Self> {
        let port = config.attach.as_ref().map_or(channel::PORT, |attach| attach.port);
        let address = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port);
        Self::listen(address, Path::new(store::DIR), HostsFile::new(config), authority, credentials)
    }

    fn listen(
        address: SocketAddrV4,
        dir: &Path,
        hosts_file: HostsFile,
        authority: Arc<Authority>,
        credentials: Credentials,
    ) -> anyhow::Result<Self> {
        let tls = authority.server_config()?;
        let store = Store::new(dir.join(ROSTER_FILE), 1, PRIVATE);
        let shared = Arc::new(Shared {
            table: Mutex::new(Table::new(store.load_or_set_aside()?, hosts_file.read())),
            roster_store: Arc::new(store),
            saved_roster: Default::default(),
            authority,
            credentials,
            onegate_checks: Semaphore::new(credentials::MAX_ONEGATE_CHECKS),
            firewall: Default::default(),
            hosts_file: watch::Sender::new(Arc::new(hosts_file)),
            login_files: Mutex::default(),
            problems: Mutex::default(),
            table_changes: watch::Sender::new(()),
            revision_due: Notify::new(),
            news_arrived: Notify::new(),
        });
        let (stop, stop_requested) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let running = Arc::clone(&shared);
        let thread = std::thread::Builder::new().spawn(move || {
            tokio::task::LocalSet::new().block_on(&runtime, async {
                tokio::select! {
                    _ = stop_requested => {}
                    () = listener::run(&running, address, tls) => {}
                    () = broadcast::run(&running) => {}
                    () = probes::run(&running) => {}
                }
            });
        })?;
        Ok(Self { shared, runtime: handle, thread, _stop: stop })
    }

    /// Takes a new configuration. The port stays as it was at the start.
    pub fn configure(&self, config: &Config) {
        self.shared.hosts_file.send_replace(Arc::new(HostsFile::new(config)));
    }

    /// Sets what VMs are told of Slurm. No assignment is sent before the first call.
    pub fn publish(&self, cluster: Cluster) {
        self.shared.change(|table, _| table.set_cluster(cluster));
    }

    /// Passes users and mounts on as they change, without waiting for the loop, until the services stop. While `records`
    /// has none the last one stands.
    pub fn follow_services(&self, mut records: watch::Receiver<Option<UsersAndMounts>>) {
        let shared = Arc::clone(&self.shared);
        records.mark_changed();
        self.runtime.spawn(async move {
            while records.changed().await.is_ok() {
                if let Some(record) = records.borrow_and_update().clone() {
                    shared.change(|table, _| table.set_services(record));
                }
            }
        });
    }

    /// Puts the controller's own firewall in force, and has the other VMs follow.
    pub async fn set_firewall(&self, policy: FirewallPolicy) -> anyhow::Result<()> {
        self.shared.change(|table, _| table.set_policy(&policy));
        let fenced = self.shared.table().fenced_addresses();
        let mut firewall = self.shared.firewall.lock().await;
        firewall.set_rules(policy.controller.map(|rules| Rules { fenced, ..rules }).as_ref()).await?;
        Ok(firewall.add_members(&policy.fixed_members)?)
    }

    /// Takes a whole reading of Slurm, which says what names are in use.
    pub fn follow_slurm(&self, queue: &Queue) {
        self.shared.change(|table, _| table.follow_slurm(queue.nodes.iter().chain(&queue.site_nodes)));
    }

    /// Takes a complete listing, which says who may connect.
    pub fn follow_cloud(&self, listing: &Listing) {
        self.shared.change(|table, _| table.follow_cloud(listing));
    }

    /// Takes the exports of `/home` that are in force.
    pub fn set_exports(&self, exports: BTreeMap<VmId, Ipv4Addr>) {
        self.shared.change(|table, _| table.set_exports(exports));
    }

    /// Sends login nodes what has changed in the files that they copy.
    pub fn share_files(&self) {
        *lock(&self.shared.login_files) = None;
        self.shared.table().wake_login_nodes();
    }

    /// Tells a VM to start slurmd, or to start it again. A VM that is not connected does not get the order.
    pub fn order_registration(&self, vm: VmId) {
        self.shared.change(|table, now| table.order_registration(vm, now));
    }

    /// Shuts a VM out until it has booted again, and has it reset itself if it calls before that. The next turn begins by
    /// putting that in the controller's firewall.
    pub async fn fence(&self, vm: VmId) {
        self.shared.change(|table, _| table.fence(vm));
        broadcast::save_roster(&self.shared).await;
    }

    /// `None` unless the VMs can connect, since their silence would then say nothing about them.
    pub fn reports(&self) -> Option<Reports> {
        self.shared.table().reports().filter(|_| !self.has_crashed())
    }

    pub fn take_news(&self) -> News {
        self.shared.table().take_news()
    }

    /// Returns when there is news. It is cancel-safe.
    pub async fn changed(&self) {
        while !self.shared.table().has_news() {
            self.shared.news_arrived.notified().await;
        }
    }

    pub fn problems(&self) -> Vec<String> {
        lock(&self.shared.problems).values().cloned().collect()
    }

    pub fn is_listening(&self) -> bool {
        self.shared.table().is_listening() && !self.has_crashed()
    }

    pub fn has_crashed(&self) -> bool {
        self.thread.is_finished()
    }
}

/// Work of the listener's thread that can fail, and is then tried again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Listen,
    AdmitMembers,
    WriteHosts,
    SaveRoster,
}

/// What the loop and the listener's tasks share.
struct Shared {
    table: Mutex<Table>,
    roster_store: Arc<Store<Roster>>,
    /// What that file holds, if this run has written it. It is locked meanwhile.
    saved_roster: tokio::sync::Mutex<Option<Roster>>,
    authority: Arc<Authority>,
    credentials: Credentials,
    onegate_checks: Semaphore,
    /// The controller's own.
    firewall: tokio::sync::Mutex<Firewall>,
    hosts_file: watch::Sender<Arc<HostsFile>>,
    /// `None` if the files may have changed since they were read.
    login_files: Mutex<Option<Arc<LoginFiles>>>,
    problems: Mutex<BTreeMap<Task, String>>,
    table_changes: watch::Sender<()>,
    revision_due: Notify,
    news_arrived: Notify,
}

impl Shared {
    fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }

    /// Changes the table, and wakes whoever waits for what has changed.
    fn change<T>(&self, change: impl FnOnce(&mut Table, Moment) -> T) -> T {
        let mut table = self.table();
        let result = change(&mut table, clock::steady());
        if table.take_revision_due() {
            self.revision_due.notify_one();
        }
        if table.has_news() {
            self.news_arrived.notify_one();
        }
        drop(table);
        self.table_changes.send_replace(());
        result
    }

    async fn wait_until(&self, condition: impl Fn(&Table) -> bool) {
        let mut changes = self.table_changes.subscribe();
        while !condition(&self.table()) {
            changes.changed().await.ok();
        }
    }

    fn set_problem(&self, task: Task, problem: Option<String>) {
        match problem {
            Some(problem) => lock(&self.problems).insert(task, problem),
            None => lock(&self.problems).remove(&task),
        };
    }

    fn login_files(&self) -> Arc<LoginFiles> {
        Arc::clone(lock(&self.login_files).get_or_insert_with(|| Arc::new(login_files::read())))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
