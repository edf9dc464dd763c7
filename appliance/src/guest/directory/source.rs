//! Where a directory is, and how to log in to it. This holds passwords, so nothing here has `Debug`.

use serde::{Deserialize, Serialize};

use super::Dn;

/// The settings of a directory that the controller runs.
pub struct Own {
    pub base: Dn,
    pub admin: Dn,
    pub password: Option<String>,
    pub allowed_groups: Vec<String>,
}

/// The settings of a directory that the site has already.
pub struct Outside {
    pub urls: Vec<String>,
    pub base: Dn,
    pub login: Option<Login>,
    pub authority: Option<String>,
    /// Whether an `ldap://` URL needs StartTLS.
    pub start_tls: bool,
    pub rules: Rules,
}

/// How a directory's entries become users, and which of those may log in.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rules {
    pub schema: Schema,
    /// Whether uids and gids are made from Windows SIDs, and not read from the entries.
    pub maps_ids: bool,
    /// Only the members of these may log in. Empty admits everyone.
    pub allowed_groups: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Schema {
    #[default]
    Rfc2307,
    Rfc2307bis,
    #[serde(rename = "ad")]
    ActiveDirectory,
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
    #[serde(default)]
    pub rules: Rules,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Login {
    /// A DN, or for an Active Directory also `name@domain`.
    pub user: String,
    pub password: String,
}

impl Source {
    pub fn is_plain(&self) -> bool {
        !self.start_tls && self.urls.iter().any(|url| url.starts_with("ldap://"))
    }
}
