//! `oneburst status`.

use std::io::IsTerminal;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_deploy::Reach;

use super::Format;
use super::screen::Screen;
use crate::health::Status;
use crate::store::report::Report;

/// 1 is any error, and 2 a wrong command line.
const DEGRADED: u8 = 3;
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const HOME_AND_CLEAR: &str = "\x1b[H\x1b[J";

pub fn show(format: Format) -> anyhow::Result<ExitCode> {
    let now = clock::wall();
    let status = Status::of(Report::load()?, now);
    format.print(&status, || Screen::of_output().render(&status, now))?;
    Ok(exit_code(status.healthy))
}

/// For a workstation.
pub async fn from_afar(file: &Path, reach: &Reach, format: Format) -> anyhow::Result<ExitCode> {
    Ok(exit_code(oneburst_deploy::status(file, reach, format.json).await?))
}

fn exit_code(is_healthy: bool) -> ExitCode {
    if is_healthy { ExitCode::SUCCESS } else { DEGRADED.into() }
}

/// Redraws a terminal. Anything else gets one report after another, in JSON one to a line.
pub async fn watch(format: Format) -> anyhow::Result<ExitCode> {
    loop {
        let now = clock::wall();
        let status = Status::of(Report::load()?, now);
        let frame = match (format.json, std::io::stdout().is_terminal()) {
            (true, _) => serde_json::to_string(&status)?,
            (_, true) => format!("{HOME_AND_CLEAR}{}", Screen::of_output().render(&status, now)),
            _ => Screen::of_output().render(&status, now) + "\n",
        };
        if !super::print(&frame)? {
            return Ok(ExitCode::SUCCESS);
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
}
