//! Locks on VMs, templates and images.

use super::accounts::unix_time;
use super::codes::{ACTION, not_authorized};
use super::{Account, FrontEnd, Records, Rejection};
use serde_json::{Value as Json, json};

/// The levels of a lock. Each keeps out its own kind of operation and the higher ones, and 4 is the same as 1.
pub const USE: i32 = 1;
pub const MANAGE: i32 = 2;
const ALL: i32 = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    Vm(u32),
    Template(u32),
    Image(u32),
}

pub struct Lock {
    level: i32,
    owner: u32,
    /// In Unix time.
    time: u64,
}

impl std::fmt::Display for Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Vm(id) => write!(f, "VM [{id}]"),
            Self::Template(id) => write!(f, "TEMPLATE [{id}]"),
            Self::Image(id) => write!(f, "IMAGE [{id}]"),
        }
    }
}

impl Records {
    /// Adds an object's `LOCK`, if it has one, to its record.
    pub(super) fn with_lock(&self, object: Object, mut record: Json) -> Json {
        if let Some(Lock { level, owner, time }) = self.locks.get(&object) {
            record["LOCK"] = json!({ "LOCKED": level, "OWNER": owner, "TIME": time });
        }
        record
    }
}

impl FrontEnd {
    /// With `only_if_free` this is a test-and-set, which fails with the time of the lock that is there.
    pub(super) fn lock(
        &self,
        caller: &Account,
        object: Object,
        level: i32,
        only_if_free: bool,
    ) -> Result<(), Rejection> {
        if !(USE..=ALL).contains(&level) {
            return Err(Rejection::new(ACTION, "Wrong lock level specified"));
        }
        let locks = &mut self.records().locks;
        if only_if_free && let Some(lock) = locks.get(&object) {
            return Err(Rejection::new(ACTION, lock.time.to_string()));
        }
        locks.insert(
            object,
            Lock { level: if level == ALL { USE } else { level }, owner: caller.id, time: unix_time() },
        );
        Ok(())
    }

    pub(super) fn unlock(&self, object: Object) {
        self.records().locks.remove(&object);
    }

    /// Refuses an operation of the kind [`USE`] or [`MANAGE`] that a lock keeps out.
    pub(super) fn check_lock(&self, caller: &Account, object: Object, operation: i32) -> Result<(), Rejection> {
        if !caller.is_administrator() && self.records().locks.get(&object).is_some_and(|lock| lock.level <= operation) {
            let right = if operation == USE { "USE" } else { "MANAGE" };
            return Err(not_authorized(caller, &format!("{right} {object}")));
        }
        Ok(())
    }
}
