//! Where a directory is, and how to log in to it. This holds passwords, so nothing here has `Debug`.

use serde::{Deserialize, Serialize};

use super::Dn;

/// The settings of a directory that the controller runs.
pub struct Own {
    pub base: Dn,
    pub admin: Dn,
    pub password: Option<String>,
}

/// The settings of a directory that the site has already.
pub struct Outside {
    pub urls: Vec<String>,
    pub base: Dn,
    pub login: Option<Login>,
    pub authority: Option<String>,
    /// `None` takes it if it works.
    pub start_tls: Option<bool>,
}

/// How to read a directory.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub urls: Vec<String>,
    pub base: Dn,
    pub login: Option<Login>,
    /// Whether an `ldap://` URL needs StartTLS.
    pub start_tls: bool,
    /// The certificate authority to trust, in PEM. If unset, the system's authorities are trusted.
    pub authority: Option<String>,
    /// Whether the directory is the controller's own.
    pub own: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub user: Dn,
    pub password: String,
}

impl Source {
    pub fn is_plain(&self) -> bool {
        !self.start_tls && self.urls.iter().any(|url| url.starts_with("ldap://"))
    }
}
