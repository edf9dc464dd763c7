//! Checks of the directory and the mounts, for both doctors.

use oneburst_cluster::Mount;

use crate::daemon::Daemon;
use crate::doctor::{Bundle, Check, Finding, checks};
use crate::guest::directory::{self, Source};
use crate::guest::notice::Notice;
use crate::guest::record::UsersAndMounts;
use crate::guest::storage::{self, HOME, Mounts, SCRATCH};

/// What this VM ought to have.
pub struct Expected {
    directory: Option<Source>,
    mounts: Mounts,
}

impl Expected {
    pub fn on_the_controller() -> Option<Self> {
        let Notice { directory, mounts, .. } = Notice::load().ok()?;
        Some(Self { directory, mounts: Mounts { controller_home: false, ..mounts } })
    }

    pub fn on_a_worker(assigned: &UsersAndMounts) -> Self {
        Self { directory: assigned.directory.clone(), mounts: assigned.mounts.clone() }
    }

    pub fn hide_secrets(&self, bundle: &mut Bundle) {
        self.directory.iter().flat_map(|source| &source.login).for_each(|login| bundle.hide(&login.password));
    }
}

/// Whether the controller's `/home` and its state disk have room.
pub async fn room() -> Vec<Finding> {
    crate::guest::room::shortages().await.into_iter().map(|shortage| Finding::failed(shortage, "")).collect()
}

/// `source` names what would have told what to expect.
pub async fn examine(expected: Option<&Expected>, source: &str) -> [Check; 2] {
    let Some(Expected { directory, mounts }) = expected else {
        return ["directory", "mounts"].map(|name| Check::done(name, Finding::needs(source)));
    };
    let mounts = mounts.clone();
    tokio::join!(
        Check::run("directory", users(directory.as_ref())),
        Check::run_apart("mounts", move || shares(&mounts))
    )
    .into()
}

async fn users(source: Option<&Source>) -> Finding {
    let Some(source) = source else { return Finding::ok("there is none, so the controller's own users count") };
    let fix = if source.own {
        "see whether slapd runs on the controller, and that port 389 is open to the workers"
    } else {
        "see the ONEAPP_LDAP_* inputs, and that this VM reaches the directory"
    };
    match directory::check(source).await {
        Err(error) => Finding::failed(error, fix),
        Ok(()) => checks::daemon(&Daemon::sssd()).map_or_else(
            |stopped| stopped,
            |()| Finding::ok(format!("{} answers, and SSSD runs", source.urls.join(", "))),
        ),
    }
}

fn shares(mounts: &Mounts) -> Vec<Finding> {
    let places = [(HOME, mounts.controller_home || mounts.home.is_some()), (SCRATCH, mounts.scratch.is_some())];
    let fix = "see the agent's log, and that the NFS server runs, exports it to this VM, and is reached on port 2049";
    let judge = |(place, is_wanted)| match (storage::is_shared(place), is_wanted) {
        (false, false) => None,
        (false, true) => Some(Finding::failed(format!("{place} is not mounted"), fix)),
        // This asks the server, which a listing from the cache would not.
        (true, _) => Some(match nix::sys::statvfs::statvfs(place) {
            Ok(room) if room.blocks_available() == 0 => Finding::failed(format!("{place} is full"), "make room there"),
            Ok(_) => Finding::ok(format!("{place} is mounted, and its server answers")),
            Err(error) => Finding::failed(format!("{place} does not work: {error}"), fix),
        }),
    };
    let of_another = |mount: &Mount| {
        let place = mount.path.display();
        if storage::is_in_place(mount) {
            Finding::ok(format!("{place} is mounted"))
        } else {
            Finding::failed(format!("{place} is not mounted"), "see the agent's log, and its entry in [[mounts]]")
        }
    };
    let findings = places.into_iter().filter_map(judge).chain(mounts.others.iter().map(of_another));
    Finding::ok("this VM needs none").unless(findings.collect())
}
