//! Daemons where there is no systemd. They put themselves in the background, and the agent starts again what ends.

use std::fs::File;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use oneburst_model::program::{USUAL_LIMIT, command, run};
use tokio::time::{Instant, sleep};

use super::{Daemon, processes};
use crate::{Error, Result, files};

const STOP_LIMIT: Duration = Duration::from_secs(10);

pub(super) async fn start(daemon: &Daemon, log: File) -> Result<()> {
    let user = files::user(daemon.user)?;
    let mut command = command(daemon.program());
    command.args(&daemon.args).uid(user.uid.as_raw()).gid(user.gid.as_raw()).stdout(Stdio::null()).stderr(log);
    run(&mut command, USUAL_LIMIT).await.map(drop).map_err(Error::running(daemon.name))
}

pub(super) async fn stop(daemon: &Daemon) -> Result<()> {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let deadline = Instant::now() + STOP_LIMIT;
        let mut signalled = None;
        while Instant::now() < deadline {
            let Some(pid) = processes::find(daemon) else { return Ok(()) };
            if signalled.replace(pid) != Some(pid) {
                // It fails only if the daemon has just ended.
                kill(pid, signal).ok();
            }
            sleep(Duration::from_millis(20)).await;
        }
    }
    Err(Error::Unfit(format!("{} does not end, even when killed", daemon.name)))
}
