//! Finds a daemon among the VM's processes. Its pid file would be stale after a reboot, and during a reconfigure.

use std::collections::BTreeMap;
use std::sync::Mutex;

use nix::unistd::Pid;

use super::Daemon;
use crate::files;

static LAST_FOUND: Mutex<BTreeMap<&str, i32>> = Mutex::new(BTreeMap::new());

pub(super) fn find(daemon: &Daemon) -> Option<Pid> {
    let uid = files::user(daemon.runs_as).ok()?.uid.to_string();
    let is_it = |pid: &i32| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
        // Any user can name a process slurmd, but not one of root's.
        field("Name:") == Some(daemon.name) && field("Uid:") == Some(&uid) && field("State:") != Some("Z")
    };
    let scan =
        || std::fs::read_dir("/proc").ok()?.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok()).find(is_it);
    let mut last_found = LAST_FOUND.lock().ok()?;
    let pid = last_found.remove(daemon.name).filter(is_it).or_else(scan)?;
    last_found.insert(daemon.name, pid);
    Some(Pid::from_raw(pid))
}
