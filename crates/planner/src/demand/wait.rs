//! What a pending job waits for.

use std::sync::Arc;

/// A pool is named by its place in `view.pools`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Wait {
    Held(Arc<str>),
    Dependency(Arc<str>),
    Begin(u64),
    Throttled(u32),
    Licence(Arc<str>),
    /// The job's reservation, with its start if that is still ahead.
    Reservation(Arc<str>, Option<u64>),
    Maintenance(Arc<str>),
    Partition(Arc<str>, &'static str),
    SetAside(Arc<str>),
    NamedNodes,
    Impossible,
    Learning(usize),
    Starting,
    /// Jobs that end before a VM could boot make room for it.
    AboutToBeFree,
    /// Its array's first tasks are being timed.
    FirstTasks,
    /// It fits on free nodes of the site's.
    StartingOnTheSite,
    /// No pool could run it, and the site's nodes could.
    Site,
    /// The site's nodes could run it, and it has not waited the pool's `burst_after` for them. `left` is in words.
    BurstAfter {
        pool: usize,
        left: Arc<str>,
    },
    /// It fits on free nodes, and Slurm, with this reason, has not started it for a while.
    Stalled(Arc<str>),
    /// It has stalled, and is given further nodes.
    GivenMore {
        reason: Arc<str>,
        pool: usize,
        nodes: u32,
    },
    /// An accounting limit may hold it back, which Slurm shows only once there is a node.
    HiddenLimit,
    Booting {
        pool: usize,
        vms: u32,
        asked: bool,
    },
    Full {
        pool: usize,
        nodes: u32,
    },
}
