//! Carries out a plan. It makes no choices and never repeats a step: the next plan asks again for what failed.

mod cloud;
mod slurm;

pub use cloud::CloudHands;
pub use slurm::apply_to_slurm;
