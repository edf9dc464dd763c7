//! The namespaces of a VM, and the powers over the host that its root does not get.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::sched::{CloneFlags, setns, unshare};
use nix::time::{ClockId, clock_gettime};

use crate::process::FirstProcess;

const CLONE_NEWTIME: CloneFlags = CloneFlags::from_bits_retain(0x80);

/// CAP_SYS_MODULE, CAP_SYS_RAWIO, CAP_SYS_BOOT and CAP_SYS_TIME, which no namespace confines.
const HOST_POWERS: [libc::c_ulong; 4] = [16, 17, 22, 25];

/// Gives the VM its own host name, System V objects and uptime. Its network and PID namespaces are made for it.
pub fn separate(_: &FirstProcess) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC).context("cannot make UTS and IPC namespaces")?;
    nix::unistd::sethostname("localhost")?;
    // Slurm tells from a node's uptime that it has rebooted. A kernel without time namespaces shows the host's.
    if unshare(CLONE_NEWTIME).is_ok() {
        let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME)?.tv_sec();
        std::fs::write("/proc/self/timens_offsets", format!("{} -{uptime} 0", libc::CLOCK_BOOTTIME))?;
        setns(File::open("/proc/self/ns/time_for_children")?, CLONE_NEWTIME)?;
    }
    Ok(())
}

/// Puts the caller, which must have no other threads, and its later children in the VM whose first process has the
/// folder `process` in a `/proc`.
pub fn enter(process: &Path) -> Result<()> {
    let open = |name: &&str| File::open(process.join("ns").join(name));
    let namespaces: Vec<_> = ["ipc", "uts", "net", "pid", "mnt"].iter().map(open).collect::<Result<_, _>>()?;
    for namespace in open(&"time").into_iter().chain(namespaces) {
        setns(namespace, CloneFlags::empty())?;
    }
    give_up_host_powers()
}

/// Guards against accidents, such as a `date --set` meant for the VM. It is no defence against a hostile root.
pub fn give_up_host_powers() -> Result<()> {
    for capability in HOST_POWERS {
        // SAFETY: the call takes no pointer.
        Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) })?;
    }
    Ok(())
}
