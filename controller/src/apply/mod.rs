//! Carries out a plan. It makes no choices and never repeats a step: the next plan asks again for what failed.

mod cloud;
mod slurm;
mod stranded;

pub use cloud::CloudHands;
pub use slurm::apply_to_slurm;
pub use stranded::free_stranded;
