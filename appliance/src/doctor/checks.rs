//! The checks that are the same on the controller and on a worker.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::statvfs::statvfs;
use oneburst_model::software::Software;
use oneburst_onegate::{Client, Service};
use oneburst_slurm::Version;
use tokio::net::TcpStream;

use super::Finding;
use crate::daemon::Daemon;
use crate::software;
use crate::{LOG_DIR, RUN_DIR, Result, ThisVm, host, munge, process};

/// Short enough for a check to make two requests and still name its own cause.
pub const PATIENCE: Duration = Duration::from_secs(6);
const SLOW_GATE: Duration = Duration::from_secs(2);
/// Munge's credentials last five minutes.
const SKEW_LIMIT: Duration = Duration::from_secs(240);
const NOTABLE_SKEW: Duration = Duration::from_secs(30);
const LITTLE_ROOM: u64 = 64 << 20;
const NO_ROOM: u64 = 1 << 20;

pub fn context(vm: &Result<ThisVm>) -> Finding {
    match vm {
        Ok(vm) => Finding::ok(format!("VM {}, with a token for {}", vm.gate.vm_id(), vm.gate.endpoint())),
        Err(error) => Finding::failed(error, "correct the VM template, and replace or reboot this VM"),
    }
}

pub fn agent(unit: &str) -> Finding {
    if process::agent_runs() {
        return Finding::ok("it runs");
    }
    let fix = format!("see `journalctl -u oneburst -u {unit}`, and then `systemctl start oneburst`");
    Finding::failed("the agent is not running", &fix)
}

/// A client that does not try again, and the service if OneGate gives it.
pub async fn onegate(vm: Option<&ThisVm>) -> (Finding, Option<(Client, Service)>) {
    let Some(vm) = vm else { return (Finding::needs("the context"), None) };
    let routes = || procfs::net::route().unwrap_or_default();
    if let Some(address) = host::link_local_gate(&vm.context).filter(|gate| !host::is_on_link(&routes(), *gate)) {
        let cause =
            format!("OneGate is behind the transparent proxy at {address}, and this VM has no on-link route to it");
        let fix = format!("run `ip route add {address} dev eth0`, and see image.md of the manual for a lasting route");
        return (Finding::failed(cause, &fix), None);
    }
    let (gate, began) = (vm.gate.with_patience(PATIENCE, 0), Instant::now());
    let fix = "this VM's network must reach ONEGATE_ENDPOINT; if it does, ask the cloud's administrator to see \
               `systemctl status opennebula-gate opennebula-flow` and their logs in /var/log/one";
    match gate.service().await {
        Err(error) => (Finding::failed(error, fix), None),
        Ok(service) => {
            let answer = format!("it lists service {} in {} ms", service.id, began.elapsed().as_millis());
            let finding = if began.elapsed() > SLOW_GATE { Finding::warning(answer, fix) } else { Finding::ok(answer) };
            (finding, Some((gate, service)))
        }
    }
}

/// Every VM can compare itself with OneGate's clock, and needs no working Munge for that.
pub async fn clock(gate: Option<&Client>) -> Finding {
    let Some(gate) = gate else { return Finding::needs("OneGate") };
    let Some(theirs) = gate.clock().await else { return Finding::needs("a Date header from OneGate") };
    clock_against(theirs, "the front-end's")
}

/// Compares this VM's clock with `theirs`. `other` names its owner, as in "the controller's".
pub fn clock_against(theirs: SystemTime, other: &str) -> Finding {
    let (skew, side) = match SystemTime::now().duration_since(theirs) {
        Ok(skew) => (skew, "ahead of"),
        Err(error) => (error.duration(), "behind"),
    };
    let cause = format!("the clock of this VM is {} s {side} {other}", skew.as_secs());
    let fix = "give the VMs a time server that they can reach, and see `timedatectl timesync-status`; if this VM's \
               time is right, it is the other clock that must be set";
    match skew {
        _ if skew > SKEW_LIMIT => Finding::failed(cause, fix),
        _ if skew > NOTABLE_SKEW => Finding::warning(cause, fix),
        _ => Finding::ok(format!("within {} s of {other}", skew.as_secs() + 1)),
    }
}

pub fn daemon(daemon: &Daemon) -> Result<(), Finding> {
    let said = daemon.last_complaint().map(|said| format!("; its last error was: {said}")).unwrap_or_default();
    let fix = format!("the agent starts it when it can; see its log, and {}", daemon.log_file().display());
    let stopped = || Finding::failed(format!("{} is not running{said}", daemon.name()), &fix);
    daemon.is_running().then_some(()).ok_or_else(stopped)
}

pub async fn munged() -> Finding {
    if let Err(finding) = daemon(&Daemon::munged()) {
        return finding;
    }
    match munge::make_proof().await {
        Ok(_) => Finding::ok("it works"),
        Err(error) => Finding::failed(error, &format!("see {LOG_DIR}/munged.log")),
    }
}

/// Judges the release that a daemon was `found` to be of.
pub fn slurm_version(daemon: &str, found: oneburst_slurm::Result<Version>) -> Result<Version, Finding> {
    let fix = format!("use an image with Slurm {} or later", Version::OLDEST);
    match found {
        Ok(version) if version >= Version::OLDEST => Ok(version),
        Ok(version) => Err(Finding::failed(format!("{daemon} is of Slurm {version}, which is too old"), &fix)),
        Err(error) => Err(Finding::failed(error, &fix)),
    }
}

pub async fn connect(address: IpAddr, port: u16) -> std::io::Result<()> {
    tokio::time::timeout(PATIENCE / 2, TcpStream::connect(SocketAddr::new(address, port))).await?.map(drop)
}

/// Finds nothing on a VM that has no `packages` and no `setup`.
pub fn software(wanted: Option<&Software>) -> Vec<Finding> {
    let log = format!("all its output is in {}", software::log_file().display());
    let judge = |wanted: &Software| match software::failure_of(wanted) {
        Some(failure) => Finding::failed(failure, &log),
        None if software::is_installed(wanted) => Finding::ok("its packages are installed, and its setup has run"),
        None => Finding::warning("its software is still being installed, or has changed since it joined", &log),
    };
    wanted.map(judge).into_iter().collect()
}

pub fn disk() -> Vec<Finding> {
    let places = ["/var/spool", "/var/lib", LOG_DIR, "/etc", RUN_DIR];
    let room = |place: &str| statvfs(Path::new(place)).ok().map(|disk| disk.blocks_available() * disk.fragment_size());
    let fullest = places.into_iter().filter_map(|place| Some((room(place)?, place))).min_by_key(|(room, _)| *room);
    let fix = "delete files or grow the disk; Slurm takes no job that it cannot store";
    let finding = fullest.map(|(room, place)| match room {
        ..NO_ROOM => Finding::failed(format!("the disk that holds {place} is full"), fix),
        NO_ROOM..LITTLE_ROOM => Finding::warning(format!("only {} MiB are left for {place}", room >> 20), fix),
        _ => Finding::ok(format!("at least {} MiB are free", room >> 20)),
    });
    finding.into_iter().collect()
}
