//! Typed Slurm. This is the only crate that runs Slurm's commands or reads their output.

mod command;
mod conf;
mod constraint;
mod control;
mod error;
pub mod hostlist;
mod job;
mod label;
mod limits;
mod name;
mod node;
mod queue;
mod request;
mod reservation;
mod shape;
pub mod validate;
mod version;

pub use command::Slurm;
pub use conf::ConfLine;
pub use constraint::Constraint;
pub use control::NodeChange;
pub use error::{Error, Result};
pub use job::{ArrayTasks, Job, JobState};
pub use label::JobLabel;
pub use limits::{Licence, Partition};
pub use name::{GpuType, JobId, NodeName};
pub use node::{Node, NodeState, Resources};
pub use queue::QueueReader;
pub use request::{GpuRequest, Memory, Request};
pub use reservation::Reservation;
pub use shape::Shape;
pub use version::Version;

/// The port of slurmctld.
pub const CONTROLLER_PORT: u16 = 6817;
/// The port of slurmd.
pub const WORKER_PORT: u16 = 6818;
