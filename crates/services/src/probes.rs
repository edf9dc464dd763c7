//! Sees that each daemon that runs also answers. One that is frozen or stuck is still a process.

use std::time::Duration;

use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::guest::system::in_state;
use oneburst_model::program::{Command, command};

use crate::accounting::{self, database};
use crate::{Error, Result};

pub const EVERY: Duration = Duration::from_secs(10);
/// Less than the ten seconds after which sacctmgr gives up by itself.
const LIMIT: Duration = Duration::from_secs(8);

/// Names the first daemon that does not answer. Later ones depend on earlier ones.
pub async fn all_answer() -> Result<()> {
    let with = |program, args: &[&str]| {
        let mut command = command(program);
        command.args(args);
        command
    };
    probe(&Daemon::munged(), with("munge", &["--no-input"]), "no command of Slurm's works").await?;
    probe(&Daemon::sssd(), with("getent", &["-s", "sss", "passwd", "root"]), "the directory's users cannot log in")
        .await?;
    if in_state(accounting::HAS_WORKED).exists() {
        let effect = "accounting is down, and jobs run all the same";
        probe(&database::daemon(), database::ping()?, effect).await?;
        probe(&Daemon::slurmdbd(), with("sacctmgr", &["--noheader", "list", "cluster"]), effect).await?;
    }
    Ok(())
}

/// Any answer will do, a refusal too. A busy VM may miss one, so it asks twice.
async fn probe(daemon: &Daemon, mut question: Command, effect: &str) -> Result<()> {
    for _ in 0..2 {
        if !daemon.is_running() {
            return Ok(());
        }
        if !matches!(
            oneburst_model::program::run(&mut question, LIMIT).await,
            Err(oneburst_model::program::Error::TimedOut(_))
        ) {
            return Ok(());
        }
    }
    let (name, log) = (daemon.name(), daemon.log_file());
    Err(Error::Refused(format!(
        "{name} runs but does not answer, so {effect}: see {}. After `pkill -KILL {name}` it is started again",
        log.display()
    )))
}
