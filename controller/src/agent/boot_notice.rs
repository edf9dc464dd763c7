//! What `srun` and `salloc` say when a partition has too few nodes up. Slurm's own words are that a node is down.
//!
//! The submit filter reads the file. A line has a partition's name, how many nodes it has up, and the text.

use oneburst_appliance::files::{self, PUBLIC};
use oneburst_cluster::Config;
use oneburst_model::roughly;
use oneburst_planner::PoolSummary;

use super::greeting::{hides_partitions, members, partition_names};
use crate::config::job_settings::BOOT_NOTICE_FILE;

pub fn write(
    config: &Config,
    pools: &[PoolSummary],
    is_closed: bool,
    private_data: &str,
) -> oneburst_appliance::Result<()> {
    let line = |partition: &str| {
        let members = members(config, partition, pools);
        let nodes_up: u32 = members.iter().map(|pool| pool.idle + pool.busy).sum();
        format!("{partition} {nodes_up} {}\n", text(&members, is_closed))
    };
    let shown = if hides_partitions(private_data) { Vec::new() } else { partition_names(config, pools) };
    files::write(BOOT_NOTICE_FILE, shown.into_iter().map(line).collect::<String>(), PUBLIC).map(drop)
}

fn text(pools: &[&PoolSummary], is_closed: bool) -> String {
    let may_grow = |pool: &&&PoolSummary| {
        !is_closed && !pool.paused && !pool.backing_off && pool.max > Some(pool.idle + pool.busy)
    };
    let outlook = match pools.iter().filter(may_grow).map(|pool| pool.usual_boot_ms).max() {
        None => "and no VM can boot at the moment".to_owned(),
        Some(None) => "so VMs boot for it".to_owned(),
        Some(Some(ms)) => {
            format!(
                "so VMs boot for it, which usually takes {}",
                roughly(std::time::Duration::from_millis(ms.max(1000)))
            )
        }
    };
    format!("Too few nodes are up for this job, {outlook}. `oneburst why JOB` says more.")
}
