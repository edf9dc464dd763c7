//! A model of Slurm and the cloud to run the planner against, a second at a time. It does no I/O and reads no clock.
//!
//! The golden plans and the property test of the planner's invariants are in this crate's tests.

pub mod oneflow;
pub mod slurm;
mod world;

pub use world::{Event, World, own_vm};
