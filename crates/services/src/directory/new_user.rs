//! A user who is yet to be added, and the checked values that make one up.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use oneburst_cluster::FirstUser;
use serde::Serialize;

/// Debian keeps these for system accounts.
pub const RESERVED_IDS: Range<u32> = 60_000..65_536;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NewUser {
    pub name: Name,
    pub full_name: Option<FullName>,
    /// Also the id of the user's own group.
    pub uid: Option<Uid>,
    pub shell: Option<Shell>,
    pub groups: Vec<Name>,
    /// Slurm's account.
    pub account: Option<Name>,
    pub ssh_keys: Vec<String>,
}

impl From<&FirstUser> for NewUser {
    fn from(FirstUser { name, ssh_key }: &FirstUser) -> Self {
        let (name, ssh_keys) = (Name(name.clone()), vec![ssh_key.to_string()]);
        Self { name, full_name: None, uid: None, shell: None, groups: Vec::new(), account: None, ssh_keys }
    }
}

impl NewUser {
    pub fn home(&self) -> String {
        format!("/home/{}", self.name)
    }

    /// Those of the user's entry. SSSD shows `cn` as the full name, which unlike `gecos` can hold any letter.
    pub(super) fn attributes(&self, id: u32) -> Vec<(&'static str, String)> {
        let full_name = self.full_name.as_ref().map_or(self.name.as_str(), FullName::as_str);
        let (id, home) = (id.to_string(), self.home());
        let mut pairs = ["inetOrgPerson", "posixAccount", "ldapPublicKey"].map(|class| ("objectClass", class)).to_vec();
        pairs.extend([("cn", full_name), ("sn", full_name.rsplit(' ').next().unwrap_or(full_name))]);
        pairs.extend([("uidNumber", id.as_str()), ("gidNumber", &id), ("homeDirectory", &home)]);
        pairs.push(("loginShell", self.shell.as_ref().map_or("/bin/bash", Shell::as_str)));
        pairs.extend(self.ssh_keys.iter().map(|key| ("sshPublicKey", key.as_str())));
        pairs.into_iter().map(|(attribute, value)| (attribute, value.to_owned())).collect()
    }
}

/// The name of a user, a group or an account.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Name(String);

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        oneburst_model::check_user_name(text.trim()).map(|()| Self(text.trim().to_owned()))
    }
}

impl Name {
    /// Slurm takes an account's name in any letter case, and keeps it in the lower.
    pub fn of_account(text: &str) -> Result<Self, &'static str> {
        text.to_ascii_lowercase().parse()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Uid(u32);

impl Uid {
    pub fn get(self) -> u32 {
        self.0
    }
}

impl FromStr for Uid {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id =
            text.trim().parse().ok().filter(|id| (1000..=2_000_000_000).contains(id) && !RESERVED_IDS.contains(id));
        id.map(Self).ok_or("use a number from 1000 to 2000000000, and none from 60000 to 65535")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FullName(String);

impl FullName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for FullName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.split_whitespace().collect::<Vec<_>>().join(" ");
        // A colon would end the field in a line of `getent passwd`.
        let fits = (1..=128).contains(&name.chars().count()) && !name.contains(|c: char| c.is_control() || c == ':');
        fits.then_some(Self(name)).ok_or("use from 1 to 128 characters, with no colon and no control character")
    }
}

/// A shell that this machine lists in `/etc/shells`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Shell(String);

impl Shell {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Shell {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let listed = std::fs::read_to_string("/etc/shells").unwrap_or_default();
        let shells = || listed.lines().map(str::trim).filter(|line| line.starts_with('/'));
        let shell = shells().find(|path| *path == text.trim() || path.rsplit('/').next() == Some(text.trim()));
        let unknown =
            || format!("/etc/shells has only {}; `packages` can add another", shells().collect::<Vec<_>>().join(", "));
        shell.map(|path| Self(path.to_owned())).ok_or_else(unknown)
    }
}
