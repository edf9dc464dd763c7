//! The controller's own files. Slurm and the cloud are the truth, so the agent can go on without any of them.
//!
//! Each durable file is read and written through a [`Store`](oneburst_appliance::store::Store). [`damage`] lists them,
//! with what it means to lose each.

pub mod attachment;
pub mod damage;
pub mod disk_reserve;
pub mod events;
pub mod orders;
pub mod privacy;
pub mod report;
pub mod state;

use std::path::Path;

use crate::config::Setup;
use crate::config::file_record::FileRecord;
use crate::slurmctld::attached;

/// Lasts across reboots.
pub const DIR: &str = "/var/lib/oneburst";

/// Sets aside the damaged ones among the files that commands read too, where damage is an error. The agent, `attach`
/// and `detach` call it before they load any. It fails for a file from a later release.
pub fn set_aside_damaged_files() -> anyhow::Result<()> {
    let dir = Path::new(DIR);
    FileRecord::store(dir).load_or_set_aside()?;
    Setup::set_aside_if_damaged()?;
    attachment::Attachment::store().load_or_set_aside()?;
    attached::Record::store().load_or_set_aside()?;
    orders::set_aside_damaged(dir)
}
