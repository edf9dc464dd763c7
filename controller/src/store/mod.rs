//! The controller's own files. Slurm and OneGate are the truth, and all of these are safe to lose.

pub mod attachment;
pub mod damage;
pub mod events;
pub mod orders;
pub mod privacy;
pub mod report;
pub mod reserve;
pub mod state;

/// Lasts across reboots.
pub const DIR: &str = "/var/lib/oneburst";
