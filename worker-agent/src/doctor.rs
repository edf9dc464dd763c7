//! `oneburst-worker doctor`: each step of joining, tried without changing anything.

use std::process::ExitCode;
use std::time::SystemTime;

use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::doctor::{self, Bundle, Check, Finding, Options, checks};
use oneburst_appliance::guest::doctor::{Expected, examine};
use oneburst_appliance::guest::slurm_key;
use oneburst_appliance::{ContextSource, LOCAL_GRES_FILE};
use oneburst_model::{CloudName, printable};
use oneburst_onegate::Client;
use oneburst_protocol::Role;
use oneburst_slurm::{Node, WORKER_PORT};
use tokio::time::timeout;

use crate::connection::bootstrap::{Bootstrap, Endpoint};
use crate::connection::{dial, saved_assignment};
use crate::diagnosis::{check_slurmctld_port, newer_slurm, own_release};
use crate::hardware::Hardware;
use crate::membership::{Membership, slurm};
use crate::obstacle::Obstacle;
use crate::shared::Assigned;

const ASK_THE_CONTROLLER: &str = "run `oneburst doctor` on the controller";
const ASSIGNMENT: &str = "an assignment from the controller";

pub async fn run(options: &Options) -> anyhow::Result<ExitCode> {
    doctor::require_root()?;
    let bootstrap = bootstrap(&options.source).await;
    if let Some(Err(obstacle @ Obstacle::IsController)) = bootstrap.endpoint {
        return Err(obstacle.into());
    }
    let assigned = saved_assignment();
    let assigned = assigned.as_ref();
    let expected = assigned.map(|assigned| Expected::on_a_worker(&assigned.services));
    let controller_and_clock = async {
        let (controller, time) = controller(bootstrap.endpoint.as_ref(), assigned).await;
        let clock = match time {
            Some(time) => Check::done("clock", checks::clock_against(time, "the controller's")),
            None if bootstrap.gate.is_some() => Check::run("clock", checks::clock(bootstrap.gate.as_ref())).await,
            None => Check::done("clock", Finding::needs("the controller")),
        };
        [Check::done("controller", controller), clock]
    };
    let ([controller, clock], disk, hardware, munge, ports, version, [directory, mounts], node, routes) = tokio::join!(
        controller_and_clock,
        Check::run_apart("disk", checks::disk),
        Check::run_apart("hardware", hardware),
        Check::run("munge", munge()),
        Check::run("ports", ports(assigned)),
        Check::run("slurm", async { version(assigned).await.unwrap_or_else(|failure| failure) }),
        examine(expected.as_ref(), ASSIGNMENT),
        Check::run("node", async { node(assigned).await.unwrap_or_else(|failure| failure) }),
        Check::run("routes", routes(assigned)),
    );
    let software = assigned.and_then(|assigned| assigned.settings.pool.software.as_ref());
    let findings = [
        Check::done("context", bootstrap.context),
        disk,
        Check::done("agent", checks::agent("oneburst-worker")),
        Check::done("onegate", bootstrap.onegate),
        controller,
        hardware,
        clock,
        munge,
        ports,
        version,
        directory,
        mounts,
        Check::done("software", checks::software(software)),
        node,
        routes,
    ];
    let bundle = async || {
        let mut bundle = Bundle::of_this_vm(&options.source).await;
        if let Some(expected) = &expected {
            expected.hide_secrets(&mut bundle);
        }
        bundle.add("membership.txt", format!("{:#?}\n", Membership::load()));
        bundle.add_file(LOCAL_GRES_FILE);
        bundle.add_output("gpus.txt", &["nvidia-smi"]).await;
        bundle
    };
    Ok(doctor::conclude(options, findings, bundle).await?)
}

/// How far this VM gets in finding out where its controller is.
struct BootstrapFindings {
    context: Finding,
    onegate: Finding,
    /// Set if OneGate answers.
    gate: Option<Client>,
    /// `None` if the context or OneGate has failed.
    endpoint: Option<Result<Endpoint, Obstacle>>,
}

async fn bootstrap(source: &ContextSource) -> BootstrapFindings {
    let bootstrap = Bootstrap::of_this_vm(source);
    if let Ok(direct @ Bootstrap::Context(_)) = &bootstrap {
        let endpoint = direct.look_up().await;
        let context = match &endpoint {
            Ok(endpoint) => Finding::ok(format!("VM {}, with a token for the controller", endpoint.vm)),
            Err(obstacle) => Finding::failed(obstacle, "replace this VM"),
        };
        let onegate = Finding::ok("this VM does not use it");
        return BootstrapFindings { context, onegate, gate: None, endpoint: endpoint.ok().map(Ok) };
    }
    let opened = source.open();
    let (onegate, listing) = checks::onegate(opened.as_ref().ok()).await;
    let gate = listing.map(|(gate, _service)| gate);
    let endpoint = match &bootstrap {
        Ok(bootstrap) if gate.is_some() => Some(bootstrap.look_up().await),
        // The agent goes on with the controller that it knows, and so that is the one to check.
        Ok(bootstrap) => bootstrap.remembered().map(Ok),
        Err(_) => None,
    };
    BootstrapFindings { context: checks::context(&opened), onegate, gate, endpoint }
}

/// Whether the controller's agent accepts this VM, and its time if it does.
async fn controller(
    endpoint: Option<&Result<Endpoint, Obstacle>>,
    assigned: Option<&Assigned>,
) -> (Finding, Option<SystemTime>) {
    let endpoint = match endpoint {
        None => return (Finding::needs("the controller's address"), None),
        Some(Err(obstacle)) => return (Finding::failed(obstacle, ASK_THE_CONTROLLER), None),
        Some(Ok(endpoint)) => endpoint,
    };
    let fix = format!(
        "route this VM's network to the controller's, open port {} there, and {ASK_THE_CONTROLLER}",
        endpoint.port
    );
    match timeout(checks::PATIENCE, dial::check(endpoint)).await {
        Ok(Ok((route, time))) => {
            let pool = assigned.map(|assigned| format!("; this VM is in pool {}", assigned.tag.pool));
            (Finding::ok(format!("it is at {}{}", route.controller, pool.unwrap_or_default())), time)
        }
        Ok(Err(obstacle)) => (Finding::failed(obstacle, &fix), None),
        Err(_) => (Finding::failed("no usable answer from the controller's agent in time", &fix), None),
    }
}

async fn munge() -> Finding {
    if slurm_key::is_in_memory() { Finding::ok("the site uses auth/slurm instead") } else { checks::munged().await }
}

fn hardware() -> Finding {
    let fix = "replace this VM; if the next one fails too, see its image's driver and its host's GPUs";
    Hardware::measure().map_or_else(|error| Finding::failed(error, fix), |found| Finding::ok(found.shape.summary()))
}

async fn ports(assigned: Option<&Assigned>) -> Finding {
    let Some(assigned) = assigned else { return Finding::needs(ASSIGNMENT) };
    let port = assigned.slurmctld_address().port();
    match check_slurmctld_port(assigned).await {
        Ok(()) => Finding::ok(format!("the controller takes connections on port {port}")),
        Err(obstacle) => {
            Finding::failed(obstacle, &format!("open all TCP ports between the VMs, or {ASK_THE_CONTROLLER}"))
        }
    }
}

/// Tries one node in each of the other clouds. A job of several nodes may have some in each.
async fn routes(assigned: Option<&Assigned>) -> Vec<Finding> {
    let Some(assigned) = assigned.filter(|assigned| assigned.settings.clouds.len() > 1) else { return Vec::new() };
    let Ok(nodes) = slurm().with_limit(checks::PATIENCE).nodes().await else {
        return Finding::needs("slurmctld").into();
    };
    let port = assigned.slurmd_port();
    let probe = |cloud: &CloudName| {
        let is_there = |node: &&Node| !node.state.down && node.features.iter().any(|name| name == cloud.as_str());
        let node = nodes.iter().find(is_there)?;
        Some((cloud.clone(), &node.name, tokio::spawn(checks::connect(node.address.parse().ok()?, port))))
    };
    let others = assigned.settings.clouds.iter().filter(|cloud| Some(*cloud) != assigned.cloud.as_ref());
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

async fn version(assigned: Option<&Assigned>) -> Result<Finding, Finding> {
    let own = checks::slurm_version("slurmd", own_release(assigned).await)?;
    let Some(assigned) = assigned else { return Ok(Finding::ok(format!("slurmd is of Slurm {own}"))) };
    if let Some(newer) = newer_slurm(assigned).await {
        return Err(Finding::failed(newer, "until then, boot this pool from the controller's image"));
    }
    let refusals = ["authentication error", "Expired credential", "Rewound credential", "out of sync clocks"];
    match slurm().with_limit(checks::PATIENCE * 2).controller_version().await {
        Ok(theirs) => Ok(Finding::ok(format!("slurmctld {theirs} accepts this VM's credentials; slurmd is {own}"))),
        Err(error) if refusals.iter().any(|words| error.says(words)) => Err(Finding::failed(
            "slurmctld refuses this VM's credentials, so this VM has a wrong clock or a wrong key",
            "see the clock above; the agents put the key right, so see whether both run",
        )),
        Err(error) => Err(Finding::failed(error, ASK_THE_CONTROLLER)),
    }
}

async fn node(assigned: Option<&Assigned>) -> Result<Finding, Finding> {
    if assigned.is_some_and(|assigned| assigned.role == Role::Login) {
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
            &format!("open port {} of this VM to the controller", assigned.map_or(WORKER_PORT, Assigned::slurmd_port)),
        ),
        state if state.down || state.drain || state.invalid => Finding::failed(out, &resume),
        _ => Finding::ok(format!("{name} takes jobs")),
    })
}
