//! Keeps the ids of earlier users from being given out again, since their files would go with them.
//!
//! The directory counts its own ids, but a restore sets that counter back, and a new cluster may be given an old `/home`.
//! So `/home` itself is asked which ids it has seen. It may be a mount whose server is gone, so only other programs touch
//! it, within a limit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use oneburst_appliance::files::{self, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::guest::STATE_DIR;
use oneburst_appliance::guest::local_users::{self, entries};
use oneburst_appliance::guest::storage::HOME;
use oneburst_appliance::guest::system::{self, SHORT, in_state};
use oneburst_model::program::command;

use crate::Result;
use crate::directory::people::FIRST_ID;

/// An empty file whose group is the directory's latest id. It speaks for groups, and for users whose homes are deleted.
const LAST_ID_MARKER: &str = "/home/.oneburst-last-id";
/// In the state folder, holds the lowest id that a new local user or group may get.
pub const NEXT_LOCAL_ID: &str = "next-local-id";
const FIRST_LOCAL_ID: u32 = 1000;
const COMMENT: &str = "# Kept by oneburst, so that nobody gets the id of an earlier user or group.";

/// Who owns what is at the top of `/home`, and one level down in root's folders, where some sites have their homes.
#[derive(Default)]
pub struct HomeOwners {
    pub owner_by_path: BTreeMap<String, u32>,
    /// Those of users and of groups.
    pub ids: BTreeSet<u32>,
}

impl HomeOwners {
    pub async fn read() -> Result<Self> {
        let mut find = command("find");
        find.args(["-H", HOME, "-ignore_readdir_race", "-maxdepth", "2", "-printf", r"%U %G %p\0"]);
        find.args(["(", "!", "-uid", "0", "!", "-path", HOME, "-o", "!", "-readable", "-o", "!", "-executable", ")"]);
        find.arg("-prune");
        Ok(Self::parse(&system::run("see who owns the homes in /home", &mut find, SHORT).await?))
    }

    fn parse(listing: &str) -> Self {
        let entry = |line: &str| {
            let (uid, rest) = line.split_once(' ')?;
            let (gid, path) = rest.split_once(' ')?;
            Some((uid.parse::<u32>().ok()?, gid.parse::<u32>().ok()?, path.to_owned()))
        };
        let mut owners = Self::default();
        for (uid, gid, path) in listing.split('\0').filter_map(entry) {
            owners.ids.extend([uid, gid]);
            owners.owner_by_path.insert(path, uid);
        }
        owners
    }

    pub fn first_path_of(&self, uid: u32) -> Option<&str> {
        self.owner_by_path.iter().find(|(_, owner)| **owner == uid).map(|(path, _)| path.as_str())
    }
}

/// Leaves the directory's latest id in `/home`. A server that does not trust root refuses, and then the homes must do.
pub async fn mark_last_directory_id(id: u32) {
    let mut install = command("install");
    install.args(["--mode=600", &format!("--group={id}"), "--no-target-directory", "/dev/null", LAST_ID_MARKER]);
    oneburst_model::program::run(&mut install, SHORT).await.ok();
}

/// Has `adduser` and `useradd` start above every local id that is or was in use, and above every owner in `homes`.
pub fn retire_local_ids(homes: &HomeOwners) -> Result<()> {
    let local_range = FIRST_LOCAL_ID..FIRST_ID;
    let files = local_users::read_files()?;
    let present =
        files.iter().flat_map(|file| entries(file)).map(|entry| entry.id).filter(|id| local_range.contains(id));
    let after_present = present.max().map_or(FIRST_LOCAL_ID, |id| id + 1);
    let after_homes = homes.ids.range(local_range.clone()).next_back().map_or(FIRST_LOCAL_ID, |id| id + 1);
    let kept = system::read(in_state(NEXT_LOCAL_ID)).trim().parse().unwrap_or(FIRST_LOCAL_ID);
    let next = kept.max(after_present).max(after_homes);
    if next != kept {
        files::make_dir(STATE_DIR, PUBLIC_DIR)?;
        files::write(in_state(NEXT_LOCAL_ID), format!("{next}\n"), PUBLIC)?;
    }
    // Unless they are set, the ids of system accounts reach up to just below the first regular one.
    let mut of_useradd =
        vec![("UID_MIN", next), ("SYS_UID_MAX", FIRST_LOCAL_ID - 1), ("SYS_GID_MAX", FIRST_LOCAL_ID - 1)];
    // groupadd goes on from the highest present id by itself, and `useradd --uid` gives no group an id below this.
    if next > after_present {
        of_useradd.push(("GID_MIN", next));
    }
    raise_in(Path::new("/etc/login.defs"), ' ', &of_useradd)?;
    raise_in(Path::new("/etc/adduser.conf"), '=', &[("FIRST_UID", next), ("FIRST_GID", next)])
}

fn raise_in(path: &Path, separator: char, settings: &[(&str, u32)]) -> Result<()> {
    let old = system::read(path);
    let new = settings.iter().fold(old.clone(), |text, (key, value)| with_at_least(&text, key, separator, *value));
    if !old.is_empty() && new != old { system::rewrite(path, &new) } else { Ok(()) }
}

/// The text of a settings file, in which `key` is set to `value` unless the administrator has set it higher.
fn with_at_least(text: &str, key: &str, separator: char, value: u32) -> String {
    let value_in = |line: &str| {
        let rest = line.trim().strip_prefix(key)?;
        rest.trim_start_matches([' ', '\t', '=']).trim_matches('"').parse::<u32>().ok()
    };
    let setting = format!("{key}{separator}{value}");
    let raised = |line: &str| if value_in(line).is_some_and(|old| old < value) { setting.clone() } else { line.into() };
    let mut lines: Vec<String> = text.lines().map(raised).collect();
    if text.lines().all(|line| value_in(line).is_none()) {
        lines.extend([COMMENT.to_owned(), setting]);
    }
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ids_of_owners_and_of_groups_both_count() {
        let owners = HomeOwners::parse(&["10003 100 /home/a b", "0 10007 /home/.oneburst-last-id", ""].join("\0"));
        assert_eq!(owners.ids, [0, 100, 10_003, 10_007].into());
        assert_eq!(owners.first_path_of(10_003), Some("/home/a b"));
    }

    #[test]
    fn a_setting_is_raised_or_added_and_never_lowered() {
        let text = "#UID_MIN 5\nUID_MIN\t\t 1000\nSUB_UID_MIN 7\n";
        assert_eq!(with_at_least(text, "UID_MIN", ' ', 1002), "#UID_MIN 5\nUID_MIN 1002\nSUB_UID_MIN 7\n");
        assert_eq!(with_at_least(text, "UID_MIN", ' ', 999), text);
        let added = with_at_least("#FIRST_UID=1000", "FIRST_UID", '=', 1002);
        assert!(added.ends_with("\nFIRST_UID=1002\n"));
        assert_eq!(with_at_least(&added, "FIRST_UID", '=', 1002), added);
    }
}
