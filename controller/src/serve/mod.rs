//! What the agent answers besides its workers: commands on a Unix socket, and the dashboard.

pub mod dashboard;
pub mod socket;
