//! `oneburst-worker doctor`: each step of joining, tried without changing anything.

use std::process::ExitCode;

use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::doctor::{self, Bundle, Check, Finding, Options, checks};
use oneburst_appliance::guest::doctor::{Expected, examine};
use oneburst_appliance::{LOCAL_GRES_FILE, ThisVm};
use oneburst_model::{CloudName, printable};
use oneburst_slurm::{Node, WORKER_PORT};

use crate::discover::{Cluster, discover};
use crate::hardware::Hardware;
use crate::join::{check_port, explain_refusal, own_release};
use crate::membership::{Membership, slurm};
use crate::obstacle::Obstacle;

const ASK_THE_CONTROLLER: &str = "run `oneburst doctor` on the controller";
const RECORD: &str = "the cluster record";

pub async fn run(options: &Options) -> anyhow::Result<ExitCode> {
    doctor::require_root()?;
    let opened = options.source.open();
    let (onegate, listing) = checks::onegate(opened.as_ref().ok()).await;
    let gate = listing.map(|(gate, _)| gate);
    let found = match (&opened, &gate) {
        (Ok(vm), Some(gate)) => Some(discover(&ThisVm { gate: gate.clone(), ..vm.clone() }).await),
        _ => None,
    };
    let controller = match &found {
        None => Finding::needs("OneGate"),
        Some(Ok(cluster)) => {
            Finding::ok(format!("it is at {}; this VM is in pool {}", cluster.controller, cluster.tag.pool))
        }
        Some(Err(obstacle)) => Finding::failed(obstacle, ASK_THE_CONTROLLER),
    };
    let cluster = found.and_then(Result::ok);
    anyhow::ensure!(
        cluster.as_ref().is_none_or(|it| it.controller != it.own_address),
        "this VM is the controller: run `oneburst doctor` here"
    );
    let site = cluster.as_ref().and_then(|cluster| Expected::on_a_worker(&cluster.site));
    let (disk, hardware, clock, munge, ports, version, [directory, mounts], node, peers) = tokio::join!(
        Check::run_apart("disk", checks::disk),
        Check::run_apart("hardware", hardware),
        Check::run("clock", checks::clock(gate.as_ref())),
        Check::run("munge", checks::munge(cluster.as_ref().map(|cluster| cluster.proof.as_str()))),
        Check::run("ports", ports(cluster.as_ref())),
        Check::run("slurm", async { version(cluster.as_ref()).await.unwrap_or_else(|failure| failure) }),
        examine(site.as_ref(), RECORD),
        Check::run("node", async { node(cluster.as_ref()).await.unwrap_or_else(|failure| failure) }),
        Check::run("routes", routes(cluster.as_ref())),
    );
    let findings = [
        Check::done("context", checks::context(&opened)),
        disk,
        Check::done("agent", checks::agent("oneburst-worker")),
        Check::done("onegate", onegate),
        Check::done("controller", controller),
        hardware,
        clock,
        munge,
        ports,
        version,
        directory,
        mounts,
        Check::done("software", checks::software(cluster.as_ref().and_then(|it| it.pool.software.as_ref()))),
        node,
        peers,
    ];
    let bundle = async || {
        let mut bundle = Bundle::of_this_vm(&options.source).await;
        site.inspect(|site| site.hide_secrets(&mut bundle));
        bundle.add("membership.txt", format!("{:#?}\n", Membership::load()));
        bundle.add_file(LOCAL_GRES_FILE);
        bundle.add_output("gpus.txt", &["nvidia-smi"]).await;
        bundle
    };
    Ok(doctor::conclude(options, findings, bundle).await?)
}

fn hardware() -> Finding {
    let fix = "replace this VM; if the next one fails too, see its image's driver and its host's GPUs";
    Hardware::measure().map_or_else(|error| Finding::failed(error, fix), |found| Finding::ok(found.shape.summary()))
}

async fn ports(cluster: Option<&Cluster>) -> Finding {
    let Some(cluster) = cluster else { return Finding::needs(RECORD) };
    match check_port(cluster).await {
        Ok(()) => Finding::ok(format!("the controller takes connections on port {}", cluster.slurmctld().port())),
        Err(obstacle) => {
            Finding::failed(obstacle, &format!("open all TCP ports between the VMs, or {ASK_THE_CONTROLLER}"))
        }
    }
}

/// Tries one node in each of the other clouds. A job of several nodes may have some in each.
async fn routes(cluster: Option<&Cluster>) -> Vec<Finding> {
    let Some(cluster) = cluster.filter(|cluster| cluster.clouds.len() > 1) else { return Vec::new() };
    let Ok(nodes) = slurm().with_limit(checks::PATIENCE).nodes().await else {
        return Finding::needs("slurmctld").into();
    };
    let port = cluster.slurmd_port();
    let probe = |cloud: &CloudName| {
        let is_there = |node: &&Node| !node.state.down && node.features.iter().any(|it| it == cloud.as_str());
        let node = nodes.iter().find(is_there)?;
        Some((cloud.clone(), &node.name, tokio::spawn(checks::connect(node.address.parse().ok()?, port))))
    };
    let others = cluster.clouds.iter().filter(|cloud| Some(*cloud) != cluster.cloud.as_ref());
    let mut findings = Vec::new();
    for (cloud, node, attempt) in others.filter_map(probe).collect::<Vec<_>>() {
        findings.push(match attempt.await.map_err(std::io::Error::from).flatten() {
            Ok(()) => Finding::ok(format!("{node} in cloud {cloud} can be reached")),
            Err(error) => Finding::failed(
                format!("cannot reach port {port} of {node} in cloud {cloud} ({error})"),
                "route the clouds' networks to each other, with all TCP ports open",
            ),
        });
    }
    Finding::needs("a node in another cloud").unless(findings)
}

async fn version(cluster: Option<&Cluster>) -> Result<Finding, Finding> {
    let own = checks::slurm_version("slurmd", own_release(cluster).await)?;
    let Some(cluster) = cluster else { return Ok(Finding::ok(format!("slurmd is of Slurm {own}"))) };
    let obstacle = match slurm().with_limit(checks::PATIENCE * 2).controller_version().await {
        Ok(controllers) if controllers < own => Obstacle::NewerSlurm { own, controllers },
        Ok(theirs) => {
            return Ok(Finding::ok(format!("slurmctld {theirs} accepts this VM's credentials; slurmd is {own}")));
        }
        Err(error) => explain_refusal(cluster, error).await,
    };
    let fix = match obstacle {
        Obstacle::NewerSlurm { .. } => "until then, boot this pool from the controller's image",
        _ => ASK_THE_CONTROLLER,
    };
    Err(Finding::failed(obstacle, fix))
}

async fn node(cluster: Option<&Cluster>) -> Result<Finding, Finding> {
    if cluster.is_some_and(|cluster| cluster.pool.is_login) {
        return Ok(Finding::ok("this VM is a login node, and takes no jobs"));
    }
    let see_the_log = "see the failures above, and `journalctl -u oneburst-worker`";
    let member = Membership::load().ok_or_else(|| Finding::failed("this VM has not joined", see_the_log))?;
    checks::daemon(&Daemon::slurmd(Vec::new()))?;
    let name = &member.node;
    let node = slurm().with_limit(checks::PATIENCE * 2).node(name).await.map_err(|_| Finding::needs("slurmctld"))?;
    let node = node.ok_or_else(|| Finding::failed(format!("Slurm has no node {name}"), see_the_log))?;
    let out = format!("{name} takes no jobs: {}", printable(&node.reason));
    let resume = format!("mend that, and run `scontrol update nodename={name} state=resume`");
    Ok(match node.state {
        _ if node.mark().is_some() => Finding::warning(out, "`oneburst events` on the controller says why"),
        _ if node.set_by_administrator() => Finding::warning(out, &resume),
        state if state.silent && !state.summoned => Finding::failed(
            format!("slurmctld cannot reach {name}"),
            &format!("open port {} of this VM to the controller", cluster.map_or(WORKER_PORT, Cluster::slurmd_port)),
        ),
        state if state.down || state.drain || state.invalid => Finding::failed(out, &resume),
        _ => Finding::ok(format!("{name} takes jobs")),
    })
}
