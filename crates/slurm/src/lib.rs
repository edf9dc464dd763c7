//! Typed Slurm. This is the only crate that runs Slurm's commands or reads their output.
//!
//! Without the default feature `client` it has only the types and their parsers, and needs no runtime.

mod accounting;
#[cfg(feature = "client")]
mod client;
mod conf;
mod constraint;
mod error;
pub mod hostlist;
mod job;
mod json;
mod limits;
mod name;
mod node;
mod request;
mod reservation;
mod resources;
mod scheduling;
mod shape;
#[cfg(feature = "client")]
pub mod validate;
mod version;

pub use accounting::{AccountingLimits, JobLimit, Limit, Measure, QosOptions, Scope};
#[cfg(feature = "client")]
pub use client::{JobLabel, LiveConfig, NodeChange, QueueReader, QueueTracker, Slurm, SlurmWriter};
pub use conf::ConfLine;
pub use constraint::{Constraint, NO_GPU_FEATURE};
pub use error::{Error, Result};
pub use job::{ArrayTasks, Job, JobHandle, JobState, NamedNodes};
pub use limits::{Access, Admission, Licence, Partition};
pub use name::{GpuType, JobId, NodeName};
pub use node::{Node, NodeState};
pub use request::{GpuRequest, Layout, Memory, Owner, Request};
pub use reservation::Reservation;
pub use resources::Resources;
pub use scheduling::{Scheduling, Selection, Unit};
pub use shape::Shape;
pub use version::Version;

/// The port of slurmctld.
pub const CONTROLLER_PORT: u16 = 6817;
/// The port of slurmd.
pub const WORKER_PORT: u16 = 6818;
