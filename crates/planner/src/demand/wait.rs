//! What a pending job waits for.

use std::sync::Arc;

/// A pool is named by its place in `view.pools`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Wait {
    Held(Arc<str>),
    Dependency(Arc<str>),
    FailedDependency(Arc<str>),
    Begin(u64),
    Throttled(u32),
    Licence(Arc<str>),
    /// The job's reservation, with its start if that is still ahead.
    Reservation(Arc<str>, Option<u64>),
    Maintenance(Arc<str>),
    Refused(Refusal),
    SetAside(Arc<str>),
    /// It has had VMs in vain too often, and gets no more. Slurm gives this reason.
    GivenUp(Arc<str>),
    NamedNodes,
    Impossible,
    /// It needs this pool's VMs in a certain cloud, and those in other clouds hold the places of its `max`.
    Displacing(usize),
    Learning(usize),
    Starting,
    /// Jobs that end before a VM could boot make room for it.
    AboutToBeFree,
    /// Its array's first tasks are being timed.
    FirstTasks,
    /// It fits on free nodes of the site's.
    StartingOnTheSite,
    /// No pool could run it, for this cause if there is one, and the site's nodes could.
    Site(Option<Refusal>),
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

/// A rule by which Slurm would not start a job on VMs, however many there were.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Refusal {
    /// The partition's name, and what it does, in words.
    Partition(Arc<str>, &'static str),
    /// The job by itself is outside this limit of its association or QOS.
    OutsideLimit(Arc<str>),
    /// Other jobs leave too little of this limit.
    LimitUsedUp(Arc<str>),
    /// The job asks for switches of a topology, and VMs are on none.
    Switches,
}
