//! What can go wrong on a VM.

use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {doing}: {cause}")]
    System { doing: String, cause: std::io::Error },
    #[error("{program} failed: {said}")]
    Program { program: String, said: String },
    #[error(transparent)]
    Context(#[from] oneburst_onegate::ContextError),
    #[error("{0}")]
    Unfit(String),
}

impl Error {
    /// For `map_err`: "cannot `verb` `path`".
    pub(crate) fn on<E: Into<std::io::Error>>(verb: &str, path: impl AsRef<Path>) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { doing: format!("{verb} {}", path.as_ref().display()), cause: cause.into() }
    }
}
