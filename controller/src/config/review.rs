//! What `config check` and `config apply` report.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Review {
    /// The changes to oneburst's own settings.
    pub changes: Vec<String>,
    /// The changes to Slurm's files, in the unified format.
    pub diff: String,
    pub warnings: Vec<String>,
    /// Why the setup is refused, if it is.
    pub errors: Vec<String>,
}

impl Review {
    pub fn refusing(error: impl ToString) -> Self {
        Self { errors: vec![error.to_string()], ..Self::default() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "result", rename_all = "snake_case")]
pub enum Verdict {
    Unchanged,
    Refused,
    Applied {
        /// The worker that was seen to take Slurm's new files.
        worker: Option<String>,
    },
    RolledBack {
        cause: String,
        /// What is still wrong with the earlier setup back in force.
        trouble: Option<String>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RolloutReport {
    #[serde(flatten)]
    pub verdict: Verdict,
    #[serde(flatten)]
    pub review: Review,
}

impl RolloutReport {
    /// Why the setup is not in force, if it is not.
    pub fn failure(&self) -> Option<String> {
        match &self.verdict {
            Verdict::Unchanged | Verdict::Applied { .. } => None,
            Verdict::Refused => Some(self.review.errors.join("; ")),
            Verdict::RolledBack { cause, .. } => Some(cause.clone()),
        }
    }
}
