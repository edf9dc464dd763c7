//! The controller agent. Each turn of its loop keeps the daemons up, observes, plans, applies and reports.

mod apply;
mod context_watch;
mod daemons;
mod data_copies;
pub(crate) mod firewall;
mod greeting;
mod identity;
mod journal;
mod lasting;
mod observe;
mod pace;
mod report;
mod rollout;
mod state_files;

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use oneburst_appliance::files::{self, PUBLIC_DIR};
use oneburst_appliance::firewall::Members;
use oneburst_appliance::{ContextSource, ThisVm, clock, process};
use oneburst_cluster::Config;
use oneburst_model::{Problem, channel};
use oneburst_onegate::Context;
use oneburst_planner::{Memory, StepResult, plan};
use oneburst_services::{SiteServices, SiteThread};
use oneburst_slurm::Slurm;

use crate::config::Setup;
use crate::config::file_record::FileRecord;
use crate::config::slurm_files::{STATE_DIR, SlurmFiles};
use crate::provider::direct::{self, Direct};
use crate::provider::oneflow::OneFlow;
use crate::provider::{Executor, Provider};
use crate::serve::dashboard::Dashboard;
use crate::serve::socket::{self, CommandSocket, Request};
use crate::slurmctld::attached::AttachedSlurmctld;
use crate::slurmctld::managed::ManagedSlurmctld;
use crate::slurmctld::{QueueObserver, Slurmctld};
use crate::store::report::Report;
use crate::store::{self, attachment, state};
use crate::usage::{self, Meter};
use context_watch::ContextWatch;
use identity::Identity;
use journal::Journal;
use pace::{Cause, Pace, Urgency};
use rollout::ConfigStatus;
use state_files::StateFiles;

const SLURM_COMMAND_LIMIT: Duration = Duration::from_secs(20);

/// The configuration that the agent runs on.
pub fn load_setup(context: &Context) -> anyhow::Result<Setup> {
    Ok(rollout::at_start(context, &FileRecord::load())?.0)
}

pub fn load_config(context: &Context) -> anyhow::Result<Config> {
    Ok(load_setup(context)?.config)
}

/// Returns only if the agent cannot work, or must start afresh for a restore.
pub async fn run(source: &ContextSource) -> anyhow::Result<()> {
    let _lock = process::become_the_agent()?;
    let work = async {
        reported(check_is_attached())?;
        match source.context().is_ok_and(|context| direct::is_deployed(&context)) {
            true => reported(start_direct(source).await)?.run().await,
            false => reported(start_with_oneflow(source).await)?.run().await,
        }
    };
    tokio::task::LocalSet::new().run_until(work).await
}

/// Started on a site's head node before `attach`, the agent would take the host's Slurm over.
fn check_is_attached() -> anyhow::Result<()> {
    anyhow::ensure!(
        attachment::is_attached() || !Setup::is_for_a_site(),
        "this host is not attached yet: run `oneburst attach`"
    );
    Ok(())
}

/// Has `status` say why the agent cannot start.
fn reported<T>(started: anyhow::Result<T>) -> anyhow::Result<T> {
    started.inspect_err(|error| {
        let problems = vec![format!("the agent cannot start: {error:#}")];
        Report { written_at_ms: clock::wall(), problems, ..Report::default() }.save().ok();
    })
}

async fn start_with_oneflow(source: &ContextSource) -> anyhow::Result<Agent<OneFlow>> {
    let ThisVm { context, gate } = source.open()?;
    let provider = OneFlow::new(gate);
    if let Err(error) = lasting::take_up_state(&context).await {
        provider.refuse_to_start(&error.to_string()).await;
        return Err(error);
    }
    let (state_files, record) = open_files().await?;
    match rollout::at_start(&context, &record) {
        Ok(setup) => Agent::new(provider, ContextWatch::new(source, context), record, setup, state_files),
        Err(error) => {
            provider.publish_failure_to_start(&error.to_string()).await;
            Err(error.into())
        }
    }
}

async fn start_direct(source: &ContextSource) -> anyhow::Result<Agent<Direct>> {
    let context = source.context()?;
    if let Err(error) = lasting::take_up_state(&context).await {
        direct::refuse_to_start(&context, &error.to_string()).await;
        return Err(error);
    }
    let (state_files, record) = open_files().await?;
    let setup = rollout::at_start(&context, &record)?;
    let (config, dir) = (&setup.0.config, direct::dir());
    let provider = match &config.attach {
        Some(attach) => Direct::start(&dir, config, &context, attach.port, attachment::take_is_new())?,
        None => Direct::start(&dir, config, &context, channel::PORT, !record.on_disk().has_main())?,
    };
    Agent::new(provider, ContextWatch::new(source, context), record, setup, state_files)
}

async fn open_files() -> anyhow::Result<(StateFiles, FileRecord)> {
    if !attachment::is_attached() {
        if !FileRecord::load().on_disk().has_main() {
            firewall::enable_by_default()?;
        }
        oneburst_services::finish_restore().await?;
        store::reserve::attend();
    }
    files::make_dir(store::DIR, PUBLIC_DIR)?;
    Ok((StateFiles::examine(), FileRecord::load()))
}

struct Agent<P> {
    context: ContextWatch,
    setup: Setup,
    config_status: ConfigStatus,
    trial: lasting::Trial,
    data_copies: data_copies::DataCopies,
    /// `None` until the controller has its name and its key.
    identity: Option<Identity>,

    provider: Rc<P>,
    executor: Rc<Executor<P>>,
    slurm: Slurm,
    queue: QueueObserver,
    /// The configuration that `queue` was last told of.
    observed_files: SlurmFiles,
    slurmctld: Slurmctld,
    site: Arc<SiteServices>,
    /// `None` only while the site's services are being replaced.
    site_thread: Option<SiteThread>,
    /// The addresses of the nodes that are no VMs of oneburst's, as of the last reading of Slurm.
    other_nodes: Members,

    memory: Memory,
    /// What came of steps that the next plan has yet to hear of.
    results: Vec<StepResult>,
    journal: Journal,
    meter: Meter,
    state_files: StateFiles,
    pace: Pace,

    commands: CommandSocket,
    dashboard: Dashboard,
    report: Report,
    /// What this turn has found wrong so far, and what the last one found.
    problems: Vec<Problem>,
    earlier_problems: Vec<Problem>,
}

impl<P: Provider> Agent<P> {
    fn new(
        provider: P,
        context: ContextWatch,
        record: FileRecord,
        (setup, config_status): (Setup, ConfigStatus),
        state_files: StateFiles,
    ) -> anyhow::Result<Self> {
        let (site, site_thread) = SiteServices::start(&setup.config)?;
        let slurm = attachment::slurm().with_limit(SLURM_COMMAND_LIMIT);
        let slurmctld = match attachment::is_attached() {
            true => Slurmctld::Attached(AttachedSlurmctld::new(&setup)?.into()),
            false => Slurmctld::Managed(ManagedSlurmctld::new(slurm.clone(), record).into()),
        };
        let provider = Rc::new(provider);
        let running = Rc::clone(&provider);
        tokio::task::spawn_local(async move { running.run().await });
        Ok(Self {
            executor: Executor::new(Rc::clone(&provider)),
            queue: QueueObserver::new(slurm.clone(), STATE_DIR),
            observed_files: SlurmFiles::default(),
            pace: Pace::new(slurmctld.attached().is_some()),
            slurmctld,
            site_thread: Some(site_thread),
            other_nodes: Members::new(),
            identity: None,
            trial: Default::default(),
            data_copies: Default::default(),
            memory: state::load(Path::new(store::DIR), clock::now()),
            results: Vec::new(),
            journal: Journal::new(store::DIR),
            meter: Meter::open(usage::record::DIR, clock::now()),
            commands: CommandSocket::listen(&socket::path())?,
            dashboard: Dashboard::start(&setup)?,
            report: Report { cluster: setup.config.name.clone(), source: P::SOURCE.to_owned(), ..Report::default() },
            problems: Vec::new(),
            earlier_problems: Vec::new(),
            context,
            setup,
            config_status,
            state_files,
            provider,
            slurm,
            site,
        })
    }

    async fn run(mut self) -> anyhow::Result<()> {
        while !oneburst_services::is_restore_staged() {
            anyhow::ensure!(
                self.site_thread.as_ref().is_some_and(|thread| !thread.has_crashed()),
                "the site's services have crashed"
            );
            self.report_on_restore().await;
            process::report_alive(self.report.problems.first().map_or("running", String::as_str));
            let urgency = self.turn().await;
            let has_a_caller =
                || self.commands.has_caller(Request::ApplyConfig) || oneburst_services::is_restore_staged();
            let cause = || Cause {
                has_news: self.provider.has_news() || self.site.has_news(),
                has_work: self.queue.may_have_new_jobs() || has_a_caller(),
                has_change: self.queue.may_have_changed(),
            };
            self.pace.wait(urgency, cause).await;
        }
        tracing::info!("a backup waits to be restored; ending, to be started again");
        self.stop_site().await;
        Ok(())
    }

    async fn turn(&mut self) -> Urgency {
        self.problems.clear();
        self.follow_context();
        let full_disk = self.slurmctld.attached().is_none().then(store::reserve::attend).flatten();
        self.keep_firewall().await;
        self.keep_daemons_running().await;
        self.follow_private_data();
        self.problems.extend(full_disk.map(Problem::new));
        let queue = self.read_queue().await;
        if queue.is_ok() && self.queue.tracker.was_routine() {
            self.pace.exempt_turn_so_far();
        }
        if !(self.is_on_trial() && self.config_status.has_accepted()) && self.reconsider_setup(queue.is_ok()).await {
            // What a check costs is not to be made up for by scaling more slowly.
            self.pace = Pace::new(self.slurmctld.attached().is_some());
            return Urgency::Now;
        }
        self.problems.extend(self.config_status.problem().map(Problem::new));
        if let Ok(queue) = &queue {
            self.note_other_nodes(queue);
            self.publish_cluster();
        }
        self.provider.publish_problem(self.problems.first().map(|problem| problem.text.as_str()));

        let mut snapshot = self.take_snapshot(queue);
        let now = clock::now();
        self.report.spending = self.meter.count(&snapshot, &self.setup.config, now);
        snapshot.over_budget = self.report.spending.over_budget;
        let mut plan = plan(&snapshot, &self.setup.config, &self.memory, now);
        self.meter.follow(&plan, &snapshot, &self.setup.config, self.report.private.usage, now);
        self.executor.review(&plan.withdrawn);
        let has_new_steps = self.apply(&mut plan, snapshot.queue.as_ref(), now).await;
        if let Some(summary) = &plan.summary {
            self.provider.inspect(&plan.inspect);
            self.follow_orders(summary);
        }
        if plan.read_cloud_soon {
            self.provider.hurry();
        }
        let slurm_should_answer = snapshot.queue.is_none() && self.slurmctld.is_running();
        let urgency = match has_new_steps {
            true => Urgency::Now,
            false if plan.read_queue_soon || slurm_should_answer => Urgency::Soon,
            false => Urgency::None,
        };
        self.write_report(plan, snapshot.queue.as_ref());
        urgency
    }

    /// Answers `oneburst restore` once the restored services have been tried. No backup may be staged.
    async fn report_on_restore(&self) {
        if self.site.is_settled()
            && let Some(caller) = self.commands.begin(Request::FinishRestore).await
        {
            caller.answer(&self.site.troubles()).await;
        }
    }

    async fn stop_site(&mut self) {
        if let Some(thread) = self.site_thread.take() {
            thread.stop().await;
        }
    }
}
