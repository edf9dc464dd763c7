//! A controller's side of `[controller] standby`: the mirror of its disks, and the election of the primary.
//!
//! Each controller runs a [`keeper`], a daemon apart from the agent, since the agent stands still whenever the disks
//! are frozen. The keeper follows the rules of [`election`]. The agent starts its work only once the keeper has made
//! this VM the primary, and then has its provider make the standby's VM. The two talk through the files of [`files`].

mod drbd;
mod election;
pub mod files;
pub mod keeper;
mod link_guard;
#[cfg(test)]
mod model;
mod watchdog;

use std::time::Duration;

use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::{ContextSource, clock, process};
use oneburst_model::VmId;
use oneburst_model::standby::OWN_ID_VARIABLE;
use oneburst_onegate::Context;
use tokio::time::sleep;

pub use self::drbd::{Link, check_is_installed};
use self::files::KeeperStatus;
pub use self::link_guard::Peer;
use crate::store::report::Report;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// This VM's id, if its context asks for disks that can be mirrored.
pub fn own_id(context: &Context) -> Option<VmId> {
    context.get(OWN_ID_VARIABLE)?.trim().parse().ok()
}

/// Whether this boot's disks are, or are to be, under the mirror. Disks that are mounted without it stay so until the
/// next boot.
pub fn is_mirrored(context: &Context) -> bool {
    own_id(context).is_some() && (KeeperStatus::load().is_some() || !oneburst_services::state::is_in_use())
}

pub async fn keep_the_keeper_running(source: &ContextSource) -> anyhow::Result<()> {
    let keeper = Daemon::mirror_keeper(source);
    if !keeper.is_running() {
        keeper.start().await?;
    }
    Ok(())
}

/// Returns once this VM is the primary. Until then `status` says what it waits for.
pub async fn until_primary(source: &ContextSource) -> anyhow::Result<()> {
    check_is_installed()?;
    loop {
        keep_the_keeper_running(source).await?;
        // The keeper takes its name a moment after it has started, and is not found before that.
        for _ in 0..10 {
            let status = KeeperStatus::load();
            if status.as_ref().is_some_and(|status| status.is_primary) {
                return Ok(());
            }
            let problems: Vec<_> =
                status.into_iter().flat_map(|status| [Some(status.waiting), status.trouble]).flatten().collect();
            process::report_alive(problems.first().map_or("starting the mirror", String::as_str));
            Report { written_at_ms: clock::wall(), problems, ..Report::default() }.save().ok();
            sleep(POLL_INTERVAL).await;
        }
    }
}
