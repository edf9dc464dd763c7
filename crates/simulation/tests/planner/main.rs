//! The planner, run against the simulation.

mod admission;
mod clouds;
mod cluster;
mod cost;
mod events;
mod invariants;
mod logins;
mod oneflow;
mod parked;
mod placement;
mod preemption;
mod property;
mod readings;
mod retry;
mod rules;
mod scenarios;
mod silence;
mod site;
mod stranding;
mod structure;
mod workers;
