//! Runs Slurm's commands: by argument list, with a time limit, and whatever the caller's environment asks of them.

use std::ffi::OsStr;
use std::process::Stdio;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::process::Command;

use crate::{Error, Result};

/// The newest JSON format that both 24.11 and 26.05 write.
pub(crate) const JSON: &str = "--json=v0.0.42";

/// A way to reach slurmctld.
#[derive(Clone, Debug)]
pub struct Slurm {
    conf_server: Option<String>,
    limit: Duration,
    /// The user and group to run as.
    account: Option<u32>,
}

impl Slurm {
    /// Through this machine's own slurm.conf.
    pub fn local() -> Self {
        Self { conf_server: None, limit: Duration::from_secs(30), account: None }
    }

    /// From a machine that has no configuration of its own.
    pub fn served_by(host: &str) -> Self {
        Self { conf_server: Some(host.to_owned()), ..Self::local() }
    }

    pub fn with_limit(&self, limit: Duration) -> Self {
        Self { limit, ..self.clone() }
    }

    pub(crate) fn as_nobody(&self) -> Self {
        Self { account: Some(65_534), ..self.clone() }
    }

    pub(crate) async fn run(
        &self,
        program: &'static str,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<String> {
        let mut command = Command::new(program);
        command.args(args).stdin(Stdio::null()).kill_on_drop(true);
        if let Some(id) = self.account {
            command.uid(id).gid(id).current_dir("/");
        }
        // A filter such as SQUEUE_USERS would hide jobs, and a node that seems to have none gets terminated.
        for (name, _) in std::env::vars_os() {
            if ["SQUEUE_", "SCONTROL_"].iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
                command.env_remove(name);
            }
        }
        command.env("SLURM_TIME_FORMAT", "%s").env("SLURM_BITSTR_LEN", "0");
        command.envs(self.conf_server.iter().map(|host| ("SLURM_CONF_SERVER", host)));
        let output = tokio::time::timeout(self.limit, command.output())
            .await
            .map_err(|_| Error::TimedOut { program, limit: self.limit })?
            .map_err(|cause| Error::Missing { program, cause })?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let complaint = if output.stderr.is_empty() { &output.stdout } else { &output.stderr };
        Err(Error::Failed { program, said: one_line(&String::from_utf8_lossy(complaint)) })
    }
}

fn one_line(complaint: &str) -> String {
    let mut lines: Vec<_> =
        complaint.lines().map(|line| line.rsplit("error: ").next().unwrap_or(line).trim()).collect();
    lines.dedup();
    lines.join("; ").chars().filter(|c| !c.is_control()).take(400).collect()
}

/// Reads a JSON reply. One that carries errors has an empty list, which must not pass for a true one.
pub(crate) fn from_json<T: DeserializeOwned>(what: &'static str, text: &str, errors: fn(&T) -> &Errors) -> Result<T> {
    let reply = serde_json::from_str(text).map_err(|error| Error::unreadable(what, error))?;
    match errors(&reply).first() {
        Some(error) => Err(Error::unreadable(what, error)),
        None => Ok(reply),
    }
}

pub(crate) type Errors = Vec<serde_json::Value>;

/// A number in Slurm's JSON that may be unset or infinite.
#[derive(Clone, Copy, Default, Deserialize)]
pub(crate) struct Number {
    set: bool,
    infinite: bool,
    number: u64,
}

impl Number {
    pub fn finite(self) -> Option<u64> {
        (self.set && !self.infinite).then_some(self.number)
    }
}
