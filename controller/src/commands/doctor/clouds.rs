//! Tries each cloud as the agent would, and the way from the controller to the workers there.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use oneburst_appliance::doctor::{Check, Finding, checks};
use oneburst_model::cloud::Placement;
use oneburst_model::{CloudName, VmId, VmState, count};
use oneburst_onegate::Context;
use oneburst_opennebula::Vm;

use super::service::{MAX_PROBED, PROBES_AT_ONCE, worst_few};
use crate::config::Setup;
use crate::provider::direct::{self, Direct, Trial};
use crate::provider::placement;
use crate::store::attachment;

pub async fn channel(port: u16) -> Finding {
    match checks::connect(Ipv4Addr::LOCALHOST.into(), port).await {
        Ok(()) => Finding::ok(format!("the agent takes workers' calls on port {port}")),
        Err(error) => Finding::failed(
            format!("nothing takes workers' calls on port {port}: {error}"),
            "the agent does, once it runs; see `oneburst status`",
        ),
    }
}

pub async fn examine(context: &Context, slurmd_port: u16) -> [Check; 2] {
    let opened = Setup::in_force(context)
        .and_then(|Setup { config, .. }| Ok((Direct::open(&direct::dir(), &config, context)?, config)));
    let (provider, config) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            return [
                Check::done("clouds", Finding::failed(error, "")),
                Check::done("workers", Finding::needs("a cloud")),
            ];
        }
    };
    let try_cloud = async |name| {
        let trial = tokio::time::timeout(2 * checks::PATIENCE, provider.try_cloud(name)).await;
        (name, trial.unwrap_or_else(|_| Err("it is slow to answer".to_owned())))
    };
    let trials = join_all(config.clouds.iter().map(|(name, _)| try_cloud(name)));
    let (trials, joined) = tokio::join!(trials, joined_vms());
    let examine_vm = async |cloud: &CloudName, vm: &Vm| {
        let expected = match provider.pool_and_number(vm)? {
            (_, number) if provider.is_parked(number) => Expected::Parked,
            (pool, _) if config.is_login(pool.as_str()) => Expected::LoginNode,
            (_, number) if joined.contains(&number) => Expected::Node,
            _ => Expected::Joining,
        };
        trouble(cloud, vm, expected, slurmd_port).await
    };
    let findings: Vec<_> = trials.iter().flat_map(|(name, trial)| judge(name, trial)).collect();
    let read: Vec<_> = trials.iter().filter_map(|(name, trial)| Some((*name, trial.as_ref().ok()?))).collect();
    let workers = async {
        let vms =
            read.iter().flat_map(|(name, trial)| trial.workers.iter().map(move |vm| (*name, vm))).take(MAX_PROBED);
        let outcomes: Vec<_> =
            stream::iter(vms.map(|(name, vm)| examine_vm(name, vm))).buffered(PROBES_AT_ONCE).collect().await;
        if read.is_empty() { Finding::needs("a cloud").into() } else { worst_few(outcomes) }
    };
    [Check::done("clouds", findings), Check::run("workers", workers).await]
}

/// The VMs that have a node. If Slurm cannot say, its own check fails.
async fn joined_vms() -> BTreeSet<VmId> {
    let nodes = async { attachment::slurm().ok()?.with_limit(checks::PATIENCE).nodes().await.ok() };
    nodes.await.iter().flatten().filter_map(|node| Some(node.tag()?.vm)).collect()
}

/// What a VM ought to be doing.
#[derive(Clone, Copy, PartialEq)]
enum Expected {
    /// Its slurmd answers.
    Node,
    /// It has no node yet, and its guest may still be booting.
    Joining,
    /// It runs, and never has a slurmd.
    LoginNode,
    /// It is suspended or powered off, or has stopped its slurmd for that.
    Parked,
}

fn judge(cloud: &CloudName, trial: &Result<Trial, String>) -> Vec<Finding> {
    let trial = match trial {
        Ok(trial) => trial,
        Err(cause) => {
            let fix =
                "the controller's network must reach the cloud's `endpoint`; if it does, ask the cloud's administrator";
            return Finding::failed(
                format!("cloud {cloud} cannot be read: {cause}"),
                if cause.contains('`') { "" } else { fix },
            )
            .into();
        }
    };
    let troubles = trial.pools.iter().filter_map(|(pool, outcome)| match outcome {
        Err(cause) => Some(Finding::failed(format!("pool {pool} can have no VM in cloud {cloud}: {cause}"), "")),
        Ok(Some(allowance)) if allowance.vms == 0 => Some(Finding::warning(
            format!("pool {pool} can have no more VMs in cloud {cloud}: {}", allowance.cause),
            "if it needs more, ask the cloud's administrator for a larger quota",
        )),
        Ok(_) => None,
    });
    Finding::ok(format!("cloud {cloud}, at {}, lists {}", trial.endpoint, count(trial.workers.len(), "worker")))
        .unless(troubles.collect())
}

async fn trouble(cloud: &CloudName, vm: &Vm, expected: Expected, port: u16) -> Option<Finding> {
    let name = format!("VM {} of cloud {cloud}", vm.id);
    let look =
        format!("see `onevm show {}`; room on the hosts, and their faults, are for the cloud's administrator", vm.id);
    Some(match (vm.state, &vm.trouble) {
        (VmState::Pending, message) if placement(message.as_deref()) != Placement::TurnedDown => return None,
        (VmState::PoweredOff | VmState::Parked | VmState::Running, _) if expected == Expected::Parked => return None,
        (state, Some(trouble)) => Finding::failed(format!("{name} is {state}: {trouble}"), &look),
        (state @ (VmState::Lost | VmState::PoweredOff | VmState::Parked), _) => {
            Finding::failed(format!("{name} is {state}"), &look)
        }
        (VmState::Running, _) => {
            let error = checks::connect(vm.address?, port).await.err()?;
            judge_closed_port(&name, port, &error, expected)?
        }
        _ => return None,
    })
}

/// A refusal shows that the way to the VM and back is open.
fn judge_closed_port(name: &str, port: u16, error: &std::io::Error, expected: Expected) -> Option<Finding> {
    let is_reached = error.kind() == std::io::ErrorKind::ConnectionRefused;
    let cause = format!("cannot reach port {port} of {name} ({error})");
    let fix = "route that cloud's network to the controller's and back, with all TCP ports open";
    Some(match expected {
        Expected::LoginNode if is_reached => return None,
        _ if is_reached => Finding::warning(
            format!("{name} can be reached, and has no slurmd yet"),
            "if that lasts, run `oneburst-worker doctor` on that VM",
        ),
        Expected::Node => Finding::failed(cause, fix),
        _ => Finding::warning(cause, &format!("it may still be booting; if that lasts, {fix}")),
    })
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::{ConnectionRefused, TimedOut};

    use oneburst_appliance::doctor::Verdict::{Failed, Warning};

    use super::*;

    #[test]
    fn a_closed_port_fails_only_on_a_vm_that_has_joined() {
        let verdicts = |expected| {
            let judge = |kind: std::io::ErrorKind| judge_closed_port("VM 1", 6818, &kind.into(), expected);
            [ConnectionRefused, TimedOut].map(|kind| judge(kind).map(|finding| finding.verdict))
        };
        assert_eq!(verdicts(Expected::Node), [Some(Warning), Some(Failed)]);
        assert_eq!(verdicts(Expected::Joining), [Some(Warning); 2]);
        assert_eq!(verdicts(Expected::LoginNode), [None, Some(Warning)]);
    }
}
