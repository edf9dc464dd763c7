//! The site's part of the cluster record. It may hold the bind password, so nothing here has `Debug`.

use serde::{Deserialize, Serialize};

use crate::directory::Dn;
use crate::infiniband::Subnet;
use crate::local_users::LocalUsers;
use crate::storage::Export;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SiteRecord {
    /// Random, and new with every change. Zero from a controller that has no feed.
    pub revision: u32,
    pub directory: Option<Source>,
    pub local_users: LocalUsers,
    pub mounts: Mounts,
    pub infiniband: Option<Subnet>,
}

/// How to read a directory.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub urls: Vec<String>,
    pub base: Dn,
    pub login: Option<Login>,
    /// Whether an `ldap://` URL needs StartTLS.
    pub start_tls: bool,
    /// In PEM. Without one, the system's authorities are trusted.
    pub authority: Option<String>,
    /// Whether it is the controller's.
    pub own: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub user: Dn,
    pub password: String,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mounts {
    /// Whether the controller exports its own `/home`, to the workers that it has admitted.
    pub controller_home: bool,
    pub home: Option<Export>,
    pub scratch: Option<Export>,
}

impl Source {
    pub fn is_plain(&self) -> bool {
        !self.start_tls && self.urls.iter().any(|url| url.starts_with("ldap://"))
    }
}
