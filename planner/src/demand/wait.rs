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
