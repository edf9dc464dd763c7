//! `oneburst plan`.

use std::path::Path;
use std::time::Duration;

use oneburst_appliance::ContextSource;
use oneburst_slurm::Slurm;
use serde_json::json;

use super::{Format, require_root};
use crate::agent::{SLURM_CONF, load_config};
use crate::observe::{CloudReader, QueueObserver};
use crate::plan::plan;
use crate::slurm_conf::read_shapes;
use crate::snapshot::Snapshot;
use crate::store::{self, orders, state};
use crate::time::Time;

/// A missing VM takes three readings to be noticed, suspected and confirmed.
const READINGS: usize = 3;
const BETWEEN_READINGS: Duration = Duration::from_millis(550);

pub async fn show(source: &ContextSource, format: Format) -> anyhow::Result<()> {
    require_root("ask OneGate; `oneburst status` and `oneburst events` work for every user")?;
    let vm = source.open()?;
    let (config, dir) = (load_config(&vm)?, Path::new(store::DIR));
    let (mut queue, reader) = (QueueObserver::new(Slurm::local()), CloudReader::new(&vm.gate));
    let (mut memory, mut steps) = (state::load(dir), Vec::new());
    for reading in 0..READINGS {
        let (queue, cloud) = (queue.read().await?, reader.everything().await?);
        let snapshot = Snapshot {
            orders: orders::load(dir, cloud.roles.keys()),
            shapes: read_shapes(&std::fs::read_to_string(SLURM_CONF).unwrap_or_default()),
            cloud: Some(cloud.into()),
            queue: Some(queue),
            ..Snapshot::default()
        };
        let plan = plan(&snapshot, &config, &memory, Time::now());
        let new: Vec<_> = plan.steps.into_iter().filter(|step| !steps.contains(step)).collect();
        steps.extend(new);
        memory = plan.memory;
        if reading > 0 && !plan.read_cloud_soon && !plan.read_queue_soon {
            break;
        }
        tokio::time::sleep(BETWEEN_READINGS).await;
    }
    format.print(&json!({ "steps": steps }), || match steps.is_empty() {
        true => "Nothing to do.".to_owned(),
        false => steps.iter().map(|step| format!("{step}\n")).collect(),
    })
}
