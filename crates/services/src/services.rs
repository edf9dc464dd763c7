//! Runs the controller's servers for users, storage, accounting, mail and backups.
//!
//! They have a thread of their own, so that neither they nor their callers hold up the controller's loop. Each also has
//! a loop of its own, so that one which hangs holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use oneburst_appliance::files::{self, PUBLIC_DIR};
use oneburst_appliance::guest::directory::sssd;
use oneburst_appliance::guest::local_users::{self, LocalUsers};
use oneburst_appliance::guest::notice::Notice;
use oneburst_appliance::guest::record::UsersAndMounts;
use oneburst_appliance::guest::root_keys::RootKeys;
use oneburst_appliance::guest::storage::{self, Mounts};
use oneburst_appliance::guest::{STATE_DIR, infiniband, login_rules, node_logins, room, sshd};
use oneburst_appliance::software;
use oneburst_cluster::{Config, Mail, ProviderKind, SlurmKind};
use oneburst_model::VmId;
use oneburst_model::software::Software;
use oneburst_onegate::Value;
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;

use crate::backup::daily;
use crate::cli::first_user;
use crate::directory::{self, Watch};
use crate::export::Exporter;
use crate::settings::{Directory, Home, Settings};
use crate::used_ids::{self, HomeOwners};
use crate::{Error, Result, accounting, administrators, mail, probes, state};

const TICK: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(3);
/// A user who was added a moment ago may run a job at once.
const LOCAL_USERS_INTERVAL: Duration = Duration::from_millis(100);

/// What the controller is to publish in the cloud for these services.
pub struct ServicesOffer {
    /// The attributes that OneSlurm publishes too.
    pub attributes: Vec<(&'static str, Value)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    /// Whether the daemons answer. That comes first, since it is the cause of other troubles.
    Probes,
    LocalUsers,
    Directory,
    Accounting,
    Export,
    Mounts,
    Administrators,
    FirstUser,
    Logins,
    State,
    Mail,
    Software,
    DeniedUsers,
    UsedIds,
    Room,
    Logs,
    Backup,
}

pub struct ClusterServices {
    settings: Result<Settings>,
    mail: Option<Mail>,
    has_login_nodes: bool,
    /// The controller's own.
    software: Option<Software>,
    /// Whether the controller has a token for a cloud, which only root may get at.
    holds_a_token: bool,
    /// A site's head node is not oneburst's. There nothing is started, mounted or exported, and only workers are served.
    is_attached: bool,
    addresses: watch::Sender<Vec<Ipv4Addr>>,
    /// `None` until the draft is whole.
    record: watch::Sender<Option<UsersAndMounts>>,
    exporter: Exporter,
    /// The latest outcome of each part that has been tried.
    outcomes: watch::Sender<BTreeMap<Part, Option<String>>>,
    /// The record so far. Workers see it once it is whole.
    draft: watch::Sender<UsersAndMounts>,
    denied_by_the_directory: watch::Sender<BTreeSet<String>>,
    news: AtomicBool,
}

/// The thread on which the services run. They stop when this is dropped, and the daemons that they started run on.
pub struct ServicesThread {
    stop: oneshot::Sender<()>,
    stopped: oneshot::Receiver<()>,
}

impl ServicesThread {
    pub fn has_crashed(&self) -> bool {
        self.stop.is_closed()
    }

    /// Returns once the services have stopped, so that a successor works alone.
    pub async fn stop(self) {
        drop(self.stop);
        self.stopped.await.ok();
    }
}

impl ClusterServices {
    /// What is wrong with the service inputs of a configuration.
    pub fn input_error(config: &Config) -> Option<String> {
        Settings::read(config).err().map(|error| error.to_string())
    }

    /// The hosts that a configuration has workers reach for their users and files.
    pub fn servers(config: &Config) -> Vec<String> {
        Settings::read(config).map(|settings| settings.servers()).unwrap_or_default()
    }

    /// The subnet of the workers' InfiniBand addresses, if a configuration has one.
    pub fn infiniband_subnet(config: &Config) -> Option<infiniband::Subnet> {
        Settings::read(config).ok()?.infiniband
    }

    pub fn start(config: &Config) -> std::io::Result<(Arc<Self>, ServicesThread)> {
        let services = Arc::new(Self::new(config));
        let (stop, stop_requested) = oneshot::channel();
        let (has_stopped, stopped) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let running = Arc::clone(&services);
        std::thread::Builder::new().spawn(move || {
            let until_stopped = async {
                tokio::select! { _ = stop_requested => {}, () = running.run() => {} }
            };
            tokio::task::LocalSet::new().block_on(&runtime, until_stopped);
            has_stopped.send(()).ok();
        })?;
        Ok((services, ServicesThread { stop, stopped }))
    }

    fn new(config: &Config) -> Self {
        Self {
            settings: Settings::read(config),
            mail: config.mail.clone(),
            has_login_nodes: config.login.is_some(),
            software: config.software(&config.controller.software()),
            holds_a_token: config.provider() == ProviderKind::Direct,
            is_attached: config.slurm_kind() == SlurmKind::Attached,
            addresses: watch::Sender::default(),
            record: watch::Sender::default(),
            exporter: Exporter::new(state::copy_of_exports()),
            outcomes: watch::Sender::default(),
            draft: watch::Sender::default(),
            denied_by_the_directory: watch::Sender::default(),
            news: AtomicBool::new(false),
        }
    }

    /// Takes the controller's addresses, once it has its host name and Munge works. Nothing starts before that.
    pub fn set_addresses(&self, addresses: &[Ipv4Addr]) {
        self.addresses.send_if_modified(|known| std::mem::replace(known, addresses.to_vec()) != addresses);
    }

    /// Takes the VMs of a complete listing, so that a new controller takes over only their exports.
    pub fn set_vms(&self, vms: &BTreeSet<VmId>) {
        self.exporter.follow_cloud(vms);
    }

    /// The VMs that may mount `/home`, each with its address.
    pub fn export_clients(&self) -> BTreeMap<VmId, Ipv4Addr> {
        self.exporter.clients()
    }

    /// Whether the controller serves its own `/home`.
    pub fn exports_home(&self) -> bool {
        self.exporter.is_serving()
    }

    /// Lets these VMs mount `/home`, with one command for all.
    pub async fn export(&self, clients: &[(VmId, Ipv4Addr)]) -> Result<()> {
        self.exporter.add(clients).await
    }

    /// The users and mounts that VMs are to have. `None` until all of them are known.
    pub fn record(&self) -> watch::Receiver<Option<UsersAndMounts>> {
        self.record.subscribe()
    }

    /// Takes `/home` from these VMs. Once this has returned, the NFS server refuses their writes.
    pub async fn unexport(&self, vms: &[VmId]) -> Result<()> {
        self.exporter.remove(vms).await
    }

    /// Whether all that slurmctld needs has been tried.
    pub fn is_settled(&self) -> bool {
        self.has_tried(&[Part::Directory, Part::Accounting, Part::Mail])
    }

    /// Whether a trouble, the offer or the settings have changed since [`Self::slurm_settings`] was last called.
    pub fn has_news(&self) -> bool {
        self.news.load(Ordering::SeqCst)
    }

    pub fn troubles(&self) -> Vec<String> {
        let input = self.settings.as_ref().err().map(ToString::to_string);
        input.into_iter().chain(self.outcomes.borrow().values().flatten().cloned()).collect()
    }

    /// What is wrong with the services that a cluster cannot do without. `None` until all have been tried.
    pub fn failures(&self) -> Option<Vec<String>> {
        let needed = [Part::Directory, Part::Accounting, Part::Export, Part::Mounts];
        let outcomes: Option<Vec<_>> = needed.iter().map(|part| self.outcomes.borrow().get(part).cloned()).collect();
        Some(outcomes?.into_iter().flatten().collect())
    }

    /// `None` until slurmctld may start: it needs its users, and at its first start with accounting, its database.
    pub fn slurm_settings(&self) -> Option<Vec<(&'static str, &'static str)>> {
        self.news.store(false, Ordering::SeqCst);
        let settings = self.settings.as_ref().ok();
        if settings.is_some() && !self.is_settled() {
            return None;
        }
        let mpi = settings.and_then(|settings| settings.infiniband).map(|_| infiniband::SLURM_SETTINGS);
        // A mistyped input does not take a running cluster off its database.
        let accounting = settings.is_none_or(|settings| settings.accounting).then(accounting::slurm_settings);
        let mail = [("MailProg", mail::PROGRAM)];
        Some(mpi.into_iter().flatten().chain(accounting.into_iter().flatten()).chain(mail).collect())
    }

    /// `None` until workers can be told what to do, and for as long as an input is wrong.
    pub fn offer(&self) -> Option<ServicesOffer> {
        self.record.borrow().as_ref()?;
        let settings = self.settings.as_ref().ok()?;
        let attributes = settings.attributes(*self.addresses.borrow().first()?);
        Some(ServicesOffer { attributes })
    }

    /// Never returns.
    async fn run(&self) {
        self.write_notice();
        self.addresses.subscribe().wait_for(|addresses| !addresses.is_empty()).await.ok();
        // A thread that ended would count as crashed.
        let Ok(settings) = &self.settings else { return std::future::pending().await };
        let controller_home = settings.home == Home::Controller && Exporter::is_called_for();
        let mounts = Mounts { controller_home, ..settings.shares() };
        self.draft.send_replace(UsersAndMounts {
            mounts: mounts.clone(),
            infiniband: settings.infiniband,
            ..Default::default()
        });
        let watch = Watch::default();
        tokio::join!(
            self.watch_local_users(),
            self.repeat(Part::Directory, TICK, async || self.reconcile_directory(&settings.directory, &watch).await),
            self.run_own_services(settings, &mounts),
        );
    }

    /// What only a controller that is a VM of oneburst's does.
    async fn run_own_services(&self, settings: &Settings, mounts: &Mounts) {
        if self.is_attached {
            let of_the_site = [Part::Accounting, Part::Export, Part::Mail];
            return of_the_site.into_iter().for_each(|part| self.record_outcome(part, None));
        }
        let disk_sizes = tokio::sync::Mutex::default();
        let backups = tokio::sync::Mutex::new(daily::Schedule::new());
        tokio::join!(
            self.deny_closed_accounts(),
            self.repeat(Part::UsedIds, 60 * TICK, async || {
                self.await_first_try(&[Part::Mounts]).await;
                used_ids::retire_local_ids(&HomeOwners::read().await?)
            }),
            self.repeat(Part::FirstUser, TICK, async || {
                let (Some(user), Directory::Own(own)) = (&settings.first_user, &settings.directory) else {
                    return Ok(());
                };
                self.await_first_try(&[Part::Directory, Part::Accounting, Part::Export, Part::Mounts]).await;
                first_user::add_once(user, &own.base, settings.accounting).await
            }),
            self.repeat(Part::Room, 5 * TICK, async || {
                let shortages = room::shortages().await;
                if shortages.is_empty() { Ok(()) } else { Err(Error::Refused(shortages.join(". And "))) }
            }),
            self.repeat(Part::Logs, 10 * TICK, state::keep_logs),
            self.repeat(Part::Backup, 5 * TICK, async || {
                self.await_first_try(&[Part::Directory, Part::Accounting]).await;
                backups.lock().await.take_if_due().await
            }),
            self.repeat(Part::State, TICK, async || state::attend(&mut *disk_sizes.lock().await).await),
            self.repeat(Part::Logins, 60 * TICK, async || {
                node_logins::allow()?;
                sshd::admit_only_administrators(self.has_login_nodes).await
            }),
            self.repeat(Part::Accounting, TICK, async || {
                // slurmdbd looks users up as it starts.
                self.await_first_try(&[Part::Directory]).await;
                if settings.accounting { accounting::reconcile().await } else { accounting::retire().await }
            }),
            self.repeat(Part::Administrators, 5 * TICK, async || if self.holds_a_token {
                administrators::check().await
            } else {
                Ok(())
            }),
            self.repeat(Part::Mail, 60 * TICK, async || mail::reconcile(self.mail.as_ref())),
            self.repeat(Part::Software, 60 * TICK, async || {
                let Some(software) = &self.software else { return Ok(()) };
                // The script may use the shared file systems.
                self.await_first_try(&[Part::Mounts]).await;
                software::install(software).await.map_err(Error::failed("set the controller up"))
            }),
            self.repeat(Part::Probes, probes::EVERY, probes::all_answer),
            self.repeat(Part::Export, TICK, async || self.exporter.reconcile(mounts.controller_home).await),
            self.repeat(Part::Mounts, 10 * TICK, async || {
                settings.infiniband.map(|_| infiniband::allow_locked_memory()).transpose()?;
                storage::mount_all(mounts).await
            }),
        );
    }

    async fn repeat(&self, part: Part, pause: Duration, reconcile: impl AsyncFn() -> Result<()>) {
        loop {
            let trouble = reconcile().await.err().map(|error| error.to_string());
            let pause = if trouble.is_some() { pause.max(RETRY_INTERVAL) } else { pause };
            self.record_outcome(part, trouble);
            sleep(pause).await;
        }
    }

    /// Reads the user files whenever one has changed, and every few seconds for root's keys and accounts that expire.
    async fn watch_local_users(&self) {
        let files = [local_users::PASSWD, local_users::GROUP, local_users::SHADOW];
        let modified = || files.map(|file| std::fs::metadata(file).and_then(|file| file.modified()).ok());
        loop {
            let before = modified();
            let read_at = Instant::now();
            // Making locks visible fails while another program edits the users, or the disk is full.
            let must_retry = !self.is_attached && local_users::make_locks_visible().is_err();
            if !self.is_attached {
                self.draft.send_modify(|draft| draft.root_keys = RootKeys::for_other_vms());
            }
            self.record_outcome(Part::LocalUsers, self.follow_local_users().err().map(|error| error.to_string()));
            sleep(LOCAL_USERS_INTERVAL).await;
            while !must_retry && modified() == before && read_at.elapsed() < RETRY_INTERVAL {
                sleep(LOCAL_USERS_INTERVAL).await;
            }
        }
    }

    fn follow_local_users(&self) -> Result<()> {
        let users = LocalUsers::read()?;
        if users != self.draft.borrow().local_users {
            if !self.is_attached {
                // If either fails, the part that repeats it says why.
                used_ids::retire_local_ids(&HomeOwners::default()).ok();
                if self.has_tried(&[Part::DeniedUsers]) {
                    self.write_denied_users(&users).ok();
                }
            }
            self.draft.send_modify(|draft| draft.local_users = users);
        }
        Ok(())
    }

    /// Keeps the controller's list of those who may neither log in nor submit. Never returns.
    async fn deny_closed_accounts(&self) {
        self.await_first_try(&[Part::LocalUsers, Part::Directory]).await;
        loop {
            let source = self.draft.borrow().directory.clone();
            let began = Instant::now();
            // While the directory is down, which its own part reports, the last list stands.
            if let Some(source) = &source
                && let Ok(names) = directory::denied::accounts(source).await
            {
                self.denied_by_the_directory.send_replace(names);
            }
            let written = self.write_denied_users(&self.draft.borrow().local_users);
            self.record_outcome(Part::DeniedUsers, written.err().map(|error| error.to_string()));
            let least_pause = if source.is_some_and(|source| !source.own) { 20 * TICK } else { 2 * TICK };
            // A large directory is asked less often, so that the search takes a fiftieth of the time at most.
            sleep((began.elapsed() * 50).clamp(least_pause, 600 * TICK)).await;
        }
    }

    fn write_denied_users(&self, local: &LocalUsers) -> Result<()> {
        let [passwd, _] = local_users::read_files()?;
        let mut denied = self.denied_by_the_directory.borrow().clone();
        // A local account hides the directory's of the same name.
        local_users::entries(&passwd).for_each(|user| _ = denied.remove(user.name));
        denied.extend(local.denied.iter().cloned());
        login_rules::deny_users(&denied)
    }

    async fn await_first_try(&self, parts: &[Part]) {
        self.outcomes.subscribe().wait_for(|tried| parts.iter().all(|part| tried.contains_key(part))).await.ok();
    }

    async fn reconcile_directory(&self, directory: &Directory, watch: &Watch) -> Result<()> {
        if !self.is_attached {
            sssd::allow_password_changes()?;
        }
        let (source, outcome, cache) = match directory {
            Directory::None if self.is_attached => return Ok(()),
            Directory::None => return sssd::retire().await,
            Directory::Own(own) => {
                files::make_dir(STATE_DIR, PUBLIC_DIR)?;
                let addresses = self.addresses.borrow().clone();
                let source = directory::own_source(own)?;
                let outcome = watch.own(own, &source, &addresses).await;
                (source, outcome, sssd::Cache::Brief)
            }
            Directory::Outside(outside) => {
                let source = directory::outside_source(outside);
                let outcome = watch.outside(&source).await;
                (source, outcome, sssd::Cache::Usual)
            }
        };
        self.draft.send_modify(|draft| draft.directory = Some(source.clone()));
        if self.is_attached {
            return outcome;
        }
        // With the directory down, SSSD still has the users that it has seen.
        let running = sssd::run(&source, cache).await.and_then(|()| sssd::make_homes_at_login());
        outcome.and(running)
    }

    fn has_tried(&self, parts: &[Part]) -> bool {
        parts.iter().all(|part| self.outcomes.borrow().contains_key(part))
    }

    fn record_outcome(&self, part: Part, trouble: Option<String>) {
        let mut changed = self.outcomes.send_if_modified(|all| all.insert(part, trouble.clone()) != Some(trouble));
        // A directory that is the controller's own, and has no certificate yet, leaves nothing to tell workers.
        let needs_source = self.settings.as_ref().is_ok_and(|settings| !matches!(settings.directory, Directory::None));
        let draft = self.draft.borrow();
        if self.has_tried(&[Part::LocalUsers, Part::Directory, Part::Export])
            && draft.directory.is_some() == needs_source
            && self.record.borrow().as_ref() != Some(&draft)
        {
            self.record.send_replace(Some(draft.clone()));
            changed = true;
        }
        drop(draft);
        if changed {
            self.news.store(true, Ordering::SeqCst);
            self.write_notice();
        }
    }

    fn write_notice(&self) {
        let settings = self.settings.as_ref().ok();
        let draft = self.draft.borrow().clone();
        let notice = Notice {
            cluster: settings.map(|settings| settings.cluster.clone()).unwrap_or_default(),
            directory: draft.directory,
            mounts: draft.mounts,
            accounting: settings.is_some_and(|settings| settings.accounting),
            settled: self.is_settled(),
            troubles: self.troubles(),
        };
        if let Err(error) = notice.save() {
            tracing::warn!("{error}");
        }
    }
}
