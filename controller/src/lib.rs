//! The controller of a oneburst cluster.
//!
//! Its loop has three steps. [`observe`] reads Slurm and OneGate into a [`snapshot::Snapshot`]. [`plan`] is a pure
//! function from that to actions, each with its reason. [`apply`] carries them out and makes no choices.

pub mod agent;
pub mod apply;
pub mod cli;
pub mod config;
pub mod dashboard;
pub mod doctor;
pub mod health;
pub mod observe;
pub mod plan;
pub mod slurm_conf;
pub mod snapshot;
pub mod store;
pub mod time;
