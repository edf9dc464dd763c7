//! What people need in order to work on a cluster: users, names, shared storage, InfiniBand, accounting and backups.
//!
//! On the controller [`SiteServices`] runs the servers and makes the site record. Each worker gets that record as part
//! of the cluster record, follows it in [`worker::prepare`], and hears of later changes through the controller's feed.

mod accounting;
mod administrators;
mod backup;
mod cli;
mod directory;
mod export;
mod feed;
mod feed_server;
pub mod login;
mod mail;
pub mod names;
mod probes;
mod services;
mod settings;
pub mod state;
mod used_ids;
pub mod worker;

pub use backup::{Contents, OpenedBackup, back_up, confirm_restore, finish_restore, is_restore_staged};
pub use cli::Command;
pub use feed::PORT as FEED_PORT;
pub use oneburst_appliance::guest::{Error, Result};
pub use services::{SiteOffer, SiteServices, SiteThread};
