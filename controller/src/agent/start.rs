//! Starts the agent: takes up the controller's stored state, and chooses the provider.

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use oneburst_appliance::files::{self, PUBLIC_DIR};
use oneburst_appliance::{ContextSource, ThisVm, clock, process};
use oneburst_onegate::Context;

use super::apply::Applier;
use super::context_watch::ContextWatch;
use super::pace::Pace;
use super::services::Services;
use super::{Agent, firewall, persistent_state};
use crate::changes::config_rollout::Configuration;
use crate::mode::{self, Mode, ProviderKind};
use crate::provider::Provider;
use crate::provider::direct::{self, Direct};
use crate::provider::oneflow::OneFlow;
use crate::serve::dashboard::Dashboard;
use crate::serve::socket::{self, CommandSocket};
use crate::slurmctld::{self, QueueObserver};
use crate::standby;
use crate::store::report::Report;
use crate::store::{self, attachment, state};
use crate::usage::{self, Meter};
use crate::workers::{Authority, Credentials, Workers};

/// Returns only if the agent cannot work, or must start afresh for a restore.
pub async fn run(source: &ContextSource) -> anyhow::Result<()> {
    let _lock = process::become_the_agent()?;
    let work = async {
        mode::ensure_attached_if_configured().inspect_err(report_failure)?;
        let context = source.context().map_err(anyhow::Error::from).inspect_err(report_failure)?;
        let mode = Mode::resolve(&context);
        match mode.provider {
            ProviderKind::Direct => start_direct(mode, source, context).await.inspect_err(report_failure)?.run().await,
            ProviderKind::OneFlow => start_oneflow(mode, source).await.inspect_err(report_failure)?.run().await,
        }
    };
    tokio::task::LocalSet::new().run_until(work).await
}

/// Has `status` say why the agent cannot start.
fn report_failure(error: &anyhow::Error) {
    let problems = vec![format!("the agent cannot start: {error:#}")];
    Report { written_at_ms: clock::wall(), problems, ..Report::default() }.save().ok();
}

async fn start_oneflow(mode: Mode, source: &ContextSource) -> anyhow::Result<Agent<OneFlow>> {
    let ThisVm { context, gate } = source.open()?;
    let provider = OneFlow::new(gate.clone());
    if let Err(error) = persistent_state::take_up(mode, &context).await {
        provider.refuse_to_start(&error.to_string()).await;
        return Err(error);
    }
    prepare_files(mode).await?;
    match Configuration::load(mode, &context) {
        Ok(configuration) => {
            Agent::new(mode, provider, Credentials::OneGate(gate), ContextWatch::new(source, context), configuration)
        }
        Err(error) => {
            provider.publish_failure_to_start(&error.to_string()).await;
            Err(error)
        }
    }
}

async fn start_direct(mode: Mode, source: &ContextSource, mut context: Context) -> anyhow::Result<Agent<Direct>> {
    if mode.is_mirrored {
        if let Err(error) = standby::until_primary(source).await {
            direct::refuse_to_start(&context, &format!("{error:#}")).await;
            return Err(error);
        }
        // A standby may have waited for months.
        context = source.context()?;
    }
    if let Err(error) = persistent_state::take_up(mode, &context).await {
        direct::refuse_to_start(&context, &error.to_string()).await;
        return Err(error);
    }
    prepare_files(mode).await?;
    let configuration = Configuration::load(mode, &context)?;
    let config = &configuration.accepted().config;
    let is_new = if mode.owns_host() { slurmctld::is_new_cluster() } else { attachment::take_is_new() };
    let provider = Direct::start(&direct::dir(), config, &context, is_new)?;
    Agent::new(mode, provider, Credentials::JoinTokens, ContextWatch::new(source, context), configuration)
}

/// Finishes a restore, and sets damaged files aside. It comes before any stored file is loaded.
async fn prepare_files(mode: Mode) -> anyhow::Result<()> {
    if mode.owns_host() {
        if slurmctld::is_new_cluster() {
            firewall::enable_by_default()?;
        }
        oneburst_services::finish_restore().await?;
        store::disk_reserve::maintain();
    }
    files::make_dir(store::DIR, PUBLIC_DIR)?;
    store::set_aside_damaged_files()
}

impl<P: Provider> Agent<P> {
    fn new(
        mode: Mode,
        provider: P,
        credentials: Credentials,
        context: ContextWatch,
        configuration: Configuration,
    ) -> anyhow::Result<Self> {
        let setup = Rc::clone(configuration.accepted());
        let provider = Rc::new(provider);
        let applier = Applier::new(mode, &setup, &provider)?;
        let running = Rc::clone(&provider);
        tokio::task::spawn_local(async move { running.run().await });
        let authority = Authority::load_or_create()?;
        let workers = Workers::start(&setup.config, Arc::clone(&authority), credentials)?;
        Ok(Self {
            mode,
            context,
            configuration,
            rollout_caller: None,
            upgrade_check: Default::default(),
            data_copies: Default::default(),
            has_asked_for_a_reboot: false,
            provider,
            queue: QueueObserver::new(applier.slurmctld.state()),
            services: Services::start(&setup.config, &workers)?,
            workers,
            authority,
            joins: Default::default(),
            other_nodes: Default::default(),
            memory: state::load(Path::new(store::DIR), clock::now()),
            applier,
            meter: Meter::open(usage::record::DIR, clock::now()),
            pace: Pace::new(mode),
            commands: CommandSocket::listen(&socket::path())?,
            dashboard: Dashboard::start(&setup)?,
            report: Report { source: P::SOURCE.to_owned(), ..Report::default() },
            awaits_probes: false,
            problems: Vec::new(),
            earlier_problems: Vec::new(),
        })
    }
}
