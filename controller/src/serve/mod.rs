//! What the agent answers: commands on a Unix socket, and the dashboard. The workers' feed is in the site's crate.

pub mod dashboard;
pub mod socket;
