//! The rules. Each reads the view or the snapshot, and adds steps to the draft. [`crate::stages`] gives their order.

pub(crate) mod bookings;
pub(crate) mod cloud_upkeep;
pub(crate) mod exports;
pub(crate) mod failures;
pub(crate) mod fencing;
pub(crate) mod grow;
pub(crate) mod job_steps;
pub(crate) mod jobs;
pub(crate) mod joining;
pub(crate) mod logins;
pub(crate) mod make_room;
pub(crate) mod named_nodes;
pub(crate) mod outdated_agents;
pub(crate) mod parking;
pub(crate) mod placement;
pub(crate) mod pools;
pub(crate) mod preemption;
pub(crate) mod reaper;
pub(crate) mod refresh;
pub(crate) mod results;
pub(crate) mod retry;
pub(crate) mod roll_call;
pub(crate) mod shapes;
pub(crate) mod shrink;
pub(crate) mod silence;
pub(crate) mod terminate;
pub(crate) mod unblock;

use std::time::Duration;

/// The pause after `earlier` attempts: `first`, doubled for each of them, up to `longest`.
fn doubling_pause(first: Duration, earlier: u32, longest: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(earlier)).min(longest)
}
