//! Lets Slurm in a VM keep a mount namespace for each job.
//!
//! Slurm binds a job's namespace to a file, which Linux allows only from a namespace with a lower id. On a real VM
//! slurmd is in the first of all. In the lab it is not, and Linux 6.18 gives each CPU a range of ids of its own, so a
//! later namespace may have the lower id, and its job would fail to launch.

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::libc;
use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, sched_setaffinity, setns, unshare};
use nix::unistd::Pid;

use crate::process::FirstProcess;

/// Moves the caller to a copy of its mount namespace that has a lower id than any later one.
///
/// Each CPU's ids only rise, so that is the lowest of one copy made on each.
pub fn precede_later_namespaces(_: &FirstProcess) -> Result<()> {
    let allowed = sched_getaffinity(Pid::this())?;
    let cpus = (0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true));
    let copies: Vec<File> = cpus.map(copy_on).collect::<Result<_>>()?;
    sched_setaffinity(Pid::this(), &allowed)?;
    let lowest = copies.into_iter().min_by_key(id_of).context("this process may run on no CPU")?;
    Ok(setns(lowest, CloneFlags::CLONE_NEWNS)?)
}

fn copy_on(cpu: usize) -> Result<File> {
    let mut only = CpuSet::new();
    only.set(cpu)?;
    sched_setaffinity(Pid::this(), &only)?;
    unshare(CloneFlags::CLONE_NEWNS).context("cannot copy the mount namespace")?;
    Ok(File::open("/proc/self/ns/mnt")?)
}

/// 0 on a kernel that is too old to tell, where ids rise across CPUs and any copy will do.
fn id_of(namespace: &File) -> u64 {
    let mut id = 0_u64;
    // SAFETY: the call writes one u64, which outlives it.
    unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_MNTNS_ID, &mut id) };
    id
}
