//! What can go wrong with users, mounts and the controller's services. No message holds a password.

use std::fmt::Display;
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{name} {problem}")]
    Input { name: &'static str, problem: String },
    #[error("cannot {doing}: {cause}")]
    Failed { doing: String, cause: String },
    #[error("{program} is not installed: add the package {package} to the image")]
    NotInstalled { program: &'static str, package: &'static str },
    #[error("cannot reach the directory at {url} ({cause}): see that it runs, and that no firewall closes its port")]
    DirectoryDown { url: String, cause: String },
    #[error(
        "the certificate of the directory at {url} is not trusted ({cause}): ONEAPP_LDAP_CA must hold the authority \
         that signed it, and the URL a name that it lists"
    )]
    Untrusted { url: String, cause: String },
    #[error(
        "the directory at {url} does not offer StartTLS, and so is not used: give it TLS or use ldaps://, or set \
         ONEAPP_LDAP_STARTTLS=NO to send passwords to it in clear"
    )]
    NoStartTls { url: String },
    #[error(
        "the directory at {url} refuses the password of {user}: check ONEAPP_LDAP_BIND_USER and \
         ONEAPP_LDAP_BIND_PASSWORD"
    )]
    WrongPassword { url: String, user: String },
    #[error("the directory at {url} shows no base DN {base}: check ONEAPP_LDAP_DOMAIN, and that {reader} may read it")]
    NoSuchBase { url: String, base: String, reader: String },
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Vm(#[from] crate::Error),
}

/// For what fails after a command has done its main work.
pub fn warn(warning: impl Display) {
    eprintln!("oneburst: warning: {warning}");
}

impl Error {
    /// For `map_err`: "cannot `doing`".
    pub fn failed<E: Display>(doing: impl Display) -> impl FnOnce(E) -> Self {
        move |cause| Self::Failed { doing: doing.to_string(), cause: cause.to_string() }
    }

    /// For `map_err`: "cannot `verb` `path`".
    pub fn on<E: Display>(verb: &str, path: impl AsRef<Path>) -> impl FnOnce(E) -> Self {
        Self::failed(format!("{verb} {}", path.as_ref().display()))
    }

    pub fn input(name: &'static str, problem: impl Into<String>) -> Self {
        Self::Input { name, problem: problem.into() }
    }
}
