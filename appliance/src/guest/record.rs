//! The users and mounts that every VM is to have. The record may hold the bind password, so nothing here has `Debug`.

use serde::{Deserialize, Serialize};

use crate::guest::directory::Source;
use crate::guest::infiniband::Subnet;
use crate::guest::local_users::LocalUsers;
use crate::guest::root_keys::RootKeys;
use crate::guest::storage::Mounts;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UsersAndMounts {
    pub directory: Option<Source>,
    pub local_users: LocalUsers,
    pub mounts: Mounts,
    pub infiniband: Option<Subnet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root_keys: Option<RootKeys>,
}
