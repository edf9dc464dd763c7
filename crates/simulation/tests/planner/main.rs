//! The planner, run against the simulation.

mod clouds;
mod cluster;
mod cost;
mod events;
mod invariants;
mod oneflow;
mod placement;
mod property;
mod readings;
mod rules;
mod scenarios;
mod site;
mod structure;
mod workers;
