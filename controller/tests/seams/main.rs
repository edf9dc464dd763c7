//! Observing and applying, apart from the planner: the provider over real HTTP, and Slurm from its recorded output.

mod provider;
mod roster;
mod slurm;
