//! Has the slurmctld of a new image take up a copy of the queue, where no user and no worker reaches it.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{self, PRIVATE, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::{LOG_DIR, process};
use oneburst_model::program::{USUAL_LIMIT, command};
use oneburst_slurm::Slurm;
use tokio::time::{Instant, sleep};

use crate::config::slurm_files::{SLURM_DIR, STATE_DIR};

const DIR: &str = "/var/spool/oneburst-probation";
const PORT: u16 = 6820;
const LIMIT: Duration = Duration::from_secs(240);

/// Succeeds if it starts with the configuration that is on the disk, and lists the nodes and the jobs.
pub async fn take_up_the_queue() -> anyhow::Result<()> {
    let (dir, slurmctld) = (Path::new(DIR), Daemon::slurmctld());
    // An earlier agent may have left one.
    slurmctld.stop().await?;
    std::fs::remove_dir_all(dir).ok();
    files::make_dir(dir, PUBLIC_DIR)?;
    let mut cp = command("cp");
    oneburst_model::program::run(cp.args(["--archive", SLURM_DIR, STATE_DIR, DIR]), USUAL_LIMIT)
        .await
        .context("cannot copy the queue")?;
    let conf = dir.join("slurm/slurm.conf");
    files::write(&conf, out_of_reach(&std::fs::read_to_string(&conf)?), PUBLIC)?;
    files::make_dir("/run/slurmctld", PUBLIC_DIR.owned_by("slurm"))?;
    files::append(Path::new(LOG_DIR).join("jobs.log"), PRIVATE.owned_by("slurm"))?;
    files::append(slurmctld.log_file(), PRIVATE.owned_by("slurm"))?;

    let mut program = command("slurmctld");
    let mut running = program.arg("-D").arg("-f").arg(&conf).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let (slurm, deadline) = (Slurm::local().configured_by(&conf).with_limit(USUAL_LIMIT), Instant::now() + LIMIT);
    let outcome = async {
        while let Err(error) = slurm.ping().await {
            process::report_alive("trying the upgrade");
            if running.try_wait()?.is_some() || Instant::now() > deadline {
                bail!("slurmctld does not start: {}", slurmctld.last_complaint().unwrap_or(error.to_string()));
            }
            sleep(Duration::from_millis(200)).await;
        }
        slurm.nodes().await.context("cannot list the nodes")?;
        slurm.jobs(None).await.map(drop).context("cannot list the jobs")
    };
    let outcome = outcome.await;
    slurmctld.stop().await?;
    running.kill().await.ok();
    std::fs::remove_dir_all(dir).ok();
    outcome
}

/// The same configuration on another port and the copied state, with every partition closed.
fn out_of_reach(conf: &str) -> String {
    let begins = |line: &str, key: &str| line.to_ascii_lowercase().starts_with(&key.to_ascii_lowercase());
    let kept = conf.lines().filter(|line| !begins(line, "SlurmctldPort=") && !begins(line, "StateSaveLocation="));
    let closed = |line: &str| match begins(line, "PartitionName=") {
        true => line
            .split(' ')
            .filter(|word| !begins(word, "State="))
            .chain(["State=INACTIVE\n"])
            .collect::<Vec<_>>()
            .join(" "),
        false => format!("{line}\n"),
    };
    format!("SlurmctldPort={PORT}\nStateSaveLocation={DIR}/slurmctld\n") + &kept.map(closed).collect::<String>()
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_gets_another_port_another_state_and_no_open_partition() {
        let conf = "StateSaveLocation=/x\nKillWait=9\nPartitionName=a state=UP Nodes=ALL\n";
        let expected = "KillWait=9\nPartitionName=a Nodes=ALL State=INACTIVE\n";
        let written = super::out_of_reach(conf);
        assert!(
            written.starts_with("SlurmctldPort=6820\n") && written.ends_with(expected) && !written.contains("/x"),
            "{written}"
        );
    }
}
