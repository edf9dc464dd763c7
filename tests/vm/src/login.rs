//! Root's shell in a guest, through its real sshd.

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use tempfile::TempDir;

use crate::program::{self, Outcome, Owned};
use crate::{PATIENCE, wait_for};

/// One connection that every command shares, since an emulated CPU takes seconds over a login.
pub struct Login {
    address: Ipv4Addr,
    master: Owned,
    dir: TempDir,
    opened: Instant,
}

impl Login {
    pub(crate) fn open(address: Ipv4Addr, key: &Path) -> Self {
        wait_for(&format!("a login on {address}"), || Self::try_open(address, key))
    }

    pub(crate) fn try_open(address: Ipv4Addr, key: &Path) -> Result<Self, String> {
        let dir = tempfile::tempdir().expect("a folder for a socket");
        let complaints = dir.path().join("stderr");
        let mut command = ssh(dir.path());
        command.args(["-M", "-N", "-i"]).arg(key).arg(format!("root@{address}"));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&complaints).expect("a new file"));
        let mut login = Self { address, master: Owned::spawn(&mut command), dir, opened: Instant::now() };
        let is_open = wait_for("ssh to log in or give up", || match login.master.has_ended() {
            true => Ok(false),
            false => login.dir.path().join("socket").exists().then_some(true).ok_or_else(|| "neither".to_owned()),
        });
        if is_open { Ok(login) } else { Err(std::fs::read_to_string(complaints).unwrap_or_default()) }
    }

    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    pub(crate) fn opened(&self) -> Instant {
        self.opened
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.feed(script, b"")
    }

    /// Like `run`, with standard input.
    #[track_caller]
    pub fn feed(&self, script: &str, input: &[u8]) -> String {
        let outcome = program::attempt(&mut self.command(script), input, PATIENCE);
        assert!(outcome.succeeded, "on {}, `{script}` failed:\n{}\n{}", self.address, outcome.stdout, outcome.stderr);
        outcome.stdout
    }

    pub fn attempt(&self, script: &str) -> Outcome {
        program::attempt(&mut self.command(script), b"", PATIENCE)
    }

    /// Runs a script until its output passes `test`, and returns that output.
    #[track_caller]
    pub fn until(&self, script: &str, test: impl Fn(&str) -> bool) -> String {
        wait_for(&format!("`{script}` on {}", self.address), || match self.attempt(script) {
            Outcome { succeeded: true, stdout, .. } if test(&stdout) => Ok(stdout),
            outcome => Err(format!("{}\n{}", outcome.stdout, outcome.stderr)),
        })
    }

    /// The process id of a unit that must be running.
    #[track_caller]
    pub fn pid_of(&self, unit: &str) -> u32 {
        let pid = self.run(&format!("systemctl show --value --property=MainPID {unit}"));
        pid.parse().ok().filter(|pid| *pid != 0).unwrap_or_else(|| panic!("{unit} does not run on {}", self.address))
    }

    /// Waits until a unit is up with another process than `old`.
    #[track_caller]
    pub fn wait_until_replaced(&self, unit: &str, old: u32) {
        let is_new = |shown: &str| {
            shown.contains("ActiveState=active") && !shown.lines().any(|line| line == format!("MainPID={old}"))
        };
        self.until(&format!("systemctl show --property=ActiveState,MainPID {unit}"), is_new);
    }

    fn command(&self, script: &str) -> Command {
        let mut command = ssh(self.dir.path());
        command.arg(format!("root@{}", self.address)).arg(format!("set -e -o pipefail; {script}"));
        command
    }
}

/// Reads nothing of the user's own SSH settings, and adds nothing to them.
fn ssh(dir: &Path) -> Command {
    let mut command = Command::new("ssh");
    command.args(["-F", "none", "-S"]).arg(dir.join("socket"));
    for option in [
        "BatchMode=yes",
        "ConnectTimeout=60",
        "IdentitiesOnly=yes",
        "IdentityAgent=none",
        "IdentityFile=none",
        "LogLevel=ERROR",
        "StrictHostKeyChecking=no",
        "UserKnownHostsFile=/dev/null",
    ] {
        command.args(["-o", option]);
    }
    command
}
