//! From what the administrator wrote to what Slurm runs with.
//!
//! A [`Setup`] is everything that was written, read at one moment. The agent runs only on one that it has accepted,
//! and keeps a copy, so no edit has any effect until it has passed [`check`] and Slurm has been seen to work with it.

mod changes;
mod check;
mod clouds;
pub mod conf_file;
mod disruption;
pub mod file_record;
mod ignored;
mod installed;
pub mod job_settings;
mod objections;
mod overrides;
mod removal;
mod review;
mod rules;
mod setup;
pub mod slurm_conf;
pub mod slurm_files;
mod slurm_verdict;

pub use check::{check, check_settings};
pub use conf_file::Pair;
pub use disruption::Losses;
pub use overrides::SlurmOverrides;
pub use review::{Review, RolloutReport, Verdict};
pub use setup::Setup;

/// Holds config.toml and the administrator's other files.
pub const CONFIG_DIR: &str = "/etc/oneburst";

/// Why a setup cannot even be read.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Layers(#[from] oneburst_cluster::ConfigError),
    #[error("{}: {problem}", path.display())]
    File { path: std::path::PathBuf, problem: String },
}

impl SetupError {
    fn in_file(path: &std::path::Path, problem: impl ToString) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}

/// The items of a value with commas.
fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Compares as Slurm does, in any letter case.
pub(crate) fn is_one_of(word: &str, known: &[&str]) -> bool {
    known.iter().any(|known| known.eq_ignore_ascii_case(word))
}
