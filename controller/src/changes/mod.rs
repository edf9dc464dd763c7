//! Changes that take many turns of the agent's loop: a configuration's rollout, and an upgrade's check.
//!
//! Each is a state machine that the loop steps once a turn, and no step waits. The loop therefore goes on reaping dead
//! VMs and admitting new ones meanwhile.

mod background;
pub mod config_rollout;
mod switch;
pub mod upgrade_check;
