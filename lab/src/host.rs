//! What the lab needs of the machine that it runs on.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, unshare};
use nix::unistd::{Pid, geteuid};

use crate::process::Handle;
use crate::protocol::Agents;

const AGENTS: [&str; 2] = ["oneburst", "oneburst-worker"];

pub fn require_root() -> Result<()> {
    ensure!(geteuid().is_root(), "the lab needs root, to make namespaces and mounts: run it with sudo");
    Ok(())
}

/// Names everything that is missing at once. Overlays, veth and bridges may be modules that load on first use, so
/// those are reported where they are first used.
pub fn check_kernel() -> Result<()> {
    let mut missing = Vec::new();
    if let Err(error) = Handle::open(std::process::id() as i32) {
        missing.push(format!("pidfd_open, which came with Linux 5.3 ({error})"));
    }
    for (name, flag) in [
        ("mount", CloneFlags::CLONE_NEWNS),
        ("network", CloneFlags::CLONE_NEWNET),
        ("PID", CloneFlags::CLONE_NEWPID),
        ("UTS", CloneFlags::CLONE_NEWUTS),
        ("IPC", CloneFlags::CLONE_NEWIPC),
    ] {
        // The trial namespace goes away with its thread.
        if let Ok(Err(errno)) = std::thread::spawn(move || unshare(flag)).join() {
            missing.push(format!("{name} namespaces ({})", errno.desc()));
        }
    }
    if !missing.is_empty() {
        bail!("this host does not give the lab {}. A container must be privileged to run it", missing.join(", "));
    }
    Ok(())
}

/// How many CPUs, counted from the first, a VM can bind tasks to.
pub fn bindable_cpus() -> u32 {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).take_while(|cpu| allowed.is_set(*cpu) == Ok(true)).count() as u32
}

/// An agent of the same build as the lab, or else the one that is installed.
pub fn find_agent(name: &str) -> Result<PathBuf> {
    let beside = std::env::current_exe().ok().and_then(|lab| which::which(lab.with_file_name(name)).ok());
    let found = beside.or_else(|| which::which(name).ok()).with_context(|| {
        format!("`{name}` is neither beside oneburst-lab nor on PATH: build or install it as you did the lab")
    })?;
    Ok(found.canonicalize()?)
}

pub fn find_agents() -> Result<Agents> {
    AGENTS.into_iter().map(|name| Ok((name.to_owned(), find_agent(name)?))).collect()
}

pub fn agents_in(folder: &Path) -> Result<Agents> {
    let folder = folder.canonicalize().with_context(|| format!("cannot open {}", folder.display()))?;
    let find = |name: &str| {
        let path =
            which::which(folder.join(name)).with_context(|| format!("{} has no program `{name}`", folder.display()))?;
        Ok((name.to_owned(), path))
    };
    AGENTS.into_iter().map(find).collect()
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("the kernel gives no random bytes: {error}"))?;
    Ok(bytes)
}
