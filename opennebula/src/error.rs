//! How a request to OpenNebula fails, and what to do about it.

use std::path::PathBuf;

use crate::Server;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot take a certificate authority from {}: {problem}", path.display())]
    Authority { path: PathBuf, problem: String },
    #[error("{0}; set ONE_AUTH to the path of a file that holds your OpenNebula USER:PASSWORD")]
    Credentials(String),
    #[error("{} is not a plain http or https address, such as {}", .0.variable(), .0.default_url())]
    Endpoint(Server),
    #[error("cannot reach {server} at {url}: {cause}; check {}, or ask the cloud's administrator whether {} is running", server.variable(), server.unit())]
    Unreachable { server: Server, url: String, cause: String },
    #[error(
        "the certificate of {server} at {url} is from an authority that this machine does not know; name it with --ca"
    )]
    UnknownAuthority { server: Server, url: String },
    #[error("what answers at {url} does not speak as {server} does ({problem}); check {}", server.variable())]
    Garbled { server: Server, url: String, problem: String },
    #[error("{0} does not accept your credentials; check the file that ONE_AUTH names")]
    Unauthenticated(Server),
    #[error("{server} refused to {action}: {reason}")]
    Refused { server: Server, action: &'static str, reason: String },
}
