//! Finds the site's users whose uid an image may give to a system account. A directory can be slow, so it has a thread.

use std::time::{Duration, SystemTime};

use nix::unistd::{Group, Uid, User};
use oneburst_model::site_slurm::{SiteId, SiteIds};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

const LOOKUP_INTERVAL: Duration = Duration::from_secs(600);
/// The agent's loop goes on without the answer of a directory that takes longer.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_REGULAR_ID: u32 = 1000;
/// The one system account above that range, in Debian: `slurm`.
const DEBIAN_SLURM_UID: u32 = 64_030;

#[derive(Default)]
pub struct People {
    /// When the last lookup began, and when /etc/passwd had then last changed.
    asked: Option<(Instant, Option<SystemTime>)>,
    awaited: Option<oneshot::Receiver<SiteIds>>,
    found: SiteIds,
}

impl People {
    pub async fn with_system_ids(&mut self) -> SiteIds {
        let changed_at = std::fs::metadata("/etc/passwd").and_then(|file| file.modified()).ok();
        let is_due = self.asked.is_none_or(|(at, known)| known != changed_at || at.elapsed() > LOOKUP_INTERVAL);
        let mut time_to_wait = Duration::ZERO;
        if is_due && self.awaited.is_none() {
            let (sender, receiver) = oneshot::channel();
            std::thread::spawn(move || sender.send(look_up()).ok());
            self.awaited = Some(receiver);
            self.asked = Some((Instant::now(), changed_at));
            time_to_wait = LOOKUP_TIMEOUT;
        }
        if let Some(awaited) = &mut self.awaited
            && let Ok(found) = timeout(time_to_wait, awaited).await
        {
            self.found = found.unwrap_or_default();
            self.awaited = None;
        }
        self.found.clone()
    }
}

/// A directory need not list its users, so each uid is asked for.
fn look_up() -> SiteIds {
    let uids = (1..FIRST_REGULAR_ID).chain([DEBIAN_SLURM_UID]);
    let mut ids = SiteIds::default();
    for user in uids.filter_map(|uid| User::from_uid(Uid::from_raw(uid)).ok().flatten()).filter(can_log_in) {
        if (1..FIRST_REGULAR_ID).contains(&user.gid.as_raw()) {
            let name = Group::from_gid(user.gid).ok().flatten().map(|group| group.name).unwrap_or_default();
            ids.groups.push(SiteId { name, id: user.gid.as_raw() });
        }
        ids.users.push(SiteId { name: user.name, id: user.uid.as_raw() });
    }
    ids
}

/// Tells a person from a daemon's account, whose shell is `nologin`, `false`, or a program such as `sync`.
fn can_log_in(user: &User) -> bool {
    !["nologin", "false", "sync", "shutdown", "halt"].iter().any(|shell| user.shell.ends_with(shell))
}
