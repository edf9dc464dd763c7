//! Checks that the slurmctld of a new image can load the saved queue, before an upgrade is committed.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use oneburst_appliance::files::{self, PUBLIC_DIR};
use oneburst_appliance::process::find_program;
use oneburst_model::program::{self, USUAL_LIMIT};
use oneburst_slurm::Slurm;

use super::trial::{Network, Outcome, Trial, without_keys};
use crate::config::slurm_files::{SLURM_CONF, STATE_DIR};

/// On a disk, since a large queue may not fit in `/run`.
const SCRATCH_DIR: &str = "/var/spool/oneburst-trial";
/// No user and no worker calls this port.
const PORT: u16 = 6820;
const START_TIMEOUT: Duration = Duration::from_secs(240);

/// Succeeds if a trial slurmctld starts on a copy of the state, with the configuration that is on the disk, and lists
/// the nodes and the jobs. It is on the host's network, so that slurmdbd is tried too.
pub async fn try_saved_state() -> anyhow::Result<()> {
    // An agent that was killed has left its copy.
    std::fs::remove_dir_all(SCRATCH_DIR).ok();
    files::make_dir(SCRATCH_DIR, PUBLIC_DIR)?;
    let trial = Trial::new(Path::new(SCRATCH_DIR), "slurm")?;
    trial.link_other_slurm_files()?;
    let mut copy = program::command("cp");
    copy.args(["--archive", &format!("{STATE_DIR}/.")]).arg(trial.state_dir());
    program::run(&mut copy, USUAL_LIMIT).await.context("cannot copy the queue")?;

    let conf = closed_to_jobs(&std::fs::read_to_string(SLURM_CONF)?)?;
    let slurmctld = find_program("slurmctld", None).context("slurmctld is not installed")?;
    let _process = match trial.start(&slurmctld, &conf, Network::Host, START_TIMEOUT).await? {
        Outcome::Running { process, .. } => process,
        Outcome::Failed(errors) => {
            bail!("slurmctld does not start: {}", errors.last().map_or("it logged no error", String::as_str))
        }
        Outcome::Impossible(cause) => bail!("slurmctld cannot be tried: {cause}"),
    };
    let slurm = Slurm::local().configured_by(trial.conf_path()).with_limit(USUAL_LIMIT);
    slurm.nodes().await.context("cannot list the nodes")?;
    slurm.jobs(None).await.map(drop).context("cannot list the jobs")
}

/// The same configuration on another port, with every partition closed.
fn closed_to_jobs(conf: &str) -> anyhow::Result<String> {
    let mut closed = format!("SlurmctldPort={PORT}\n");
    for line in without_keys(conf, |key| key.eq_ignore_ascii_case("SlurmctldPort"))?.lines() {
        if line.to_ascii_lowercase().starts_with("partitionname=") {
            closed += without_keys(line, |key| key.eq_ignore_ascii_case("State"))?.trim_end();
            closed += " State=INACTIVE\n";
        } else {
            closed += &format!("{line}\n");
        }
    }
    Ok(closed)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_trial_gets_another_port_and_no_open_partition_and_placeholders_stay_as_they_are() {
        let conf = "SlurmctldPort=6817\nNodeName=n State=FUTURE\nPartitionName=a state=UP Nodes=ALL\n";
        let expected = "SlurmctldPort=6820\n\nNodeName=n State=FUTURE\nPartitionName=a Nodes=ALL State=INACTIVE\n";
        assert_eq!(super::closed_to_jobs(conf).unwrap(), expected);
    }
}
