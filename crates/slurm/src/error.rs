//! How a Slurm command fails.

use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {program}: {cause}; oneburst needs the commands of Slurm 24.11 or later")]
    Missing { program: &'static str, cause: std::io::Error },
    #[error("{program} got no answer from slurmctld within {} s", limit.as_secs())]
    TimedOut { program: &'static str, limit: Duration },
    #[error("{program} failed: {said}")]
    Failed { program: &'static str, said: String },
    #[error("cannot make sense of {what}: {problem}")]
    Unreadable { what: &'static str, problem: String },
}

impl Error {
    pub(crate) fn unreadable(what: &'static str, problem: impl ToString) -> Self {
        Self::Unreadable { what, problem: problem.to_string().chars().take(200).collect() }
    }

    /// Whether the command ran and its complaint holds `words`.
    pub fn says(&self, words: &str) -> bool {
        matches!(self, Self::Failed { said, .. } if said.contains(words))
    }
}
