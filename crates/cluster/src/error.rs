//! What can be wrong with a configuration, in words for whoever wrote it.

use std::path::PathBuf;

use figment::error::Kind;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error("{origin} is larger than {} KiB, the most that a cluster file may be", crate::MAX_FILE_BYTES / 1024)]
    TooLarge { origin: String },
    /// The file holds a secret that other users can read.
    #[error("{0}")]
    Exposed(String),
    #[error("{origin}: {problem}")]
    Invalid { origin: String, problem: String },
}

impl ConfigError {
    pub(crate) fn invalid(origin: &str, problem: impl Into<String>) -> Self {
        Self::Invalid { origin: origin.to_owned(), problem: problem.into() }
    }

    pub(crate) fn from_figment(origin: &str, error: &figment::Error) -> Self {
        let key = error.path.join(".");
        let problem = match &error.kind {
            Kind::UnknownField(typed, known) => {
                format!("unknown key `{key}`; the nearest known key is `{}`", nearest(typed, known))
            }
            // TOML reads `[partitions.long.q]` as a table within a table.
            Kind::Message(said) if said.starts_with("expected text") && key.starts_with("partitions.") => {
                format!("`{key}`: {said}; a name with a dot needs quotes, as in [partitions.\"long.q\"]")
            }
            kind => format!("`{key}`: {kind}"),
        };
        Self::invalid(origin, problem)
    }
}

/// The known word that was most likely meant.
pub fn nearest<'a>(typed: &str, known: &[&'a str]) -> &'a str {
    let likeness = |key: &&str| strsim::jaro_winkler(&typed.to_lowercase(), &key.to_lowercase());
    known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}
