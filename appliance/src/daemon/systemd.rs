//! Daemons as transient systemd units, named `oneburst-<daemon>.service`.
//!
//! The package's units order themselves against these names, which is what makes a shutdown go in the right order.

use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;

use oneburst_model::program::{Command, USUAL_LIMIT, command};

use super::Daemon;
use crate::files::{self, PRIVATE};
use crate::{Error, Result};

const TRANSIENT_UNITS: &str = "/run/systemd/transient";

const EVERY_DAEMON: [&str; 4] = [
    "After=network.target network-online.target remote-fs.target",
    // Shorter than the agent's wait for systemd-run, so that a daemon that hangs is ended and not left starting.
    "TimeoutStartSec=80",
    "TimeoutStopSec=60",
    // Otherwise the kernel's killing of one process for memory would stop the whole unit.
    "OOMPolicy=continue",
];

const SLURM_DAEMON: [&str; 4] =
    ["Type=notify", "After=oneburst-munged.service", "TasksMax=infinity", "LimitNOFILE=131072"];

/// Properties of a daemon that forks. If it forks twice, as slurmdbd does, systemd may follow the child that ends.
const FORKING: [&str; 2] = ["Type=forking", "ExitType=cgroup"];

/// Jobs inherit its limits, and their steps must outlive it. Its arguments change, so no other unit may name it:
/// systemd would keep the old unit.
const SLURMD: [&str; 6] = [
    "After=dbus.service",
    "Before=oneburst-leave.service",
    "KillMode=process",
    "Delegate=yes",
    "LimitMEMLOCK=infinity",
    "LimitSTACK=infinity",
];

/// It renews the primary's lease until the very end of a shutdown, and whatever else wants the CPU or the memory.
const KEEPER: [&str; 3] = ["DefaultDependencies=no", "CPUWeight=10000", "OOMScoreAdjust=-1000"];

/// Properties and options that an older systemd refuses, each with the release that brought it.
const LATER_ADDITIONS: [(&str, u32); 3] = [("OOMPolicy=", 243), ("ExitType=", 250), ("--expand-environment=", 254)];

/// `systemd-run`, without those of `arguments` that the installed systemd does not know.
pub async fn run_command(arguments: impl IntoIterator<Item = impl AsRef<str>>) -> Command {
    static RELEASE: OnceLock<u32> = OnceLock::new();
    if RELEASE.get().is_none()
        && let Ok(banner) = run_tool("systemd-run", ["--version"]).await
        && let Some(release) = banner.split_whitespace().nth(1).and_then(|release| release.parse().ok())
    {
        RELEASE.get_or_init(|| release);
    }
    let mut command = command("systemd-run");
    for argument in
        arguments.into_iter().filter(|argument| RELEASE.get().is_none_or(|release| knows(*release, argument.as_ref())))
    {
        command.arg(argument.as_ref());
    }
    command
}

fn knows(release: u32, argument: &str) -> bool {
    let name = argument.trim_start_matches("--property=");
    LATER_ADDITIONS.iter().all(|(addition, since)| release >= *since || !name.starts_with(addition))
}

pub fn is_present() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub async fn run_tool(tool: &str, args: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>) -> Result<String> {
    oneburst_model::program::run(command(tool).args(args), USUAL_LIMIT).await.map_err(Error::running(tool))
}

fn unit(daemon: &Daemon) -> String {
    format!("oneburst-{}.service", daemon.name)
}

/// The agent, not systemd, starts a daemon again, since it alone knows whether the old arguments still hold.
pub(super) async fn start(daemon: &Daemon) -> Result<()> {
    let run = async || {
        let ran = oneburst_model::program::run(&mut run_command(arguments(daemon)).await, USUAL_LIMIT).await;
        ran.map(drop).map_err(Error::running("systemd-run"))
    };
    let is_taken = |started: &Result<()>| started.as_ref().is_err_and(|error| error.to_string().contains("already"));
    let mut started = run().await;
    // A unit keeps its name for a moment after its daemon has died, and for as long as any child lingers.
    if is_taken(&started) {
        stop(daemon).await?;
        started = run().await;
    }
    // One that another unit is ordered against stays for good.
    if is_taken(&started) {
        started = run_tool("systemctl", ["start", &unit(daemon)]).await.map(drop);
    }
    if started.is_err() {
        keep_last_words(daemon).await;
    }
    started
}

/// A daemon that fails before it has opened its log says why on standard error alone. That cannot simply go to the
/// log: under systemd, Slurm's daemons write every line to both.
async fn keep_last_words(daemon: &Daemon) {
    let last_lines = ["--boot", "--quiet", "--lines=10", "--output=cat", "--identifier", daemon.name];
    if let Ok(said) = run_tool("journalctl", last_lines).await
        && let Ok(mut log) = files::append(daemon.log_file(), PRIVATE.owned_by(daemon.user))
    {
        // The start has failed either way, and the journal still has them.
        log.write_all(said.as_bytes()).ok();
    }
}

pub(super) async fn stop(daemon: &Daemon) -> Result<()> {
    // A new VM has no such unit, and asking systemd would be a good part of its time to join.
    if !daemon.is_running() && !Path::new(TRANSIENT_UNITS).join(unit(daemon)).exists() {
        return Ok(());
    }
    match run_tool("systemctl", ["stop", &unit(daemon)]).await {
        Err(error) if error.to_string().contains("not loaded") => Ok(()),
        stopped => stopped.map(drop),
    }?;
    // Someone has started it by hand, outside the unit.
    if daemon.is_running() { super::direct::stop(daemon).await } else { Ok(()) }
}

fn arguments(daemon: &Daemon) -> Vec<String> {
    let own = [format!("Description={}, run by oneburst", daemon.name), format!("User={}", daemon.user)];
    let kind: &[&str] = if daemon.notifies { &SLURM_DAEMON } else { &FORKING };
    let particular: &[&str] = match daemon.name {
        "slurmd" => &SLURMD,
        super::MIRROR_KEEPER => &KEEPER,
        _ => &[],
    };
    let properties = own.iter().map(String::as_str).chain([&EVERY_DAEMON, kind, particular].concat());

    let mut arguments = ["--quiet", "--collect", "--expand-environment=no"].map(str::to_owned).to_vec();
    arguments.push(format!("--unit={}", unit(daemon)));
    arguments.extend(properties.map(|property| format!("--property={property}")));
    arguments.push(daemon.program().display().to_string());
    arguments.extend(daemon.notifies.then(|| "--systemd".to_owned()));
    arguments.extend(daemon.args.iter().cloned());
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn systemd_239_is_given_nothing_that_came_later() {
        let refused = |release| -> Vec<_> {
            arguments(&Daemon::munged()).into_iter().filter(|argument| !knows(release, argument)).collect()
        };
        assert_eq!(
            refused(239),
            ["--expand-environment=no", "--property=OOMPolicy=continue", "--property=ExitType=cgroup"]
        );
        assert!(refused(254).is_empty());
    }
}
