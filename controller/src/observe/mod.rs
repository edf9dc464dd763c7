//! Reads Slurm and OneGate.

mod cloud;
mod queue;
mod watcher;

pub use cloud::CloudReader;
pub use queue::QueueObserver;
pub use watcher::{CloudWatch, Sighting};
