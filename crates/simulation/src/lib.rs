//! A model of a whole cluster to run the planner against. It opens no file and reads no clock.
//!
//! A [`World`] is a [`cloud`] with its provider, a [`slurm`], the worker agents between them, and the controller's
//! loop. [`replay`] drives it from event to event through a [`trace`] of months, for `oneburst simulate`. This crate's
//! tests drive it a second at a time, with faults, and hold it to the planner's invariants.

pub mod cloud;
mod hardware;
pub mod replay;
pub mod slurm;
pub mod trace;
mod world;

pub use hardware::Hardware;
pub use world::{Changes, Observer, World};
