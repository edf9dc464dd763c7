//! What the agent answers: commands on a Unix socket, the dashboard, and the workers' channel. Their feed is in the
//! site's crate.

pub mod channel;
pub mod dashboard;
pub mod socket;
