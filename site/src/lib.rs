//! What people need in order to work on a cluster: users, names, shared storage, InfiniBand, accounting and backups.
//!
//! On the controller [`SiteServices`] runs the servers and makes the site record. Each worker gets that record as part
//! of the cluster record, follows it in [`worker::prepare`], and hears of later changes through the controller's feed.

mod accounting;
mod administrators;
mod backup;
mod cli;
mod directory;
pub mod doctor;
mod error;
mod feed;
mod feed_server;
mod infiniband;
mod local_users;
pub mod login;
mod login_rules;
mod mail;
pub mod names;
mod notice;
mod probes;
mod record;
pub mod root_keys;
mod services;
mod settings;
mod sshd;
pub mod state;
mod storage;
mod system;
mod used_ids;
pub mod worker;

pub use backup::{Contents, OpenedBackup, back_up, confirm_restore, finish_restore, is_restore_staged};
pub use cli::Command;
pub use error::{Error, Result};
pub use feed::PORT as FEED_PORT;
pub use services::{SiteOffer, SiteServices, SiteThread};

/// Holds all that must outlive the controller's boot: the directory, its certificates and the database.
const STATE_DIR: &str = "/var/lib/oneburst/site";
