//! Daemons as transient systemd units, named `oneburst-<daemon>.service`.

use std::path::Path;

use tokio::process::Command;

use super::Daemon;
use crate::{Result, program};

pub(super) fn is_present() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

fn unit(daemon: &Daemon) -> String {
    format!("oneburst-{}.service", daemon.name)
}

/// The agent, not systemd, starts a daemon again, since it alone knows whether the old arguments still hold.
pub(super) async fn start(daemon: &Daemon) -> Result<()> {
    let mut properties =
        vec![format!("User={}", daemon.user), format!("StandardError=append:{}", daemon.log_file().display())];
    properties.extend(["After=network-online.target remote-fs.target".to_owned()]);
    let own: &[&str] = if daemon.notifies {
        &[
            "Type=notify",
            "After=oneburst-munged.service",
            // Jobs inherit these, and their steps must outlive slurmd.
            "KillMode=process",
            "Delegate=yes",
            "TasksMax=infinity",
            "LimitNOFILE=131072",
            "LimitMEMLOCK=infinity",
            "LimitSTACK=infinity",
        ]
    } else {
        &["Type=forking"]
    };
    properties.extend(own.iter().map(|property| (*property).to_owned()));
    let mut command = Command::new("systemd-run");
    command.args(["--quiet", "--collect", "--expand-environment=no", "--unit", &unit(daemon)]);
    command.args(properties.iter().map(|property| format!("--property={property}")));
    command.arg(daemon.program()).args(daemon.notifies.then_some("--systemd")).args(&daemon.args);
    program::output(&mut command).await.map(drop)
}

pub(super) async fn stop(daemon: &Daemon) -> Result<()> {
    program::output(Command::new("systemctl").args(["stop", &unit(daemon)])).await.map(drop)
}
