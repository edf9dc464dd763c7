//! Starts and stops the agent on a site's head node, where nothing else does.

use std::fs::File;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use nix::sys::signal::{Signal, kill};
use oneburst_appliance::daemon::systemd;
use oneburst_appliance::files::{self, PRIVATE, PUBLIC_DIR};
use oneburst_appliance::{LOG_DIR, clock, process};
use tokio::time::{Instant, sleep};

use crate::store::report::Report;

pub const UNIT: &str = "oneburst-attached";
const LIMIT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Returns once the agent has reported. Under systemd it then also starts at each boot.
pub async fn start() -> anyhow::Result<()> {
    let began = clock::wall();
    let log = Path::new(LOG_DIR).join("agent.log");
    if systemd::is_present() {
        let started = systemd::run_tool("systemctl", ["enable", "--now", UNIT]).await;
        started.context("cannot start the agent; is the package oneburst-head installed?")?;
    } else if !process::agent_runs() {
        files::make_dir(LOG_DIR, PUBLIC_DIR)?;
        let mut command = oneburst_model::program::command("setsid");
        command.arg("--fork").arg(std::env::current_exe()?).arg("controller");
        command.stdout(Stdio::null()).stderr(files::append(&log, PRIVATE)?);
        oneburst_model::program::run(&mut command, LIMIT).await.context("cannot start the agent")?;
    }
    let has_reported = || Report::load().is_ok_and(|report| report.written_at_ms >= began);
    let place = if systemd::is_present() { format!("`journalctl -u {UNIT}`") } else { log.display().to_string() };
    ensure!(comes_true(has_reported).await && process::agent_runs(), "the agent has not started; see {place}");
    Ok(())
}

/// Stops the agent, also for later boots. Returns its lock, which keeps out one that another supervisor than systemd starts.
pub async fn stop() -> anyhow::Result<File> {
    if systemd::is_present() {
        systemd::run_tool("systemctl", ["disable", "--now", UNIT]).await?;
    }
    // It fails only if the agent has just ended.
    process::agent().inspect(|pid| _ = kill(*pid, Signal::SIGTERM));
    ensure!(comes_true(|| !process::agent_runs()).await, "the agent does not end");
    process::become_the_agent().context("something has started the agent again; stop that, and run this again")
}

async fn comes_true(condition: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + LIMIT;
    while !condition() && Instant::now() < deadline {
        sleep(POLL_INTERVAL).await;
    }
    condition()
}
