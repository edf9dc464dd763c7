//! `oneburst-worker guest`: sets the VM up from its context, with one-context's meaning for each variable.
//!
//! Each stage is a unit of the image. Only the first is on a worker's way to its first job.

mod disks;
pub mod network;
mod ssh;
mod start_script;

use std::path::{Component, Path};
use std::time::Duration;

use anyhow::Context as _;
use oneburst_appliance::daemon::systemd::run_tool;
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_appliance::guest::root_keys;
use oneburst_appliance::{ContextSource, process};
use oneburst_onegate::Context;

const ZONES: &str = "/usr/share/zoneinfo";
/// Exists from the first stage until the disks have been grown.
const DISKS_PENDING: &str = "/run/oneburst-disks-pending";
/// The units that only some contexts call for.
const USER_DATA_UNIT: &str = "cloud-init.target";
const START_SCRIPT_UNIT: &str = "oneburst-start-script.service";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Stage {
    /// The network and the time zone. It also queues cloud-init and the start script, if the context has any
    Early,
    /// sshd's host keys, root's authorised keys, and the size of the disks
    Access,
    /// START_SCRIPT
    StartScript,
}

/// One part that fails keeps no other from being done.
pub async fn set_up(stage: Stage, source: &ContextSource) -> anyhow::Result<()> {
    let context = source.context()?;
    let outcomes = match stage {
        Stage::Early => vec![
            network::configure(&context, Path::new(network::FOLDER)),
            set_time_zone(&context, Path::new("/etc/localtime")),
            queue_later_stages(&context).await,
        ],
        Stage::Access => {
            let grown = disks::grow(&context).await;
            std::fs::remove_file(DISKS_PENDING).ok();
            let root_keys = root_keys::add_from(&context, Path::new(root_keys::DIR)).map_err(Into::into);
            vec![grown, ssh::make_host_keys().await, root_keys]
        }
        Stage::StartScript => vec![start_script::run(&context, source)],
    };
    let failures: Vec<_> = outcomes.into_iter().filter_map(|outcome| Some(format!("{:#}", outcome.err()?))).collect();
    anyhow::ensure!(failures.is_empty(), failures.join("; "));
    Ok(())
}

/// Returns when the file systems have their final size.
pub async fn await_disks() {
    for _ in 0..3000 {
        if !Path::new(DISKS_PENDING).exists() {
            return;
        }
        process::report_alive("waiting for the disk to be grown");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// A variable that is empty counts as not set.
fn value<'a>(context: &'a Context, name: &str) -> Option<&'a str> {
    context.get(name).map(str::trim).filter(|value| !value.is_empty())
}

/// The units that come after this stage have not started yet, so they still wait for those that are queued here.
async fn queue_later_stages(context: &Context) -> anyhow::Result<()> {
    files::write(DISKS_PENDING, "", PUBLIC)?;
    let wanted = [(["USER_DATA", "USERDATA"], USER_DATA_UNIT), (start_script::VARIABLES, START_SCRIPT_UNIT)];
    for (_, unit) in wanted.iter().filter(|(names, _)| names.iter().any(|name| value(context, name).is_some())) {
        run_tool("systemctl", ["start", "--no-block", unit]).await?;
    }
    Ok(())
}

fn set_time_zone(context: &Context, link: &Path) -> anyhow::Result<()> {
    let Some(name) = value(context, "TIMEZONE") else { return Ok(()) };
    let zone = Path::new(ZONES).join(name);
    anyhow::ensure!(
        Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) && zone.is_file(),
        "TIMEZONE has {name:?}, which is no time zone such as Europe/Berlin, and is left out"
    );
    let new = link.with_extension("new");
    std::fs::remove_file(&new).ok();
    std::os::unix::fs::symlink(zone, &new).and_then(|()| std::fs::rename(new, link)).context("cannot set the time zone")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_zone_of_the_database_becomes_the_local_time() {
        let dir = tempfile::tempdir().unwrap();
        let link = dir.path().join("localtime");
        let set = |typed: &str| set_time_zone(&Context::parse(&format!("TIMEZONE='{typed}'")).unwrap(), &link);
        set(" Europe/Berlin\r").unwrap();
        for wrong in ["Europe", "Mars/Olympus", "../../../etc/passwd", "/etc/passwd"] {
            assert!(set(wrong).unwrap_err().to_string().contains("no time zone"), "{wrong}");
        }
        set("").unwrap();
        assert_eq!(link.read_link().unwrap(), Path::new("/usr/share/zoneinfo/Europe/Berlin"));
    }
}
