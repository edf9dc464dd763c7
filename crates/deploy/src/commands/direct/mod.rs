//! The commands for a cluster file with `[clouds.NAME]`.
//!
//! The cluster's register is made first and deleted last. Its id is in the name of every VM and token, so a command that
//! is cut off leaves nothing that the next cannot find.

mod controller;
mod deploy;
mod destroy;
pub mod enrolment;
mod plan;
mod site;
mod stop;
mod upgrade;

use std::time::Duration;

use oneburst_cluster::Config;

pub use self::deploy::deploy;
pub use self::destroy::destroy;
pub use self::stop::{start, stop};
pub use self::upgrade::upgrade;
use super::lock::Lock;
use crate::{Console, Error};

/// Takes the cluster's lock, in the first cloud. Whatever was read before may have changed, and is to be read again.
async fn lock<'a>(
    sites: &'a [site::Site],
    config: &'a Config,
    command: &str,
    limit: Duration,
    console: &mut Console<'_>,
) -> Result<Lock<'a>, Error> {
    Lock::take(sites[0].holdings(&config.name).disks(), command, limit, console).await
}
