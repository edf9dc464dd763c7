//! `oneburst plan`.

use std::path::Path;
use std::time::Duration;

use oneburst_appliance::{ContextSource, clock};
use oneburst_planner::{Snapshot, Step, plan};
use oneburst_slurm::Slurm;
use serde_json::json;

use super::{Format, require_root};
use crate::agent::load_setup;
use crate::config::Setup;
use crate::config::file_record::FileRecord;
use crate::config::slurm_files::STATE_DIR;
use crate::provider::Provider;
use crate::provider::direct::{self, Direct};
use crate::provider::oneflow::OneFlow;
use crate::slurmctld::QueueObserver;
use crate::slurmctld::attached::AttachedSlurmctld;
use crate::store::report::Report;
use crate::store::{self, attachment, orders, state};

/// A missing VM takes three readings to be noticed, suspected and confirmed.
const READINGS: usize = 3;
const BETWEEN_READINGS: Duration = Duration::from_millis(550);

pub async fn show(source: &ContextSource, format: Format) -> anyhow::Result<()> {
    require_root("ask the cloud; `oneburst status` and `oneburst events` work for every user")?;
    let context = source.context()?;
    let setup = load_setup(&context)?;
    let is_stopping = context.get(oneburst_model::lasting::STOP_VARIABLE).is_some();
    let steps = match direct::is_deployed(&context) {
        true => next_steps(Direct::open(&direct::dir(), &setup.config, &context)?, &setup, is_stopping).await?,
        false => next_steps(OneFlow::new(source.open()?.gate), &setup, is_stopping).await?,
    };
    format.print(&json!({ "steps": steps }), || match steps.is_empty() {
        true => "Nothing to do.".to_owned(),
        false => steps.iter().map(|step| format!("{step}\n")).collect(),
    })
}

async fn next_steps(provider: impl Provider, setup: &Setup, is_stopping: bool) -> anyhow::Result<Vec<Step>> {
    let dir = Path::new(store::DIR);
    let record = FileRecord::load();
    let mut observer = QueueObserver::new(Slurm::local(), STATE_DIR);
    let files = match attachment::is_attached() {
        true => {
            let site = AttachedSlurmctld::new(setup)?;
            observer.follow_site(site.slurm(), site.pools(), None);
            (Some(site.pools().clone()), site.shapes())
        }
        false => {
            observer.follow(record.in_force());
            (record.on_disk().pools(), record.on_disk().shapes())
        }
    };
    let mut memory = state::load(dir, clock::now());
    let mut steps = Vec::new();
    for reading in 0..READINGS {
        let (pools, shapes) = files.clone();
        let queue = observer.read().await?;
        provider.take_nodes(&queue.nodes);
        let snapshot = Snapshot {
            queue: Some(queue),
            cloud: Some(provider.read_everything().await?),
            orders: orders::load(dir, pools.iter().flatten()),
            is_stopping,
            over_budget: Report::load().is_ok_and(|report| report.spending.over_budget),
            pools,
            shapes,
            preemptible: observer.preemptible().clone(),
            ..Snapshot::default()
        };
        let plan = plan(&snapshot, &setup.config, &memory, clock::now());
        let new: Vec<_> = plan.steps.into_iter().filter(|step| !steps.contains(step)).collect();
        steps.extend(new);
        memory = plan.memory;
        if reading > 0 && !plan.read_cloud_soon && !plan.read_queue_soon {
            break;
        }
        tokio::time::sleep(BETWEEN_READINGS).await;
    }
    Ok(steps)
}
