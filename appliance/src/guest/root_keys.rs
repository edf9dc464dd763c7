//! The SSH keys that the cloud's account gives for root, and those that it has given and taken back.
//!
//! A VM's context only ever adds keys. So the controller compares its context with the one before, and tells every VM
//! which keys no longer count. Keys that root has added by hand stay.

use std::io::ErrorKind;
use std::path::Path;

use oneburst_onegate::Context;
use serde::{Deserialize, Serialize};

use crate::files::{self, PRIVATE, PRIVATE_DIR};
use crate::guest::{Error, Result};
use crate::store::Store;

pub const DIR: &str = "/root/.ssh";
const AUTHORIZED_KEYS: &str = "authorized_keys";
/// Holds the [`RootKeys`] that were last installed.
const RECORD: &str = "oneburst-keys.json";
const RECORD_VERSION: u32 = 1;
/// The last is cloud-init's name.
const KEY_VARIABLES: [&str; 3] = ["SSH_PUBLIC_KEY", "EC2_PUBLIC_KEY", "SSH_KEY"];

/// Each key is a line of `authorized_keys`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RootKeys {
    given: Vec<String>,
    withdrawn: Vec<String>,
}

impl RootKeys {
    fn store(dir: &Path) -> Store<Self> {
        Store::new(dir.join(RECORD), RECORD_VERSION, PRIVATE)
    }

    /// A record that cannot be read must not keep root's keys from being installed. [`install`](Self::install) then sets
    /// a damaged one aside, and fails for one from a later release.
    fn installed_in(dir: &Path) -> Self {
        Self::store(dir).load().ok().flatten().unwrap_or_default()
    }

    /// What the controller tells the other VMs. Until a key has been withdrawn, their own contexts say all.
    pub fn for_other_vms() -> Option<Self> {
        Some(Self::installed_in(Path::new(DIR))).filter(|keys| !keys.withdrawn.is_empty())
    }

    /// The record is written last, so it never claims more than has been done.
    pub fn install(&self, dir: &Path) -> Result<()> {
        edit_authorized_keys(dir, &self.given, &self.withdrawn)?;
        Ok(Self::store(dir).save(self)?)
    }
}

/// For the controller: puts the context's keys in place of those that its last context had.
pub fn replace_with(context: &Context, dir: &Path) -> Result<()> {
    let earlier = RootKeys::installed_in(dir);
    let given = keys_in(context);
    let withdrawn = earlier.withdrawn.into_iter().chain(earlier.given).filter(|key| !is_among(&given, key)).collect();
    RootKeys { given, withdrawn }.install(dir)
}

/// Whether [`replace_with`] has succeeded for this context.
pub fn are_those_of(context: &Context, dir: &Path) -> bool {
    RootKeys::installed_in(dir).given == keys_in(context)
}

/// For any VM as it boots: adds its context's keys, but for those that have been withdrawn since it was made.
pub fn add_from(context: &Context, dir: &Path) -> Result<()> {
    edit_authorized_keys(dir, &keys_in(context), &RootKeys::installed_in(dir).withdrawn)
}

fn keys_in(context: &Context) -> Vec<String> {
    let lines = KEY_VARIABLES.iter().filter_map(|name| context.get(name)).flat_map(str::lines);
    lines.map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect()
}

/// Compares the keys themselves, whatever options and comments their lines have.
fn is_among(lines: &[impl AsRef<str>], line: &str) -> bool {
    /// A key's encoding starts with the length of its type's name, whose first three bytes are zero.
    fn key_of(line: &str) -> &str {
        line.split_whitespace().find(|word| word.starts_with("AAAA")).unwrap_or(line)
    }
    lines.iter().any(|other| key_of(other.as_ref()) == key_of(line))
}

fn edit_authorized_keys(dir: &Path, given: &[String], withdrawn: &[String]) -> Result<()> {
    let file = dir.join(AUTHORIZED_KEYS);
    let known = match std::fs::read_to_string(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        known => known.map_err(Error::on("read", &file))?,
    };
    let mut lines: Vec<_> = known.lines().collect();
    for key in given {
        if !lines.contains(&key.as_str()) {
            lines.push(key);
        }
    }
    lines.retain(|line| !is_among(withdrawn, line));
    files::make_dir(dir, PRIVATE_DIR)?;
    if !lines.iter().copied().eq(known.lines()) {
        files::write(file, lines.join("\n") + "\n", PRIVATE)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn context(keys: &str) -> Context {
        Context::parse(&format!("SSH_PUBLIC_KEY='{keys}'")).unwrap()
    }

    fn authorized(dir: &Path) -> String {
        std::fs::read_to_string(dir.join(AUTHORIZED_KEYS)).unwrap()
    }

    #[test]
    fn each_key_is_added_once_beside_those_that_root_has() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(AUTHORIZED_KEYS), "own").unwrap();
        let context = Context::parse("SSH_PUBLIC_KEY=' first\r\n\r\nsecond '\nEC2_PUBLIC_KEY=first").unwrap();
        (0..2).for_each(|_| add_from(&context, dir.path()).unwrap());
        assert_eq!(authorized(dir.path()), "own\nfirst\nsecond\n");
    }

    #[test]
    fn a_replaced_key_goes_from_every_vm_and_no_reboot_brings_it_back_until_it_is_given_again() {
        let (controller, worker) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (controller, worker) = (controller.path(), worker.path());
        let (old, new) = (context("ssh-ed25519 AAAAold"), context("ssh-ed25519 AAAAnew"));
        std::fs::write(worker.join(AUTHORIZED_KEYS), "own\nssh-ed25519 AAAAold a comment\n").unwrap();
        replace_with(&old, controller).unwrap();
        assert!(!are_those_of(&new, controller));

        replace_with(&new, controller).unwrap();
        RootKeys::installed_in(controller).install(worker).unwrap();
        add_from(&old, worker).unwrap();
        assert!(are_those_of(&new, controller));
        assert_eq!(authorized(controller), "ssh-ed25519 AAAAnew\n");
        assert_eq!(authorized(worker), "own\nssh-ed25519 AAAAnew\n");

        replace_with(&old, controller).unwrap();
        RootKeys::installed_in(controller).install(worker).unwrap();
        assert_eq!(authorized(worker), "own\nssh-ed25519 AAAAold\n");
    }
}
