//! What makes a VM usable by people: its users, who may log in, and its shared file systems.

pub mod directory;
pub mod doctor;
pub mod error;
pub mod infiniband;
pub mod local_users;
pub mod login_rules;
pub mod node_logins;
pub mod notice;
pub mod record;
pub mod room;
pub mod root_keys;
pub mod slurm_key;
pub mod sshd;
pub mod storage;
pub mod system;

pub use error::{Error, Result};

/// Holds all that must outlive the controller's boot: the directory, its certificates and the database.
pub const STATE_DIR: &str = "/var/lib/oneburst/site";
