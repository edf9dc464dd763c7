//! `oneburst plan`.

use std::path::Path;
use std::time::Duration;

use oneburst_appliance::{ContextSource, clock};
use oneburst_cluster::Config;
use oneburst_planner::{Snapshot, Step, plan};
use oneburst_slurm::Slurm;
use serde_json::json;

use super::{Format, require_root};
use crate::agent::load_config;
use crate::config::file_record::FileRecord;
use crate::config::slurm_files::STATE_DIR;
use crate::provider::Provider;
use crate::provider::direct::{self, Direct};
use crate::provider::oneflow::OneFlow;
use crate::slurmctld::QueueObserver;
use crate::store::{self, orders, state};

/// A missing VM takes three readings to be noticed, suspected and confirmed.
const READINGS: usize = 3;
const BETWEEN_READINGS: Duration = Duration::from_millis(550);

pub async fn show(source: &ContextSource, format: Format) -> anyhow::Result<()> {
    require_root("ask the cloud; `oneburst status` and `oneburst events` work for every user")?;
    let context = source.context()?;
    let config = load_config(&context)?;
    let steps = match direct::is_deployed(&context) {
        true => next_steps(Direct::open(&direct::dir(), &config, &context)?, &config).await?,
        false => next_steps(OneFlow::new(source.open()?.gate), &config).await?,
    };
    format.print(&json!({ "steps": steps }), || match steps.is_empty() {
        true => "Nothing to do.".to_owned(),
        false => steps.iter().map(|step| format!("{step}\n")).collect(),
    })
}

async fn next_steps(provider: impl Provider, config: &Config) -> anyhow::Result<Vec<Step>> {
    let dir = Path::new(store::DIR);
    let record = FileRecord::load();
    let mut observer = QueueObserver::new(Slurm::local(), STATE_DIR);
    observer.follow(record.in_force());
    let mut memory = state::load(dir, clock::now());
    let mut steps = Vec::new();
    for reading in 0..READINGS {
        let pools = record.on_disk().pools();
        let snapshot = Snapshot {
            queue: Some(observer.read().await?),
            cloud: Some(provider.read_everything().await?),
            orders: orders::load(dir, pools.iter().flatten()),
            pools,
            shapes: record.on_disk().shapes(),
            preemptible: observer.preemptible().clone(),
            ..Snapshot::default()
        };
        let plan = plan(&snapshot, config, &memory, clock::now());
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
