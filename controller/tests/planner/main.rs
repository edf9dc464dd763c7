//! The planner, run against a model of Slurm and OneFlow.

mod cloud;
mod invariants;
mod rules;
mod scenarios;
mod slurm;
mod world;
