//! Runs the site's servers on the controller. Each has a loop of its own, so that one which hangs holds up no other,
//! and none holds up the controller's.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use oneburst_appliance::files::{self, PUBLIC_DIR};
use oneburst_cluster::Config;
use oneburst_onegate::{Value, VmId};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::directory::{self, Watch, sssd};
use crate::local_users::LocalUsers;
use crate::names::{NameServer, RegisteredNode};
use crate::record::{Mounts, SiteRecord, Source};
use crate::settings::{Directory, Home, Settings};
use crate::storage::{self, Exporter};
use crate::{Error, Result, STATE_DIR, accounting, backup, feed, infiniband, system};

const TICK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(3);
/// A user who was added a moment ago may run a job at once.
const LOCAL_USERS_EVERY: Duration = Duration::from_millis(100);
const NOTICE: &str = "site.json";

/// What the controller is to publish for the site.
pub struct Offer {
    /// For the cluster record.
    pub record: serde_json::Value,
    /// OneSlurm's.
    pub attributes: Vec<(&'static str, Value)>,
}

/// What the agent tells the administrator's commands.
#[derive(Serialize, Deserialize)]
pub(crate) struct Notice {
    pub cluster: String,
    pub directory: Option<Source>,
    #[serde(default)]
    pub mounts: Mounts,
    pub accounting: bool,
    /// The configuration in force, as one file.
    pub configuration: String,
    /// Whether every service has been tried.
    pub settled: bool,
    pub troubles: Vec<String>,
}

impl Notice {
    pub fn load() -> Result<Self> {
        if !nix::unistd::geteuid().is_root() {
            return Err(Error::Refused("only root can run this command".to_owned()));
        }
        let absent = "this is not the controller VM, or its agent has not started: see `oneburst status`";
        system::load(system::in_run(NOTICE)).ok_or_else(|| Error::Refused(absent.to_owned()))
    }

    pub fn withdraw() -> Result<()> {
        system::remove(system::in_run(NOTICE))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Feed,
    Names,
    LocalUsers,
    Directory,
    Accounting,
    Export,
    Mounts,
    /// Its trouble is a warning, so it comes last.
    Encryption,
}

pub struct Keeper {
    settings: Result<Settings>,
    configuration: String,
    addresses: watch::Sender<Vec<Ipv4Addr>>,
    record: watch::Sender<SiteRecord>,
    exporter: Rc<Exporter>,
    names: Rc<NameServer>,
    /// The latest outcome of each part that has been tried.
    outcomes: watch::Sender<BTreeMap<Part, Option<String>>>,
    /// The record so far. Workers see it once it is whole.
    draft: RefCell<SiteRecord>,
    news: Cell<bool>,
}

impl Keeper {
    pub fn new(config: &Config) -> Self {
        Self {
            settings: Settings::read(config),
            configuration: backup::as_one_file(config),
            addresses: watch::Sender::default(),
            record: watch::Sender::default(),
            exporter: Rc::default(),
            names: Rc::default(),
            outcomes: watch::Sender::default(),
            draft: RefCell::default(),
            news: Cell::new(false),
        }
    }

    /// The controller's, once it has its host name and Munge works. Nothing starts before that.
    pub fn set_addresses(&self, addresses: &[Ipv4Addr]) {
        self.addresses.send_if_modified(|known| std::mem::replace(known, addresses.to_vec()) != addresses);
    }

    /// The service's workers, from a whole listing. Any other VM loses its right to mount `/home`.
    pub fn set_workers(&self, vms: &BTreeSet<VmId>) {
        self.exporter.keep_only(vms);
        self.names.follow_cloud(vms);
    }

    /// The service's nodes, from a whole reading of Slurm, whose names are to resolve on every VM.
    pub fn set_nodes(&self, nodes: Vec<RegisteredNode>) {
        self.names.follow_slurm(nodes);
    }

    /// Whether anything below has changed since [`Self::slurm_settings`] was last called.
    pub fn has_news(&self) -> bool {
        self.news.get()
    }

    pub fn troubles(&self) -> Vec<String> {
        let input = self.settings.as_ref().err().map(ToString::to_string);
        input.into_iter().chain(self.outcomes.borrow().values().flatten().cloned()).collect()
    }

    /// `None` until slurmctld may start: it needs its users, and at its first start with accounting, its database.
    pub fn slurm_settings(&self) -> Option<Vec<(&'static str, &'static str)>> {
        self.news.set(false);
        let settings = self.settings.as_ref().ok();
        if settings.is_some() && !self.has_tried(&[Part::Directory, Part::Accounting]) {
            return None;
        }
        let mpi = settings.and_then(|it| it.infiniband).map(|_| infiniband::SLURM_SETTINGS);
        // A mistyped input does not take a running cluster off its database.
        let accounting = settings.is_none_or(|it| it.accounting).then(accounting::slurm_settings);
        Some(mpi.into_iter().flatten().chain(accounting.into_iter().flatten()).collect())
    }

    /// `None` until workers can be told what to do, and for as long as an input is wrong.
    pub fn offer(&self) -> Option<Offer> {
        let record = self.record.borrow();
        let settings = self.settings.as_ref().ok().filter(|_| record.revision != 0)?;
        let attributes = settings.attributes(*self.addresses.borrow().first()?);
        Some(Offer { record: serde_json::to_value(&*record).ok()?, attributes })
    }

    /// Must run in a `LocalSet`. Returns only when a restore waits, for which the agent must start afresh.
    pub async fn run(&self) {
        let restore = async {
            while !backup::is_staged() {
                sleep(TICK / 4).await;
            }
            tracing::info!("a backup waits to be restored; ending, to be started again");
        };
        tokio::select! { () = restore => {}, () = self.keep() => {} }
    }

    async fn keep(&self) {
        self.write_notice();
        self.addresses.subscribe().wait_for(|addresses| !addresses.is_empty()).await.ok();
        // These two go on whatever the inputs are, since workers wait for their names.
        tokio::join!(
            self.repeat(Part::Feed, TICK, async || {
                let listener = feed::listen().await?;
                self.note(Part::Feed, None);
                feed::serve(listener, self.record.subscribe(), Rc::clone(&self.exporter), Rc::clone(&self.names)).await;
                Ok(())
            }),
            async {
                loop {
                    self.note(Part::Names, self.names.spread_next_change().await.err().map(|error| error.to_string()));
                }
            },
            self.keep_services(),
        );
    }

    async fn keep_services(&self) {
        let Ok(settings) = &self.settings else { return };
        let mounts = Mounts {
            controller_home: settings.home == Home::Controller && Exporter::is_called_for(),
            home: if let Home::Outside(export) = &settings.home { Some(export.clone()) } else { None },
            scratch: settings.scratch.clone(),
        };
        self.draft.replace(SiteRecord {
            mounts: mounts.clone(),
            infiniband: settings.infiniband,
            ..Default::default()
        });
        let watch = Watch::default();
        tokio::join!(
            self.repeat(Part::LocalUsers, LOCAL_USERS_EVERY, async || {
                LocalUsers::read().map(|users| self.draft.borrow_mut().local_users = users)
            }),
            self.repeat(Part::Directory, TICK, async || self.tend_directory(&settings.directory, &watch).await),
            self.repeat(Part::Accounting, TICK, async || {
                // slurmdbd looks users up as it starts.
                self.outcomes.subscribe().wait_for(|tried| tried.contains_key(&Part::Directory)).await.ok();
                if settings.accounting { accounting::tend().await } else { accounting::retire().await }
            }),
            self.repeat(Part::Export, TICK, async || self.exporter.tend(mounts.controller_home).await),
            self.repeat(Part::Mounts, 10 * TICK, async || {
                settings.infiniband.map(|_| infiniband::allow_locked_memory()).transpose()?;
                storage::mount_all(&mounts).await
            }),
        );
    }

    async fn repeat(&self, part: Part, pause: Duration, tend: impl AsyncFn() -> Result<()>) {
        loop {
            let trouble = tend().await.err().map(|error| error.to_string());
            let pause = if trouble.is_some() { pause.max(RETRY) } else { pause };
            self.note(part, trouble);
            sleep(pause).await;
        }
    }

    async fn tend_directory(&self, directory: &Directory, watch: &Watch) -> Result<()> {
        sssd::allow_password_changes()?;
        let (source, outcome, cache) = match directory {
            Directory::None => return sssd::retire().await,
            Directory::Own(own) => {
                files::make_dir(STATE_DIR, PUBLIC_DIR)?;
                let addresses = self.addresses.borrow().clone();
                let source = directory::own_source(own)?;
                let outcome = watch.own(own, &source, &addresses).await;
                (source, outcome, sssd::OWN_CACHE)
            }
            Directory::Outside(outside) => {
                let finding = watch.outside(outside).await;
                self.note(Part::Encryption, finding.warning);
                (finding.source, finding.outcome, sssd::WORKER_CACHE)
            }
        };
        self.draft.borrow_mut().directory = Some(source.clone());
        // With the directory down, SSSD still has the users that it has seen.
        let running = sssd::run(&source, cache).await.and_then(|()| sssd::make_homes_at_login());
        outcome.and(running)
    }

    fn has_tried(&self, parts: &[Part]) -> bool {
        parts.iter().all(|part| self.outcomes.borrow().contains_key(part))
    }

    fn note(&self, part: Part, trouble: Option<String>) {
        let mut changed = self.outcomes.send_if_modified(|all| all.insert(part, trouble.clone()) != Some(trouble));
        // A directory that is the controller's own, and has no certificate yet, leaves nothing to tell workers.
        let needs_source = self.settings.as_ref().is_ok_and(|it| !matches!(it.directory, Directory::None));
        let mut draft = self.draft.borrow_mut();
        if self.has_tried(&[Part::LocalUsers, Part::Directory, Part::Export])
            && draft.directory.is_some() == needs_source
            && (draft.revision == 0 || *draft != *self.record.borrow())
        {
            draft.revision = fastrand::u32(1..);
            self.record.send_replace(draft.clone());
            changed = true;
        }
        drop(draft);
        if changed {
            self.news.set(true);
            self.write_notice();
        }
    }

    fn write_notice(&self) {
        let settings = self.settings.as_ref().ok();
        let notice = Notice {
            cluster: settings.map(|it| it.cluster.clone()).unwrap_or_default(),
            directory: self.draft.borrow().directory.clone(),
            mounts: self.draft.borrow().mounts.clone(),
            accounting: settings.is_some_and(|it| it.accounting),
            configuration: self.configuration.clone(),
            settled: self.has_tried(&[Part::Directory, Part::Accounting]),
            troubles: self.troubles(),
        };
        if let Err(error) = system::save(system::in_run(NOTICE), &notice) {
            tracing::warn!("{error}");
        }
    }
}
