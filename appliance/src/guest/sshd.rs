//! oneburst's own settings of sshd.

use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;

use crate::files::{self, PUBLIC};
use crate::guest::Result;
use crate::guest::system::{self, SHORT};

pub const HOST_KEY: &str = "/etc/ssh/ssh_host_ed25519_key";
const FOLDER: &str = "/etc/ssh/sshd_config.d";

/// Writes the file of that name, or with no `settings` removes it. Does nothing where there is no sshd.
pub async fn configure(name: &str, settings: Option<&str>) -> Result<()> {
    let path = Path::new(FOLDER).join(name);
    let has_changed = match settings {
        Some(settings) => Path::new(FOLDER).is_dir() && files::write(path, settings, PUBLIC)?,
        None => path.exists() && system::remove(path).map(|()| true)?,
    };
    if has_changed { reload().await } else { Ok(()) }
}

/// Where there are login nodes, the machine with the keys is for administrators.
pub async fn admit_only_administrators(is_so: bool) -> Result<()> {
    configure("oneburst-administrators.conf", is_so.then_some("AllowGroups root sudo admin wheel\n")).await
}

pub async fn reload() -> Result<()> {
    if system::has_systemd() {
        let reload = ["try-reload-or-restart", "--no-block", "ssh.service"];
        return system::run("reload sshd", oneburst_model::program::command("systemctl").args(reload), SHORT)
            .await
            .map(drop);
    }
    let pid = system::read("/run/sshd.pid").trim().parse().ok().filter(|pid| *pid > 1);
    let is_sshd =
        |pid: &i32| Process::new(*pid).and_then(|process| process.stat()).is_ok_and(|stat| stat.comm == "sshd");
    if let Some(pid) = pid.filter(is_sshd) {
        // It fails only if sshd has just ended, and the next one reads the file anyway.
        kill(Pid::from_raw(pid), Signal::SIGHUP).ok();
    }
    Ok(())
}
