//! How a request to OpenNebula fails, and what to do about it.

use std::path::PathBuf;

use crate::Server;

/// What a request is for, in words that follow "oned refused to".
pub type Action = &'static str;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot take a certificate authority from {}: {problem}", path.display())]
    Authority { path: PathBuf, problem: String },
    #[error("{0}; set ONE_AUTH to the path of a file that holds your OpenNebula USER:PASSWORD")]
    Credentials(String),
    #[error("{} is not a plain http or https address, such as {}", .0.variable(), .0.default_url())]
    Endpoint(Server),
    #[error("cannot reach {server} at {url}: {cause}; check {}, or ask the cloud's administrator whether {} is running", server.variable(), server.unit())]
    Unreachable {
        server: Server,
        url: String,
        cause: String,
        /// Whether the request may have got through, and so may yet be carried out.
        was_sent: bool,
    },
    #[error(
        "the certificate of {server} at {url} is from an authority that this machine does not know; name it with --ca"
    )]
    UnknownAuthority { server: Server, url: String },
    #[error("what answers at {url} does not speak as {server} does ({problem}); check {}", server.variable())]
    Garbled { server: Server, url: String, problem: String },
    #[error("{0} does not accept your credentials; check the file that ONE_AUTH names")]
    Unauthenticated(Server),
    #[error("{server} refused to {action}: {reason}")]
    Refused { server: Server, action: Action, reason: String },
    #[error("{problem}; {advice}{}", listed(choices))]
    Choice { problem: String, advice: String, choices: Vec<String> },
    #[error("the image {name:?} {problem}")]
    Image { name: String, problem: String },
}

/// The end of a sentence that introduces `items`, which get a line each.
pub fn listed(items: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let lines: String = items.into_iter().map(|item| format!("\n  {item}")).collect();
    if lines.is_empty() { ".".to_owned() } else { format!(":{lines}") }
}

impl Error {
    /// The error as one clause, for a cloud that a cluster file names: no variable or option has a part in that.
    pub fn in_brief(&self) -> String {
        match self {
            Self::Unreachable { url, cause, .. } => format!("oned at {url} gives no answer ({cause})"),
            Self::UnknownAuthority { url, .. } => {
                format!("the certificate of {url} is from an unknown authority; name that as the cloud's `ca`")
            }
            Self::Garbled { url, problem, .. } => {
                format!("what answers at {url} does not speak as oned does ({problem})")
            }
            Self::Unauthenticated(_) => "oned does not accept the credentials".to_owned(),
            Self::Credentials(problem) => problem.clone(),
            Self::Choice { problem, advice, .. } => format!("{problem}; {advice}"),
            other => other.to_string(),
        }
    }

    /// Whether oned has refused to make something because the user has one of that name.
    pub fn is_name_taken(&self) -> bool {
        matches!(self, Self::Refused { reason, .. } if reason.contains("already taken"))
    }

    /// Whether a request that failed so may have been carried out all the same.
    pub fn may_have_taken_effect(&self) -> bool {
        matches!(self, Self::Unreachable { was_sent: true, .. } | Self::Garbled { .. })
    }
}
