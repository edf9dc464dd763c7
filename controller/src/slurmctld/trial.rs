//! A trial of one of Slurm's daemons: the installed one, started in a scratch folder where it can do no harm.
//!
//! No daemon has a flag that checks a configuration or a saved state, so the only way to know is to start it.

use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::bail;
use oneburst_appliance::files::{self, PRIVATE, PRIVATE_DIR, PUBLIC, PUBLIC_DIR};
use oneburst_model::program;
use oneburst_model::site_slurm::is_auth_slurm;
use oneburst_slurm::{ConfLine, Slurm};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;
use tokio::time::{Instant, timeout_at};

use crate::config::conf_file;
use crate::config::slurm_files::{MAIN_FILE, SLURM_DIR};

/// Enough for a slurmctld with no state to load.
pub const START_TIMEOUT: Duration = Duration::from_secs(60);

const STATE_FOLDER: &str = "state";
/// The trial runs through a link of this name, so that nothing takes its process for the real slurmctld.
const PROGRAM_LINK: &str = "trial-slurmctld";
/// A daemon loads its last plugins just after it has logged that it runs.
const TIME_TO_LOAD_LAST_PLUGINS: Duration = Duration::from_millis(200);
const RUNNING_MESSAGE: &str = "Running as primary controller";
const CONFINED_MESSAGE: &str = "the trial is confined";

/// Settings with which a trial would act outside its folder, or not log that it runs.
const UNSAFE_KEYS: [&str; 10] = [
    "JobCompLoc",
    "JobCompType",
    "SlurmctldDebug",
    "SlurmctldLogFile",
    "SlurmctldPidFile",
    "SlurmctldPrimaryOffProg",
    "SlurmctldPrimaryOnProg",
    "SlurmSchedLogFile",
    "SlurmSchedLogLevel",
    "StateSaveLocation",
];

/// slurmctld needs some address besides 127.0.0.1.
const SET_UP_LOOPBACK: &str = "ip address add 127.0.0.2/8 dev lo && ip link set lo up || exit\n";
/// The shell is process 1 of its namespace, so every process of the trial ends with it. It ends when the daemon does, or
/// when its input is closed, which also happens if this program is killed.
const RUN_UNTIL_INPUT_CLOSES: &str = r#"echo "$0" >&2; cat <&0 >/dev/null & (exec -a "$@") & wait -n"#;
/// Under `auth/slurm` a daemon replaces the socket in /run by which this host's commands reach the real one.
const HIDE_RUN_FOLDER: &str = "mount --no-mtab -t tmpfs trial /run || exit\n";

/// What a trial can reach.
#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    /// Nothing: no node and no database.
    Isolated,
    /// All that this host can. The configuration must give the trial a port of its own.
    Host,
}

/// A daemon, and how to start it in a trial.
pub struct Launch<'a> {
    /// Lines of bash that run first, in the trial's namespaces and in its folder. An `exit` makes the trial impossible.
    pub set_up: &'a str,
    /// The name that the program is called by, from which Slurm tells which daemon it is.
    pub name: &'a str,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Words that the daemon logs once it runs.
    pub running_message: &'a str,
}

/// How a start went.
pub enum Outcome {
    /// The daemon runs until `process` is dropped, though it may have logged `errors`.
    Running { process: Child, errors: Vec<String> },
    /// The daemon has ended with these errors, of which the fatal ones come last.
    Failed(Vec<String>),
    /// This machine does not allow the namespaces, for this reason.
    Impossible(String),
}

/// The scratch folder, in which a daemon can be started any number of times.
pub struct Trial {
    scratch: TempDir,
}

/// A key for a trial under `auth/slurm`, which no real daemon accepts.
pub fn write_key(path: &Path) -> anyhow::Result<()> {
    let mut key = [0; 64];
    aws_lc_rs::rand::fill(&mut key).map_err(|_| anyhow::anyhow!("cannot make a key for a trial"))?;
    Ok(files::write(path, key, PRIVATE).map(drop)?)
}

impl Trial {
    /// Makes the folder in `parent`, for a slurmctld whose `SlurmUser` is `user`.
    pub fn new(parent: &Path, user: &'static str) -> anyhow::Result<Self> {
        let trial = Self { scratch: tempfile::Builder::new().prefix("oneburst-trial-").tempdir_in(parent)? };
        let access = if user == "root" { PRIVATE_DIR } else { PUBLIC_DIR };
        std::fs::set_permissions(trial.scratch.path(), Permissions::from_mode(access.mode))?;
        files::make_dir(trial.state_dir(), PRIVATE_DIR.owned_by(user))?;
        Ok(trial)
    }

    pub fn folder(&self) -> &Path {
        self.scratch.path()
    }

    pub fn conf_path(&self) -> PathBuf {
        self.scratch.path().join(MAIN_FILE)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.scratch.path().join(STATE_FOLDER)
    }

    /// Puts a file beside the trial's slurm.conf.
    pub fn write(&self, name: &str, text: &str) -> anyhow::Result<()> {
        Ok(files::write(self.scratch.path().join(name), text, PUBLIC).map(drop)?)
    }

    /// Links the files of Slurm's own folder that the trial does not have. It comes after every [`write`](Self::write).
    pub fn link_other_slurm_files(&self) -> anyhow::Result<()> {
        for entry in std::fs::read_dir(SLURM_DIR).into_iter().flatten().flatten() {
            let link = self.scratch.path().join(entry.file_name());
            if !link.exists() && link != self.conf_path() {
                symlink(entry.path(), link)?;
            }
        }
        Ok(())
    }

    /// Has Slurm's parser read `conf` as the trial's slurm.conf, and returns its objection if it has one.
    pub async fn syntax_error(&self, slurm: &Slurm, conf: &str) -> anyhow::Result<Option<String>> {
        self.write(MAIN_FILE, conf)?;
        match slurm.check_syntax(&self.conf_path()).await {
            Ok(()) => Ok(None),
            Err(oneburst_slurm::Error::Failed { said, .. }) => Ok(Some(self.without_scratch_path(&said))),
            Err(error) => Err(error.into()),
        }
    }

    /// Starts `slurmctld` with `conf` as its slurm.conf, but with its state and its log in the scratch folder. It fails
    /// if slurmctld neither runs nor ends within `timeout`.
    pub async fn start(
        &self,
        slurmctld: &Path,
        conf: &str,
        network: Network,
        timeout: Duration,
    ) -> anyhow::Result<Outcome> {
        self.write(MAIN_FILE, &confined(conf, &self.state_dir())?)?;
        let link = self.scratch.path().join(PROGRAM_LINK);
        if !link.is_symlink() {
            symlink(slurmctld, &link)?;
        }
        let mut set_up = "";
        let pairs = conf_file::parse(conf).map_err(anyhow::Error::msg)?.concat();
        if pairs.iter().any(|(key, value)| key.eq_ignore_ascii_case("AuthType") && is_auth_slurm(value)) {
            write_key(&self.folder().join("slurm.key"))?;
            set_up = HIDE_RUN_FOLDER;
        }
        let command = vec![link.into(), "-D".into(), "-f".into(), self.conf_path().into()];
        self.launch(Launch { set_up, name: "slurmctld", command, running_message: RUNNING_MESSAGE }, network, timeout)
            .await
    }

    /// Fails if the daemon neither runs nor ends within `timeout`.
    pub async fn launch(&self, launch: Launch<'_>, network: Network, timeout: Duration) -> anyhow::Result<Outcome> {
        let mut process = match self.command(&launch, network).spawn() {
            Ok(process) => process,
            Err(error) => return Ok(Outcome::Impossible(format!("cannot run unshare: {error}"))),
        };

        let mut lines = BufReader::new(process.stderr.take().expect("it is piped")).split(b'\n');
        let mut log = Vec::new();
        let mut deadline = Instant::now() + timeout;
        let has_ended = loop {
            let line = match timeout_at(deadline, lines.next_segment()).await {
                Ok(Ok(Some(line))) => self.without_scratch_path(&String::from_utf8_lossy(&line)),
                Ok(_) => break true,
                Err(_) => break false,
            };
            if line.contains(launch.running_message) {
                deadline = Instant::now() + TIME_TO_LOAD_LAST_PLUGINS;
            }
            log.push(line);
        };

        let logged_at = |level: &str| -> Vec<_> {
            log.iter().filter_map(|line| Some(line.split_once(level)?.1.trim().to_owned())).collect()
        };
        let errors = logged_at("error: ");
        let fatal = logged_at("fatal: ");
        if !log.iter().any(|line| line == CONFINED_MESSAGE) {
            Ok(Outcome::Impossible(log.join("; ")))
        } else if has_ended || !fatal.is_empty() {
            Ok(Outcome::Failed([errors, fatal].concat()))
        } else if log.iter().any(|line| line.contains(launch.running_message)) {
            // The daemon would block on a full pipe.
            tokio::spawn(async move { while let Ok(Some(_)) = lines.next_segment().await {} });
            Ok(Outcome::Running { process, errors })
        } else {
            bail!("a trial {} did not start within {} s", launch.name, timeout.as_secs())
        }
    }

    fn command(&self, launch: &Launch, network: Network) -> program::Command {
        let mut command = program::command("unshare");
        command.args(["--mount", "--propagation=private", "--pid", "--fork", "--kill-child", "--mount-proc"]);
        let mut script = format!("{}{RUN_UNTIL_INPUT_CLOSES}", launch.set_up);
        if network == Network::Isolated {
            command.arg("--net");
            script.insert_str(0, SET_UP_LOOPBACK);
        }
        command.args(["bash", "-c", &script, CONFINED_MESSAGE, launch.name]).args(&launch.command);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("SLURM_CONF", self.conf_path());
        command.current_dir(self.folder()).stdin(Stdio::piped()).stdout(Stdio::null());
        command
    }

    /// One of Slurm's messages as it would read outside the trial, and without scontrol's closing words.
    fn without_scratch_path(&self, message: &str) -> String {
        let message = message.split("; scontrol: fatal").next().unwrap_or(message);
        message.replace(&format!("{}/", self.scratch.path().display()), "")
    }
}

/// The lines of `conf`, less the settings whose keys `is_left_out`.
pub fn without_keys(conf: &str, is_left_out: impl Fn(&str) -> bool) -> anyhow::Result<String> {
    let mut text = String::new();
    for pairs in conf_file::parse(conf).map_err(anyhow::Error::msg)? {
        let kept = pairs.iter().filter(|(key, _)| !is_left_out(key));
        text += &format!("{}\n", kept.fold(ConfLine::default(), |line, (key, value)| line.with(key, value)));
    }
    Ok(text)
}

/// `conf`, for a slurmctld that writes only in `state_dir`.
fn confined(conf: &str, state_dir: &Path) -> anyhow::Result<String> {
    let places = [
        ("StateSaveLocation", state_dir.to_owned()),
        ("SlurmctldPidFile", state_dir.join("pid")),
        ("SlurmctldLogFile", state_dir.join("log")),
    ];
    let places: String = places.iter().map(|(key, path)| format!("{}\n", ConfLine::new(key, path.display()))).collect();
    Ok(places + &without_keys(conf, |key| crate::config::is_one_of(key, &UNSAFE_KEYS))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_keeps_off_the_real_state_logs_and_programs() {
        let conf =
            "statesavelocation=/real\nSlurmctldPrimaryOnProg=/real\nJobCompLoc=/real\nPartitionName=p MaxTime=5\n";
        let conf = confined(conf, Path::new("/trial")).unwrap();
        assert!(!conf.contains("real"), "{conf}");
        assert!(conf.contains("StateSaveLocation=/trial\n") && conf.contains("PartitionName=p MaxTime=5\n"), "{conf}");
    }
}
