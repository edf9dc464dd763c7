//! Finds a daemon among the VM's processes. Its pid file would be stale after a reboot, and during a reconfigure.

use std::collections::BTreeMap;
use std::sync::Mutex;

use nix::unistd::Pid;
use procfs::process::{Process, all_processes};

use super::Daemon;
use crate::files;

/// Each daemon's pid when it was last found, which spares a scan of all processes.
static LAST_FOUND: Mutex<BTreeMap<&str, i32>> = Mutex::new(BTreeMap::new());

pub(super) fn find(daemon: &Daemon) -> Option<Pid> {
    let uid = files::user(daemon.runs_as).ok()?.uid.as_raw();
    let is_the_daemon = |process: &Process| {
        process.stat().is_ok_and(|stat| stat.comm == daemon.name && stat.state != 'Z')
            // Any user can name a process slurmd, but not one of root's.
            && process.status().is_ok_and(|status| status.ruid == uid)
    };
    let mut last_found = LAST_FOUND.lock().ok()?;
    let known = last_found.remove(daemon.name).and_then(|pid| Process::new(pid).ok()).filter(is_the_daemon);
    let process = known.or_else(|| all_processes().ok()?.flatten().find(is_the_daemon))?;
    last_found.insert(daemon.name, process.pid);
    Some(Pid::from_raw(process.pid))
}
