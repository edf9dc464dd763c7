//! Waiting for a new lab, and saying what it lacks when it takes too long.

use std::time::Duration;

use anyhow::{Result, bail};
use oneburst_cluster::Config;
use oneburst_model::CONTROLLER_ROLE;
use oneburst_model::standby::Standby;
use serde::Deserialize;

use super::report;
use crate::process::{self, poll_until};
use crate::protocol::{Request, VmReport};
use crate::registry::Lab;

/// The part of `oneburst status --json` that the lab reads.
#[derive(Deserialize)]
struct Status {
    ready: bool,
    #[serde(default)]
    pools: Vec<PoolStatus>,
    standby: Option<Standby>,
}

#[derive(Deserialize)]
struct PoolStatus {
    name: String,
    idle: u32,
}

/// Returns when every VM that exists so far can be entered, or has got as far as its faults allow.
pub fn until_booted(lab: &Lab) -> Result<()> {
    poll_until(Duration::from_secs(120), Duration::from_millis(10), || {
        let vms: Vec<VmReport> = lab.ask(Request::Vms)?;
        Ok(vms.iter().all(|vm| vm.state != "BOOT" && vm.state != "PROLOG").then_some(()))
    })?;
    // The daemon logs only what has gone wrong with the lab itself, such as a kernel without overlays.
    let trouble = std::fs::read_to_string(lab.log())?;
    if let Some(first) = trouble.lines().next() {
        bail!("{first}\nTake the lab down with `oneburst-lab down --name {lab}`.");
    }
    Ok(())
}

pub fn until_usable(lab: &Lab, config: &Config, limit: Duration) -> Result<()> {
    let mut lack = None;
    let usable = poll_until(limit, Duration::from_millis(200), || {
        if lab.daemon_pid()?.is_none() {
            bail!("lab {lab} ended while it was starting");
        }
        lack = match status(lab) {
            Ok(status) => shortfall(&status, config),
            Err(error) => Some(format!("`oneburst status` fails on the controller: {error:#}")),
        };
        Ok(lack.is_none().then_some(()))
    })?;
    if usable.is_none() {
        let vms: Vec<VmReport> = lab.ask(Request::Vms)?;
        bail!(
            "the cluster is not ready after {} s: {}\n\n{}\n{}\nThe lab is still running, to be looked into. \
             End it with `oneburst-lab down --name {lab}`.",
            limit.as_secs(),
            lack.unwrap_or_default(),
            report::vm_table(&vms),
            log_tails(lab, &vms),
        );
    }
    Ok(())
}

fn status(lab: &Lab) -> Result<Status> {
    let mut command = process::own_program();
    command.arg(format!("--name={lab}")).args(["exec", CONTROLLER_ROLE, "--", "oneburst", "status", "--json"]);
    let output = process::output(&mut command, Duration::from_secs(30))?;
    match serde_json::from_slice(&output.stdout) {
        Ok(status) => Ok(status),
        Err(error) if output.status.success() => bail!("its JSON is not as expected: {error}"),
        Err(_) => bail!("{} ({})", String::from_utf8_lossy(&output.stderr).trim(), output.status),
    }
}

fn shortfall(status: &Status, config: &Config) -> Option<String> {
    if !status.ready {
        return Some("the controller says that it is not ready".to_owned());
    }
    if let Some(standby) = status.standby.as_ref().filter(|standby| !standby.is_ready()) {
        return Some(standby.describe());
    }
    config.worker_pools().find_map(|(name, pool)| {
        let idle = status.pools.iter().find(|seen| seen.name == name.as_str()).map_or(0, |seen| seen.idle);
        (idle < pool.min).then(|| format!("pool {name} has {idle} of its {} workers idle", pool.min))
    })
}

/// The end of the log of the controller, and of one VM of each pool: one that has not reported READY, if there is any.
fn log_tails(lab: &Lab, vms: &[VmReport]) -> String {
    let is_ready = |vm: &VmReport| {
        let ready = lab.ask(Request::Attribute { vm: vm.id.to_string(), key: "READY".to_owned() });
        ready.is_ok_and(|ready: Option<String>| ready.as_deref() == Some("YES"))
    };
    let mut suspects: Vec<_> = vms.iter().collect();
    suspects.sort_by_cached_key(|vm| (vm.role != CONTROLLER_ROLE, vm.role.clone(), is_ready(vm)));
    suspects.dedup_by_key(|vm| vm.role.clone());
    let tail = |vm: &VmReport| {
        let log = report::agent_log(lab, &vm.id.to_string()).unwrap_or_else(|error| format!("{error:#}"));
        let lines: Vec<_> = log.lines().collect();
        format!("\n==> {} <==\n{}\n", vm.hostname, lines[lines.len().saturating_sub(12)..].join("\n"))
    };
    suspects.into_iter().map(tail).collect()
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::*;

    fn lack(status: &str) -> Option<String> {
        let file = ClusterFile::parse("pools.worker.min = 3\npools.gpu.max = 2").unwrap();
        shortfall(&serde_json::from_str(status).unwrap(), &file.config)
    }

    #[test]
    fn a_cluster_is_usable_once_each_pool_has_its_min_idle() {
        assert_eq!(lack(r#"{"ready": true, "pools": [{"name": "worker", "idle": 3, "busy": 0}]}"#), None);
        let short = lack(r#"{"ready": true, "pools": [{"name": "worker", "idle": 2}]}"#);
        assert_eq!(short.unwrap(), "pool worker has 2 of its 3 workers idle");
    }

    #[test]
    fn neither_a_missing_pool_nor_an_unready_controller_passes() {
        assert!(lack(r#"{"ready": true, "pools": []}"#).is_some());
        assert!(lack(r#"{"ready": false, "pools": [{"name": "worker", "idle": 3}]}"#).is_some());
    }
}
