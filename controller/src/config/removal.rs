//! Refuses to remove a pool, or one of its clouds, while a job waits that nothing else could run.

use oneburst_appliance::clock;
use oneburst_cluster::{Config, Pool, ProviderKind};
use oneburst_model::{PoolName, count};
use oneburst_planner::{Queue, Shapes, jobs_stranded_by};
use oneburst_slurm::{QueueReader, Slurm};

use super::slurm_files::SlurmFiles;

const MOST_JOBS_NAMED: usize = 5;

/// A change that takes pools or clouds away.
#[derive(Debug, PartialEq)]
pub struct Removal {
    old: Config,
    new: Config,
    pools: Vec<PoolName>,
    /// Each pool and each cloud that goes, in words.
    losses: Vec<String>,
    shapes: Shapes,
    /// The partitions that oneburst has made. A job that names any other may run on a site's own nodes.
    own_partitions: Vec<String>,
}

impl Removal {
    /// `None` if the change removes nothing.
    pub fn between((old, files): (&Config, &SlurmFiles), new: &Config) -> Option<Self> {
        // A OneFlow role that the file no longer names keeps its VMs. `deploy` removes it only once its `max` is 0.
        let goes = |(name, pool): &(&PoolName, &Pool)| {
            new.pool(name.as_str()).is_none() && (old.provider() == ProviderKind::Direct || pool.max == Some(0))
        };
        let pools: Vec<_> = old.worker_pools().filter(goes).map(|(name, _)| name.clone()).collect();
        let mut losses: Vec<_> = pools.iter().map(|name| format!("pool {name}")).collect();
        for (name, pool) in old.worker_pools() {
            let is_dropped = |cloud: &&_| new.pool(name.as_str()).is_some_and(|kept| !kept.clouds.contains(*cloud));
            losses.extend(pool.clouds.iter().filter(is_dropped).map(|cloud| format!("cloud {cloud} of pool {name}")));
        }
        (!losses.is_empty()).then(|| Self {
            old: old.clone(),
            new: new.clone(),
            pools,
            losses,
            shapes: files.shapes(),
            own_partitions: files.values_of("PartitionName"),
        })
    }

    pub async fn refusal(&self, slurm: &Slurm) -> oneburst_slurm::Result<Option<String>> {
        let mut jobs = QueueReader::default().read(slurm).await?;
        jobs.retain(|job| job.request.partitions.iter().all(|name| self.own_partitions.contains(name)));
        let (partitions, scheduling) = tokio::try_join!(slurm.partitions(), slurm.scheduling())?;
        let queue = Queue { jobs, partitions, scheduling, ..Queue::default() };
        let stranded = jobs_stranded_by(&self.old, &self.new, &self.pools, &queue, &self.shapes, clock::now());
        if stranded.is_empty() {
            return Ok(None);
        }
        let named: Vec<_> = stranded.iter().take(MOST_JOBS_NAMED).map(ToString::to_string).collect();
        let others = if stranded.len() > named.len() { " and others" } else { "" };
        Ok(Some(format!(
            "removing {} would strand {} that nothing else could run ({}{others}): first let them start, change them \
             with `scontrol update`, or cancel them. A partition with State = \"DRAIN\" takes no new ones meanwhile",
            self.losses.join(" and "),
            count(stranded.len(), "waiting job"),
            named.join(", ")
        )))
    }
}
