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
    /// For `map_err` on the result of running `program`.
    pub fn running(program: &str) -> impl FnOnce(oneburst_model::program::Error) -> Self {
        move |error| match error {
            oneburst_model::program::Error::Failed { complaint, .. } => {
                Self::Program { program: program.to_owned(), said: oneburst_model::printable(&complaint) }
            }
            error => Self::on("run", program)(std::io::Error::other(error)),
        }
    }

    /// For `map_err`: "cannot `verb` `path`".
    pub fn on<E: Into<std::io::Error>>(verb: &str, path: impl AsRef<Path>) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { doing: format!("{verb} {}", path.as_ref().display()), cause: cause.into() }
    }
}
