//! The controller's dealings with Slurm.
//!
//! Reading the queue and changing nodes, jobs and reservations works on any Slurm. [`managed`] is what the agent does
//! besides to a slurmctld that it owns: it writes its configuration and keeps it running.

mod changes;
mod groups;
pub mod managed;
mod queue;
mod stranded;

pub use changes::{Change, apply_changes};
pub use queue::QueueObserver;
pub use stranded::free_stranded;
