//! `oneburst pool`.

use std::path::Path;

use anyhow::Context;
use clap::Subcommand;
use oneburst_planner::{PoolSummary, Refresh};

use super::require_root;
use crate::store::report::Report;
use crate::store::{self, orders};

#[derive(Subcommand)]
pub enum Command {
    /// Neither add nor remove VMs of a pool. Its jobs run on, and nodes of lost VMs are still removed
    #[command(after_help = "Example:\n  sudo oneburst pool pause gpu")]
    Pause { name: String },
    /// Scale a paused pool again
    #[command(after_help = "Example:\n  sudo oneburst pool resume gpu")]
    Resume { name: String },
    /// Replace a pool's VMs as their jobs end, a quarter at a time, so that a new image or size rolls out
    #[command(after_help = "Example:\n  sudo oneburst pool refresh worker")]
    Refresh {
        name: String,
        /// Stop a refresh that is under way
        #[arg(long)]
        cancel: bool,
    },
}

/// The pool of that name, as the agent last saw it.
pub(super) fn find_pool(name: &str) -> anyhow::Result<PoolSummary> {
    let summary = Report::load()?.summary;
    let pools: Vec<_> = summary.pools.into_iter().chain(summary.login).collect();
    pools.iter().find(|pool| pool.name.as_str().eq_ignore_ascii_case(name.trim())).cloned().with_context(|| {
        let known: Vec<_> = pools.iter().map(|pool| pool.name.as_str()).collect();
        format!("there is no pool {name:?}; the pools are: {}", known.join(", "))
    })
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        require_root("change a pool")?;
        let (Self::Pause { name } | Self::Resume { name } | Self::Refresh { name, .. }) = &self;
        let pool = find_pool(name)?;
        let dir = Path::new(store::DIR);
        let name = &pool.name;
        match self {
            Self::Pause { .. } => {
                orders::set_paused(dir, name, true)?;
                println!("Pool {name} is paused. `oneburst pool resume {name}` restarts its scaling.");
            }
            Self::Resume { .. } => {
                orders::set_paused(dir, name, false)?;
                println!("Pool {name} is no longer paused.");
            }
            Self::Refresh { cancel: true, .. } => {
                orders::end_refresh(dir, name)?;
                println!("Pool {name} keeps the VMs that it has.");
            }
            Self::Refresh { .. } => {
                let up_to = pool.newest_vm.with_context(|| format!("pool {name} has never had a VM"))?;
                orders::start_refresh(dir, name, Refresh { up_to, size: pool.vms, at_once: false })?;
                println!(
                    "The VMs of pool {name} will be replaced as their jobs end. `oneburst status` shows how far it is."
                );
            }
        }
        Ok(())
    }
}
