//! The controller's side of what people need on a cluster: users, shared storage, accounting, mail and backups.
//!
//! [`ClusterServices`] runs the servers, and makes the record of users and mounts that goes into each VM's assignment.

mod accounting;
mod administrators;
mod backup;
mod cli;
mod directory;
mod export;
mod mail;
mod output_pattern;
mod probes;
mod services;
mod settings;
pub mod state;
mod used_ids;

pub use backup::{Contents, OpenedBackup, back_up, confirm_restore, finish_restore, is_restore_staged};
pub use cli::Command;
pub use oneburst_appliance::guest::{Error, Result};
pub use services::{ClusterServices, ServicesOffer, ServicesThread};
