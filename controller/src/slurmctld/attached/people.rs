//! Finds the site's users whose uid an image may give to a system account.

use std::time::SystemTime;

use nix::unistd::{Group, Uid, User};
use oneburst_model::site_slurm::{SiteId, SiteIds};

use super::lookup::CachedLookup;

const FIRST_REGULAR_ID: u32 = 1000;
/// The one system account above that range, in Debian: `slurm`.
const DEBIAN_SLURM_UID: u32 = 64_030;

/// They are looked up again whenever the time at which /etc/passwd last changed is another.
#[derive(Default)]
pub struct People(CachedLookup<Option<SystemTime>, SiteIds>);

impl People {
    pub async fn with_system_ids(&mut self) -> SiteIds {
        let changed_at = std::fs::metadata("/etc/passwd").and_then(|file| file.modified()).ok();
        self.0.get(changed_at, |_, _| look_up()).await.clone()
    }
}

/// A directory need not list its users, so each uid is asked for.
fn look_up() -> SiteIds {
    let uids = (1..FIRST_REGULAR_ID).chain([DEBIAN_SLURM_UID]);
    let mut ids = SiteIds::default();
    for user in uids.filter_map(|uid| User::from_uid(Uid::from_raw(uid)).ok().flatten()).filter(can_log_in) {
        if (1..FIRST_REGULAR_ID).contains(&user.gid.as_raw()) {
            let name = Group::from_gid(user.gid).ok().flatten().map(|group| group.name).unwrap_or_default();
            ids.group_lines.extend((!name.is_empty()).then(|| format!("{name}:*:{}:", user.gid)));
            ids.groups.push(SiteId { name, id: user.gid.as_raw() });
        }
        let User { name, uid, gid, dir, shell, .. } = &user;
        ids.passwd_lines.push(format!("{name}:*:{uid}:{gid}::{}:{}", dir.display(), shell.display()));
        ids.users.push(SiteId { name: user.name, id: user.uid.as_raw() });
    }
    ids
}

/// Tells a person from a daemon's account, whose shell is `nologin`, `false`, or a program such as `sync`.
fn can_log_in(user: &User) -> bool {
    !["nologin", "false", "sync", "shutdown", "halt"].iter().any(|shell| user.shell.ends_with(shell))
}
