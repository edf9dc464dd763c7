//! The controller of a oneburst cluster: its agent, and the commands of `oneburst`.
//!
//! The [`agent`] turns a loop. It observes Slurm through [`slurmctld`] and the cloud through a [`provider`], has the
//! planner's crate decide, and applies the steps. `docs/developers/architecture.md` follows one job through the code.

pub mod agent;
mod changes;
pub mod commands;
pub mod config;
pub mod health;
pub mod mode;
pub mod provider;
pub mod serve;
pub mod slurmctld;
mod standby;
pub mod store;
mod usage;
pub mod workers;
