//! `oneburst pool`.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::Subcommand;
use oneburst_model::{PoolName, roughly};
use oneburst_planner::{PoolSummary, Refresh};

use super::require_root;
use crate::store::report::Report;
use crate::store::{self, orders};

/// A turn of the agent's loop can wait this long for a Slurm that does not answer.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Subcommand)]
pub enum Command {
    /// Neither add nor remove VMs of a pool. Its jobs run on, and nodes of lost VMs are still removed
    #[command(after_help = "Example:\n  sudo oneburst pool pause gpu")]
    Pause { name: String },
    /// Scale a paused pool again
    #[command(after_help = "Example:\n  sudo oneburst pool resume gpu")]
    Resume { name: String },
    /// End a pool's back-off now, once the cause of its failures has been mended
    #[command(after_help = "Example:\n  sudo oneburst pool retry gpu")]
    Retry { name: String },
    /// Replace a pool's VMs as their jobs end, a quarter at a time, so that a new image or size rolls out
    ///
    /// A login node is replaced when nobody is logged in to it or has a program running there.
    #[command(after_help = "Example:\n  sudo oneburst pool refresh worker")]
    Refresh {
        name: String,
        /// Stop a refresh that is under way
        #[arg(long)]
        cancel: bool,
        /// Drain all the pool's nodes together. Login nodes are replaced right away, which ends their sessions
        #[arg(long, conflicts_with = "cancel")]
        at_once: bool,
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
        let (Self::Pause { name } | Self::Resume { name } | Self::Retry { name } | Self::Refresh { name, .. }) = &self;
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
            Self::Retry { .. } => {
                retry(dir, name)?;
                if pool.paused {
                    println!(
                        "Pool {name} has forgotten its failures, and is paused. Run `oneburst pool resume {name}`."
                    );
                } else {
                    println!("Pool {name} has forgotten its failures, and asks for any VMs that it needs now.");
                }
            }
            Self::Refresh { at_once, .. } => {
                let up_to = pool.newest_vm.with_context(|| format!("pool {name} has never had a VM"))?;
                orders::start_refresh(dir, name, Refresh { up_to, size: pool.vms, at_once })?;
                let is_login = Report::load()?.summary.login.is_some_and(|login| login.name == *name);
                let what = match (is_login, at_once) {
                    (true, true) => "The login nodes will all be replaced now, which ends their sessions.".to_owned(),
                    (true, false) => "Each login node will be replaced once its agent reports that nobody uses it; \
                                      --at-once does not wait for that."
                        .to_owned(),
                    (false, _) => format!("The VMs of pool {name} will be replaced as their jobs end."),
                };
                println!("{what} `oneburst status` shows how far it is.");
            }
        }
        Ok(())
    }
}

/// Returns once the agent has ended the pool's back-off.
fn retry(dir: &Path, pool: &PoolName) -> anyhow::Result<()> {
    orders::set_retry(dir, pool, true)?;
    let began = Instant::now();
    while orders::is_retry_due(dir, pool) {
        if began.elapsed() > RETRY_TIMEOUT {
            orders::set_retry(dir, pool, false)?;
            anyhow::bail!("the agent has not taken the order within {}; see `oneburst status`", roughly(RETRY_TIMEOUT));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}
