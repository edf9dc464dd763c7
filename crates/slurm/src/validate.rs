//! Has the installed Slurm judge a configuration that is not in force. slurmctld has no flag for that.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{Instant, timeout_at};

use crate::{Error, Result, Slurm};

const TRIAL_LIMIT: Duration = Duration::from_secs(60);
/// slurmctld loads its last plugins just after it has said that it runs.
const LAST_PLUGINS: Duration = Duration::from_millis(200);
const RUNNING: &str = "Running as primary controller";
const CONFINED: &str = "the trial is confined";

/// slurmctld needs some address besides 127.0.0.1. The shell is process 1, so everything ends with it. The last `exit`
/// keeps `timeout` from taking its place: that of coreutils 9.10 runs nothing as process 1.
/// Slurm tells which daemon it is from its first argument.
const PREPARE: &str = r#"ip address add 127.0.0.2/8 dev lo && ip link set lo up && echo "$0" >&2 &&
                         timeout --foreground --signal=KILL 90 bash -c 'exec -a slurmctld "$@"' bash "$@"; exit"#;

/// How a slurmctld fared that was started where it could reach no node.
#[derive(Debug, PartialEq, Eq)]
pub enum Trial {
    /// slurmctld ran, though it may have logged these errors.
    Ran(Vec<String>),
    Failed(Vec<String>),
    /// This machine does not allow the namespaces.
    Impossible(String),
}

/// Starts `slurmctld` in network, mount and PID namespaces of its own. Its state, log and pid file go where `conf`
/// says, so those must not be the real ones. `slurmctld` may be a link of another name.
pub async fn try_controller(slurmctld: &Path, conf: &Path) -> Result<Trial> {
    let mut command = oneburst_model::program::command("unshare");
    // The paths may be relative.
    command.current_dir(".");
    command.args(["--net", "--mount", "--propagation=private", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command.args(["sh", "-c", PREPARE, CONFINED]).arg(slurmctld).args(["-D", "-f"]).arg(conf);
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("SLURM_CONF", conf);
    let spawned = command.stdout(Stdio::null()).spawn();
    let mut child = match spawned {
        Ok(child) => child,
        Err(error) => return Ok(Trial::Impossible(format!("cannot run unshare: {error}"))),
    };
    let mut lines = BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n');
    let (mut log, mut deadline, mut runs) = (Vec::new(), Instant::now() + TRIAL_LIMIT, false);
    let ended = loop {
        match timeout_at(deadline, lines.next_segment()).await {
            Ok(Ok(Some(line))) => log.push(String::from_utf8_lossy(&line).into_owned()),
            Ok(_) => break true,
            Err(_) => break false,
        }
        if log.last().is_some_and(|line| line.contains(RUNNING)) {
            (deadline, runs) = (Instant::now() + LAST_PLUGINS, true);
        }
    };
    child.kill().await.ok();
    let said = |level| log.iter().filter_map(move |line| Some(line.split_once(level)?.1.trim().to_owned()));
    let (errors, fatal): (Vec<_>, Vec<_>) = (said("error: ").collect(), said("fatal: ").collect());
    if !log.iter().any(|line| line == CONFINED) {
        Ok(Trial::Impossible(log.join("; ")))
    } else if ended || !fatal.is_empty() {
        Ok(Trial::Failed([errors, fatal].concat()))
    } else if runs {
        Ok(Trial::Ran(errors))
    } else {
        Err(Error::TimedOut { program: "a trial start", limit: TRIAL_LIMIT })
    }
}

/// What jobs rely on at the moment.
#[derive(Debug, Default)]
pub struct InUse {
    /// The partitions that have jobs, waiting ones included.
    pub partitions: BTreeSet<String>,
    pub started_jobs: usize,
}

impl Slurm {
    pub async fn in_use(&self) -> Result<InUse> {
        let mut in_use = InUse::default();
        let listed = self.run("squeue", ["--all", "--noheader", "--format=%t %P"]).await?;
        for (state, partitions) in listed.lines().filter_map(|line| line.split_once(' ')) {
            in_use.started_jobs += usize::from(state != "PD");
            in_use.partitions.extend(partitions.trim().split(',').map(str::to_owned));
        }
        Ok(in_use)
    }
}
