//! What both agents do to their VM.

pub mod backoff;
pub mod clock;
mod context;
pub mod daemon;
pub mod doctor;
mod error;
pub mod files;
pub mod firewall;
pub mod guest;
pub mod host;
pub mod manuals;
pub mod munge;
pub mod named_files;
pub mod private_reports;
pub mod probe;
pub mod process;
pub mod rate_limiter;
pub mod software;
pub mod store;

pub use context::{ContextSource, ThisVm};
pub use error::{Error, Result};

/// Each VM's own list of GPUs, which the served gres.conf includes. It must exist, even if empty.
pub const LOCAL_GRES_FILE: &str = "/etc/slurm/gres.local";
/// Holds what an agent knows for the length of one boot.
pub const RUN_DIR: &str = "/run/oneburst";
/// Holds the context that `oneburst attach` makes for a site's head node, which is no VM of oneburst's.
pub const ATTACHED_DIR: &str = "/var/lib/oneburst/attached";
pub const LOG_DIR: &str = "/var/log/oneburst";
/// What a login shows. PAM reads every file in that folder.
pub const GREETING_FILE: &str = "/run/motd.d/oneburst";
