//! What both agents do to their VM, and what they must agree on.

mod context;
pub mod daemon;
pub mod doctor;
mod error;
pub mod files;
pub mod host;
pub mod manuals;
mod mark;
pub mod munge;
pub mod process;
mod program;
pub mod record;
mod tag;

pub use context::{ContextSource, ThisVm};
pub use error::{Error, Result};
pub use mark::{Mark, printable};
pub use tag::NodeTag;

/// The controller's host name, on every VM.
pub const CONTROLLER_HOST: &str = "slurm-one-controller";
/// The feature that every worker has.
pub const COMMON_FEATURE: &str = "one";
/// Each VM's own list of GPUs, which the served gres.conf includes. It must exist, even if empty.
pub const LOCAL_GRES_FILE: &str = "/etc/slurm/gres.local";
/// Holds what an agent knows for the length of one boot.
pub const RUN_DIR: &str = "/run/oneburst";
pub const LOG_DIR: &str = "/var/log/oneburst";
