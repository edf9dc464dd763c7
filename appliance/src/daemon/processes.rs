//! Finds a daemon among the VM's processes. Its pid file would be stale after a reboot, and during a reconfigure.

use std::collections::BTreeMap;
use std::sync::Mutex;

use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{Process, Stat, all_processes};

use super::Daemon;
use crate::files;

/// Each daemon's process when it was last found, which spares a scan of all processes.
static LAST_FOUND: Mutex<BTreeMap<&str, Stat>> = Mutex::new(BTreeMap::new());

pub(super) fn find(daemon: &Daemon) -> Option<Pid> {
    let mut last_found = LAST_FOUND.lock().ok()?;
    let found = last_found.remove(daemon.name).filter(still_runs).or_else(|| scan_for(daemon))?;
    let pid = Pid::from_raw(found.pid);
    last_found.insert(daemon.name, found);
    Some(pid)
}

/// A later process with the same pid has another start time.
fn still_runs(known: &Stat) -> bool {
    let now = Stat::from_file(format!("/proc/{}/stat", known.pid));
    now.is_ok_and(|now| now.starttime == known.starttime && is_running_as(&now, &known.comm))
}

fn scan_for(daemon: &Daemon) -> Option<Stat> {
    // Any user can name a process slurmd, but not one of root's.
    let has_its_user = |process: &Process| {
        files::user(daemon.runs_as)
            .is_ok_and(|user| process.status().is_ok_and(|status| status.ruid == user.uid.as_raw()))
    };
    all_processes().ok()?.flatten().find_map(|process| {
        process.stat().ok().filter(|stat| is_running_as(stat, daemon.name) && has_its_user(&process))
    })
}

fn is_running_as(process: &Stat, name: &str) -> bool {
    process.comm == name && process.state != 'Z'
}
