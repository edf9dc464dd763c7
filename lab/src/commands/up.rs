//! `up`: starting a lab's daemon, and waiting for its cluster.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::libc;
use oneburst_cluster::{ClusterFile, Config};
use oneburst_emulator::Size;

use super::{direct, ready, site};
use crate::channel::Channel;
use crate::cli::Up;
use crate::daemon::opennebula::{libvirt, servers};
use crate::daemon::service;
use crate::process::{FirstProcess, Handle, spawn_first, withhold_descriptors};
use crate::protocol::{Plan, RealServers};
use crate::registry::{Lab, Registry};
use crate::vm::hardware::{DEFAULT_SIZE, Hardware};
use crate::{files, host};

const DEFAULT_FILE: &str = "[pools.worker]\nmin = 3\n";
const OWNER_VARIABLE: &str = "ONEBURST_LAB_OWNER";

pub fn up(lab: &Lab, options: Up) -> Result<()> {
    let file = match &options.file {
        path if options.site.is_some() => site::cluster_file(path.as_deref())?,
        Some(path) => ClusterFile::load(path)?,
        None => ClusterFile::parse(DEFAULT_FILE)?,
    };
    // The daemon would refuse it too, but only after the root has been built.
    service::spec(&file, host::bindable_cpus())?;
    let boot_scripts = boot_scripts(&file.config, &options.boot_script)?;
    for (name, topology) in options.topology.iter().filter(|_| !options.empty) {
        let pool = file.config.pool(name).with_context(|| format!("--topology: there is no pool {name:?}"))?;
        Hardware::new(Size { cpus: pool.cpus.unwrap_or(DEFAULT_SIZE.cpus), ..DEFAULT_SIZE }, *topology)?;
    }
    let agents = host::find_agents()?;
    host::check_kernel()?;
    let owner = owner()?;
    let real_servers = real_servers(&options)?;
    let layer = options.layer.as_deref().map(layer).transpose()?;
    let root = |suite| options.root.prepare(suite);
    let pool_images = options.pool_suite.iter().map(|(pool, suite)| {
        ensure!(options.empty || file.config.pool(pool).is_some(), "--pool-suite: there is no pool {pool:?}");
        Ok((pool.clone(), root(*suite)?))
    });
    let plan = Plan {
        lab: lab.clone(),
        pool_images: pool_images.collect::<Result<_>>()?,
        image: if options.qemu.is_some() { PathBuf::new() } else { root(options.root.suite)? },
        layer,
        real_servers,
        agents,
        cluster_file: (!options.empty).then(|| file.text().to_owned()),
        clouds: file.config.clouds.iter().map(|(name, _)| name.to_string()).collect(),
        site: options.site.map(|nodes| site::plan(nodes, options.site_conf.as_deref())).transpose()?,
        cloud_options: options.cloud,
        boot_delay: options.boot_delay,
        boot_scripts,
        topologies: options.topology.into_iter().collect(),
        faults: options.fault,
        owner: owner.as_ref().map(AsRawFd::as_raw_fd),
    };

    let registry = Registry::lock()?;
    registry.claim(lab)?;
    // Real servers take seconds to start. Once the daemon listens, no sweep takes its folder, and other labs can go on.
    let started = start_daemon(&plan, || drop(registry));
    let needs_deploy = !plan.clouds.is_empty() && plan.site.is_none();
    let started = started.and_then(|()| if needs_deploy { direct::deploy_first(lab, &file) } else { Ok(()) });
    if let Err(error) = started {
        lab.end()?;
        Registry::lock()?.sweep()?;
        return Err(error.context(format!("cannot start lab {lab}")));
    }

    ready::until_booted(lab)?;
    if options.empty {
        eprintln!(
            "Lab {lab} is up and empty. Deploy on it with `oneburst-lab workstation --name {lab} -- oneburst deploy`."
        );
    } else if let Some(nodes) = options.site.filter(|_| !options.no_wait) {
        site::until_idle(lab, nodes, options.timeout)?;
        eprintln!("Lab {lab} is up. Go on with `oneburst-lab exec --name {lab} controller -- oneburst attach check`.");
    } else if !options.no_wait {
        ready::until_usable(lab, &file.config, options.timeout + options.boot_delay)?;
        eprintln!("Lab {lab} is up. Log in with `oneburst-lab ssh --name {lab}`, and end it with `down`.");
    }
    Ok(())
}

fn boot_scripts(config: &Config, given: &[(String, PathBuf)]) -> Result<BTreeMap<String, String>> {
    let read = |(pool, path): &(String, PathBuf)| {
        ensure!(config.pools.keys().any(|known| known.as_str() == pool), "--boot-script: there is no pool {pool:?}");
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok((pool.clone(), text))
    };
    given.iter().map(read).collect()
}

fn real_servers(options: &Up) -> Result<Option<RealServers>> {
    let Some(prefix) = options.opennebula.as_deref().filter(|prefix| !prefix.is_empty()).map(Path::new) else {
        ensure!(options.qemu.is_none(), "--qemu needs --opennebula");
        return Ok(None);
    };
    options.cloud.check_for_real_servers(options.qemu.is_some())?;
    options.qemu.iter().try_for_each(|_| libvirt::check_programs())?;
    let image = |path: &PathBuf| path.canonicalize().with_context(|| format!("--qemu: cannot open {}", path.display()));
    Ok(Some(RealServers { prefix: servers::check(prefix)?, qemu_image: options.qemu.as_ref().map(image).transpose()? }))
}

fn layer(folder: &Path) -> Result<PathBuf> {
    files::overlay_layer(folder).context("--layer")
}

fn owner() -> Result<Option<OwnedFd>> {
    let Some(typed) = std::env::var(OWNER_VARIABLE).ok().filter(|typed| !typed.is_empty()) else { return Ok(None) };
    let handle = typed.parse().ok().and_then(|pid| Handle::open(pid).ok());
    Ok(Some(handle.with_context(|| format!("{OWNER_VARIABLE}={typed} is not the id of a running process"))?.into()))
}

/// Calls `listening` once the daemon has its socket, and returns when it has started OpenNebula and the service.
fn start_daemon(plan: &Plan, listening: impl FnOnce()) -> Result<()> {
    let log = files::append(plan.lab.log())?;
    let (near, far) = UnixStream::pair()?;
    let mut command = FirstProcess::command("daemon");
    command.stdin(OwnedFd::from(far)).stdout(log.try_clone()?).stderr(log);
    let owner = plan.owner;
    let keep_only_the_owner = move || {
        withhold_descriptors();
        // SAFETY: the call takes no pointer.
        Errno::result(owner.map_or(0, |fd| unsafe { libc::fcntl(fd, libc::F_SETFD, 0) }))?;
        Ok(())
    };
    // SAFETY: the closure makes system calls only.
    unsafe { command.pre_exec(keep_only_the_owner) };
    let spawner = std::thread::spawn(move || spawn_first(move || command.spawn()));
    spawner.join().map_err(|_| anyhow!("the thread that starts the daemon panicked"))??;
    let mut daemon = Channel::new(near);
    daemon.ask::<()>(plan, Duration::from_secs(60))?;
    listening();
    daemon.ask(&(), 4 * servers::START_LIMIT)
}
