//! Runs Slurm's commands: by argument list, with a time limit, and whatever the caller's environment asks of them.

mod control;
mod label;
mod limits;
mod live;
mod queue;
mod reader;
mod records;
mod tracker;
mod version;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use oneburst_model::program;

use crate::{Error, Result};

pub use control::{NodeChange, SlurmWriter};
pub use label::JobLabel;
pub use live::LiveConfig;
pub use reader::QueueReader;
pub use tracker::QueueTracker;

/// A way to reach slurmctld.
#[derive(Clone, Debug, PartialEq)]
pub struct Slurm {
    conf_server: Option<String>,
    /// The slurm.conf, where it is not the one that the commands were built for.
    conf: Option<PathBuf>,
    /// Empty where the commands are on the PATH.
    folder: PathBuf,
    limit: Duration,
    /// The user and group to run as.
    account: Option<u32>,
    /// The process in whose network and mounts the commands run.
    namespaces_of: Option<u32>,
}

impl Slurm {
    /// Reaches Slurm through this machine's own slurm.conf.
    pub fn local() -> Self {
        Self {
            conf_server: None,
            conf: None,
            folder: PathBuf::new(),
            limit: Duration::from_secs(30),
            account: None,
            namespaces_of: None,
        }
    }

    /// Reaches Slurm from a machine that has no configuration of its own.
    pub fn served_by(host: &str) -> Self {
        Self { conf_server: Some(host.to_owned()), ..Self::local() }
    }

    /// Takes Slurm's commands from `folder`, for an installation that is not on the PATH.
    pub fn installed_in(&self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), ..self.clone() }
    }

    /// Reaches Slurm through that slurm.conf.
    pub fn configured_by(&self, conf: impl Into<PathBuf>) -> Self {
        Self { conf: Some(conf.into()), ..self.clone() }
    }

    pub fn with_limit(&self, limit: Duration) -> Self {
        Self { limit, ..self.clone() }
    }

    /// Reaches a slurmctld that has a network and mounts of its own, which are those of the process `pid`.
    pub fn in_namespaces_of(&self, pid: u32) -> Self {
        Self { namespaces_of: Some(pid), ..self.clone() }
    }

    pub(crate) fn as_nobody(&self) -> Self {
        Self { account: Some(65_534), ..self.clone() }
    }

    fn locate(&self, program: &str) -> PathBuf {
        Some(self.folder.join(program))
            .filter(|path| path.is_absolute() && path.exists())
            .unwrap_or_else(|| program.into())
    }

    fn command(&self, program: &str) -> program::Command {
        let Some(pid) = self.namespaces_of else { return program::command(self.locate(program)) };
        let mut command = program::command("nsenter");
        command.args(["--net", "--mount", &format!("--target={pid}"), "--"]).arg(self.locate(program));
        command
    }

    /// Runs a command for its JSON, in a format that this machine's release writes.
    pub(crate) async fn run_for_json(&self, program: &'static str, args: &[&str]) -> Result<String> {
        let format = format!("--json={}", self.client_version().await?.json_parser());
        self.run(program, [format.as_str()].iter().chain(args)).await
    }

    pub(crate) async fn run(
        &self,
        program: &'static str,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<String> {
        let mut command = self.command(program);
        command.args(args);
        if let Some(id) = self.account {
            command.uid(id).gid(id);
        }
        // A filter such as SQUEUE_USERS would hide jobs, and a node that seems to have none gets terminated.
        for (name, _) in std::env::vars_os() {
            if ["SQUEUE_", "SCONTROL_", "SINFO_", "SLURM_CLUSTERS"]
                .iter()
                .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
            {
                command.env_remove(name);
            }
        }
        command.env("SLURM_TIME_FORMAT", "%s").env("SLURM_BITSTR_LEN", "0");
        command.envs(self.conf_server.iter().map(|host| ("SLURM_CONF_SERVER", host)));
        command.envs(self.conf.iter().map(|file| ("SLURM_CONF", file)));
        program::run(&mut command, self.limit).await.map_err(|error| match error {
            program::Error::CannotRun(cause) => Error::Missing { program, cause },
            program::Error::TimedOut(limit) => Error::TimedOut { program, limit },
            program::Error::Failed { complaint, .. } => Error::Failed { program, said: one_line(&complaint) },
        })
    }
}

fn one_line(complaint: &str) -> String {
    let mut lines: Vec<_> =
        complaint.lines().map(|line| line.rsplit("error: ").next().unwrap_or(line).trim()).collect();
    lines.dedup();
    lines.join("; ").chars().filter(|c| !c.is_control()).take(400).collect()
}
