//! Keeps slurmctld running with the wanted configuration, and holds the only handle by which it can be changed.
//!
//! Each turn makes one attempt. [`Supervisor::start`] writes the files and starts the daemon, which the turn waits for,
//! since it could read nothing before. [`Supervisor::configure`] may take minutes, and goes on in the background.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_model::{Moment, PoolName, Problem, Subpool};
use oneburst_onegate::Context;
use oneburst_planner::{Action, Outcome, StepResult};
use oneburst_slurm::JobId;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::config::Setup;
use crate::mode::Mode;
use crate::slurmctld::{Found, Slurmctld, SlurmctldState};

/// How long a turn waits for [`Supervisor::configure`]. Most attempts have nothing to do, and end at once.
const FOREGROUND_TIME: Duration = Duration::from_millis(100);

/// A step that takes a reconfigure: `Learn`, `SetPools` or `Free`.
struct PendingStep {
    action: Action,
    planned_at: Moment,
}

/// What slurmctld is to run with.
pub(super) struct Wanted<'a> {
    pub context: &'a Context,
    pub setup: &'a Rc<Setup>,
    /// If not, the files are only put back as they were last written.
    pub is_accepted: bool,
    /// The settings that the services need in slurm.conf. `None` until the services are ready for slurmctld.
    pub service_settings: Option<&'a [(&'a str, &'a str)]>,
    /// If not, its files are written and it is not started.
    pub may_run: bool,
}

/// How far [`Supervisor::start`] has come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Started {
    /// The last attempt still goes on, or something that slurmctld needs is not there yet.
    NotYet,
    /// The files are written, and slurmctld may not run or cannot be started.
    FilesOnly,
    /// slurmctld ran already, or was restarted in good order.
    Running,
    /// slurmctld had ended by itself or had never run, so a roll call is due.
    Recovered,
}

/// What the background part of an attempt returns.
struct Configured {
    result: anyhow::Result<()>,
    /// What came of freeing stranded jobs, if there were any.
    freed: Option<Outcome>,
}

pub struct Supervisor {
    /// Locked by `background` for as long as that runs.
    slurmctld: Rc<Mutex<Slurmctld>>,
    /// As it was when `slurmctld` was last free.
    state: SlurmctldState,
    background: Option<JoinHandle<Configured>>,
    /// The pools of a setup that has become the wanted one since the last attempt began.
    pending_switch: Option<BTreeSet<PoolName>>,
    /// Steps that wait for the next attempt.
    queued: Vec<PendingStep>,
    /// Steps that end with the present attempt.
    attempted: Vec<PendingStep>,
    results: Vec<StepResult>,
    identity_error: Option<String>,
    /// Why the present attempt could not write the files.
    write_error: Option<String>,
    last_attempt: Option<Result<(), String>>,
}

impl Supervisor {
    pub(super) fn new(mode: Mode, setup: &Setup) -> anyhow::Result<Self> {
        let slurmctld = Slurmctld::open(mode, setup)?;
        Ok(Self {
            state: slurmctld.state(setup),
            slurmctld: Rc::new(Mutex::new(slurmctld)),
            background: None,
            pending_switch: None,
            queued: Vec::new(),
            attempted: Vec::new(),
            results: Vec::new(),
            identity_error: None,
            write_error: None,
            last_attempt: None,
        })
    }

    pub fn state(&self) -> &SlurmctldState {
        &self.state
    }

    /// What came of the last attempt with the wanted setup. `None` until one has ended.
    pub fn last_attempt(&self) -> Option<&Result<(), String>> {
        self.last_attempt.as_ref().filter(|_| self.pending_switch.is_none())
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let attempt_error = self.last_attempt.as_ref().and_then(|attempt| attempt.as_ref().err());
        let errors = self.identity_error.iter().chain(attempt_error).map(Problem::from_error);
        errors.chain(self.state.problems.iter().cloned())
    }

    /// Whether an attempt goes on in the background.
    pub fn is_busy(&self) -> bool {
        self.background.is_some()
    }

    /// Whether an attempt has ended in the background, or the next has a new setup to take up.
    pub fn has_news(&self) -> bool {
        self.background.as_ref().map_or(self.pending_switch.is_some(), JoinHandle::is_finished)
    }

    /// To be called when another setup has become the wanted one.
    pub fn switch(&mut self, pools: BTreeSet<PoolName>) {
        self.pending_switch = Some(pools);
    }

    /// Has the next attempt carry out a step.
    pub(super) fn enqueue(&mut self, action: &Action, planned_at: Moment) {
        self.queued.push(PendingStep { action: action.clone(), planned_at });
    }

    pub(super) fn under_way(&self) -> impl Iterator<Item = &Action> {
        self.queued.iter().chain(&self.attempted).map(|step| &step.action)
    }

    pub(super) fn take_results(&mut self) -> Vec<StepResult> {
        std::mem::take(&mut self.results)
    }

    /// Begins an attempt. If slurmctld then runs, the caller goes on with [`Self::configure`].
    pub(super) async fn start(&mut self, wanted: Wanted<'_>) -> Started {
        if self.background.is_some() {
            self.collect_background(Duration::ZERO, wanted.setup).await;
            // The end of an attempt wakes the loop, so to repeat a failed one now would leave no pause between them.
            if self.background.is_some() || matches!(self.last_attempt(), Some(Err(_))) {
                return Started::NotYet;
            }
        }
        let shared = Rc::clone(&self.slurmctld);
        let mut slurmctld = shared.lock().await;
        self.identity_error = slurmctld.identify(wanted.context, wanted.setup).await.err().map(in_words);
        self.take_up_queued(&mut slurmctld);
        self.state = slurmctld.state(wanted.setup);

        let settings = if self.state.needs_services { wanted.service_settings } else { Some(&[][..]) };
        let Some(settings) = settings.filter(|_| self.state.can_configure) else {
            self.end_steps(&Ok(()), None);
            self.last_attempt = None;
            return Started::NotYet;
        };
        // Slurm runs on its earlier files even if new ones cannot be written.
        let setup = wanted.is_accepted.then_some(&**wanted.setup);
        self.write_error = slurmctld.write_files(setup, settings).err().map(in_words);
        if !wanted.may_run {
            self.end_attempt(Configured { result: Ok(()), freed: None });
            return Started::FilesOnly;
        }
        let found = slurmctld.ensure_running().await;
        self.state = slurmctld.state(wanted.setup);
        match found {
            Ok(Found::AsItShouldBe) => Started::Running,
            Ok(Found::Ended) => Started::Recovered,
            Err(error) => {
                self.end_attempt(Configured { result: Err(error), freed: None });
                Started::FilesOnly
            }
        }
    }

    /// Has the running slurmctld read its files if they have changed, and frees stranded jobs.
    pub(super) async fn configure(&mut self, setup: &Rc<Setup>) {
        let stranded: Vec<_> = self.attempted.iter().filter_map(PendingStep::stranded_job).collect();
        let slurmctld = Rc::clone(&self.slurmctld);
        let wanted = Rc::clone(setup);
        self.background = Some(tokio::task::spawn_local(async move {
            let mut slurmctld = slurmctld.lock().await;
            let result = slurmctld.ensure_configured(&wanted).await;
            let freed = if stranded.is_empty() { None } else { Some(slurmctld.free_stranded(&stranded).await) };
            Configured { result, freed }
        }));
        self.collect_background(FOREGROUND_TIME, setup).await;
    }

    fn take_up_queued(&mut self, slurmctld: &mut Slurmctld) {
        self.attempted = std::mem::take(&mut self.queued);
        for step in &self.attempted {
            match &step.action {
                Action::Learn { pool, cloud, learned } => {
                    slurmctld.learn(Subpool { pool: pool.clone(), cloud: cloud.clone() }, learned);
                }
                Action::SetPools { pools } => slurmctld.set_pools(pools.clone()),
                _ => {}
            }
        }
        if let Some(pools) = self.pending_switch.take() {
            slurmctld.set_pools(pools);
            slurmctld.retry_now();
            self.last_attempt = None;
        }
    }

    /// Ends the attempt if its background part ends within `limit`.
    async fn collect_background(&mut self, limit: Duration, setup: &Setup) {
        let Some(background) = &mut self.background else { return };
        let Ok(joined) = timeout(limit, background).await else { return };
        self.background = None;
        self.end_attempt(joined.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())));
        self.state = self.slurmctld.lock().await.state(setup);
    }

    fn end_attempt(&mut self, Configured { result, freed }: Configured) {
        let result = self.write_error.take().map_or(result.map_err(in_words), Err);
        self.end_steps(&result, freed);
        self.last_attempt = Some(result);
    }

    fn end_steps(&mut self, configured: &Result<(), String>, freed: Option<Outcome>) {
        let freed = freed.unwrap_or_else(|| Outcome::Skipped("slurmctld is not running".to_owned()));
        let ended_at = clock::steady();
        for PendingStep { action, planned_at } in self.attempted.drain(..) {
            let outcome = match (&action, configured) {
                (Action::Free { .. }, _) => freed.clone(),
                (_, Ok(())) => Outcome::Done,
                (_, Err(cause)) => Outcome::Failed(cause.clone()),
            };
            self.results.push(StepResult { action, outcome, planned_at, ended_at });
        }
    }
}

impl PendingStep {
    fn stranded_job(&self) -> Option<JobId> {
        if let Action::Free { job } = self.action { Some(job) } else { None }
    }
}

fn in_words(error: anyhow::Error) -> String {
    format!("{error:#}")
}
