//! `oneburst plan`.

use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use oneburst_appliance::{ContextSource, clock, process};
use oneburst_onegate::Context;
use oneburst_planner::{Step, plan};
use serde_json::json;

use super::{Format, require_root};
use crate::agent::observe::{CloudProgress, Sources, WorkerFacts, observe};
use crate::config::Setup;
use crate::mode::{Mode, ProviderKind};
use crate::provider::direct::{self, Direct};
use crate::provider::oneflow::OneFlow;
use crate::provider::{CloudReading, Provider};
use crate::serve::socket::{self, Request};
use crate::slurmctld::{QueueObserver, Slurmctld};
use crate::store::report::Report;
use crate::store::{self, state};

/// A missing VM takes three readings to be noticed, suspected and confirmed.
const READINGS: usize = 3;
const PAUSE_BETWEEN_READINGS: Duration = Duration::from_millis(550);
/// An agent that takes longer is stuck, and the plan is made without the workers' reports.
const AGENT_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn show(source: &ContextSource, format: Format) -> anyhow::Result<()> {
    require_root("ask the cloud; `oneburst status` and `oneburst events` work for every user")?;
    let context = source.context()?;
    let setup = Setup::in_force(&context)?;
    let mode = Mode::resolve(&context);
    let steps = match mode.provider {
        ProviderKind::Direct => {
            next_steps(&Direct::open(&direct::dir(), &setup.config, &context)?, mode, &setup, &context).await?
        }
        ProviderKind::OneFlow => next_steps(&OneFlow::new(source.open()?.gate), mode, &setup, &context).await?,
    };
    format.print(&json!({ "steps": steps }), || {
        if steps.is_empty() {
            "Nothing to do.".to_owned()
        } else {
            steps.iter().map(|step| format!("{step}\n")).collect()
        }
    })
}

/// Observes and plans as the agent does, until no rule waits for another reading.
async fn next_steps(
    provider: &impl Provider,
    mode: Mode,
    setup: &Setup,
    context: &Context,
) -> anyhow::Result<Vec<Step>> {
    let mut slurmctld = Slurmctld::open(mode, setup)?;
    slurmctld.refresh().await?;
    let slurmctld = slurmctld.state(setup);
    let mut queue = QueueObserver::new(&slurmctld);
    let mut memory = state::load(Path::new(store::DIR), clock::now());
    let mut steps = Vec::new();
    let mut agent_answers = process::agent_runs();
    for reading in 0..READINGS {
        let workers = if agent_answers { ask_for_worker_facts().await } else { None };
        agent_answers = workers.is_some();
        let sources = Sources {
            context,
            config: &setup.config,
            slurmctld: &slurmctld,
            queue: &mut queue,
            over_budget: Report::load().is_ok_and(|report| report.spending.over_budget),
            workers: workers.unwrap_or_default(),
        };
        let observation = observe(sources, async || read_cloud(provider).await).await;
        if let Some(error) = observation.queue().err().or(observation.cloud_error.as_deref()) {
            return Err(anyhow!("{error}"));
        }
        let plan = plan(&observation.snapshot, &setup.config, &memory, clock::now());
        let new: Vec<_> = plan.steps.into_iter().filter(|step| !steps.contains(step)).collect();
        steps.extend(new);
        memory = plan.memory;
        if reading > 0 && !plan.read_cloud_soon && !plan.read_queue_soon {
            break;
        }
        tokio::time::sleep(PAUSE_BETWEEN_READINGS).await;
    }
    Ok(steps)
}

async fn ask_for_worker_facts() -> Option<WorkerFacts> {
    let begun = tokio::time::timeout(AGENT_TIMEOUT, socket::ask(&socket::path(), Request::ShowWorkers)).await.ok()?;
    begun.answer(AGENT_TIMEOUT).await
}

/// This process keeps no listing current, and takes no steps.
async fn read_cloud(provider: &impl Provider) -> CloudProgress {
    let reading = match provider.read_everything().await {
        Ok(listing) => CloudReading { listing: Some(listing), ..CloudReading::default() },
        Err(error) => CloudReading { error: Some(format!("{error:#}")), ..CloudReading::default() },
    };
    CloudProgress { reading, ..CloudProgress::default() }
}
