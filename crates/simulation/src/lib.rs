//! Models of Slurm and the cloud to run the planner against. They open no file and read no clock.
//!
//! [`World`] goes a second at a time, with faults. The golden plans and the property test of the planner's invariants,
//! in this crate's tests, run on it. [`replay`] runs a [`trace`] of months for `oneburst simulate`.

pub mod oneflow;
pub mod replay;
pub mod slurm;
pub mod trace;
mod world;

pub use world::{Event, World, own_vm};
