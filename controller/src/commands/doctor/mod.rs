//! `oneburst doctor`. It looks for itself, so it works when the agent does not, and then adds what the agent knows.

mod clouds;
mod service;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use oneburst_appliance::daemon::{Daemon, crashes};
use oneburst_appliance::doctor::{self, Bundle, Check, Finding, Options, checks};
use oneburst_appliance::guest::doctor::{Expected, examine, room};
use oneburst_appliance::munge::{KEY_FILE, MungeKey};
use oneburst_appliance::{RUN_DIR, clock, process};
use oneburst_cluster::Config;
use oneburst_model::channel;
use oneburst_model::record;
use oneburst_onegate::{Client, Context};
use oneburst_slurm::{CONTROLLER_PORT, Slurm, WORKER_PORT};

use super::agent_service::UNIT;
use crate::config::file_record::FileRecord;
use crate::config::slurm_files::SLURM_CONF;
use crate::config::{Setup, conf_file};
use crate::health::Status;
use crate::mode::{Mode, ProviderKind, SlurmKind};
use crate::provider::direct::{self, Direct};
use crate::slurmctld::attached::{self, Level, SiteReview};
use crate::store::attachment::{self, Attachment};
use crate::store::report::Report;
use crate::store::{self, events};

pub async fn run(options: &Options) -> anyhow::Result<ExitCode> {
    doctor::require_root()?;
    let services = Expected::on_the_controller();
    let context = options.source.context().ok();
    anyhow::ensure!(
        context.as_ref().is_none_or(|context| context.get(channel::ADDRESS).is_none()),
        "this VM is a worker or a login node: run `oneburst-worker doctor` here"
    );
    let findings = match context.as_ref().map(|context| (context, Mode::resolve(context))) {
        Some((context, Mode { slurm: SlurmKind::Attached, .. })) => on_a_head_node(context).await,
        Some((context, Mode { provider: ProviderKind::Direct, .. })) => with_clouds(context, services.as_ref()).await,
        _ => with_oneflow(options, services.as_ref()).await?,
    };
    Ok(doctor::conclude(options, findings, async || bundle(options, context.as_ref(), services.as_ref()).await).await?)
}

async fn on_a_head_node(context: &Context) -> Vec<Check> {
    let setup = Setup::in_force(context).ok();
    let attach = setup.as_ref().and_then(|setup| setup.config.attach.as_ref());
    let slurmd_port =
        async { attachment::slurm().ok()?.with_limit(checks::PATIENCE).settings().await.ok()?.number("SlurmdPort") }
            .await;
    let site = async {
        let Some((setup, attach)) = setup.as_ref().zip(attach) else {
            return Finding::needs("the configuration").into();
        };
        let judge = |finding: attached::Finding| match finding.level {
            Level::Obstacle => Some(Finding::failed(finding.on_one_line(), "")),
            Level::Warning => Some(Finding::warning(finding.on_one_line(), "")),
            Level::Note => None,
        };
        let findings = SiteReview::of(setup, attach, &Default::default()).await.findings;
        Finding::ok("nothing in the site's Slurm stands in the way of VMs")
            .unless(findings.into_iter().filter_map(judge).collect())
    };
    let (disk, site, channel, [clouds, workers]) = tokio::join!(
        Check::run_apart("disk", checks::disk),
        Check::run("slurm", site),
        Check::run("channel", clouds::channel(attach.map_or(channel::PORT, |attach| attach.port))),
        clouds::examine(context, slurmd_port.unwrap_or(WORKER_PORT)),
    );
    let fix = format!("see `journalctl -u {UNIT}`, and then `systemctl start {UNIT}`");
    let agent =
        if process::agent_runs() { Finding::ok("it runs") } else { Finding::failed("the agent is not running", &fix) };
    vec![
        Check::done("context", Finding::ok("this host is attached to a site's own Slurm")),
        disk,
        Check::done("agent", agent),
        Check::done("config", configuration(Some(context))),
        clouds,
        channel,
        site,
        workers,
        Check::done("cluster", agents_view()),
    ]
}

async fn with_clouds(context: &Context, services: Option<&Expected>) -> Vec<Check> {
    let about_context = Finding::ok("this controller talks to oned itself");
    let of_the_provider = async {
        let [clouds, workers] = clouds::examine(context, WORKER_PORT).await;
        (vec![clouds], workers)
    };
    on_a_controller_vm(about_context, Some(context), None, services, of_the_provider).await
}

async fn with_oneflow(options: &Options, services: Option<&Expected>) -> anyhow::Result<Vec<Check>> {
    let opened = options.source.open();
    let vm = opened.as_ref().ok();
    let (onegate, listing) = checks::onegate(vm).await;
    let (gate, service) = listing.as_ref().map(|(gate, service)| (gate, service)).unzip();
    if let Some(role) = listing.as_ref().and_then(|(gate, service)| service::pool_of(service, gate.vm_id())) {
        anyhow::bail!("this VM is a worker of pool {role}: run `oneburst-worker doctor` here");
    }
    let of_the_provider = async {
        let pools = FileRecord::load().ok().and_then(|record| record.on_disk().pools());
        let (clock, [template, workers]) =
            tokio::join!(Check::run("clock", checks::clock(gate)), service::examine(vm.zip(gate), pools));
        let oneflow = Check::done("oneflow", service.map_or_else(|| Finding::needs("OneGate"), service::state));
        (vec![Check::done("onegate", onegate), oneflow, template, clock], workers)
    };
    Ok(on_a_controller_vm(checks::context(&opened), vm.map(|vm| &vm.context), gate, services, of_the_provider).await)
}

/// Every check, in the order in which one failure causes the next. `of_the_provider` gives its own, and the workers'.
async fn on_a_controller_vm(
    about_context: Finding,
    context: Option<&Context>,
    gate: Option<&Client>,
    services: Option<&Expected>,
    of_the_provider: impl Future<Output = (Vec<Check>, Check)>,
) -> Vec<Check> {
    let room = async { Finding::ok("no lack of space or inodes in /home").unless(room().await) };
    let (disk, room, (of_the_provider, workers), channel, munge, slurm, [directory, mounts]) = tokio::join!(
        Check::run_apart("disk", checks::disk),
        Check::run("room", room),
        of_the_provider,
        Check::run("channel", clouds::channel(channel::PORT)),
        Check::run("munge", munge(gate)),
        Check::run("slurm", slurm()),
        examine(services, "the agent"),
    );
    let agent = Check::done("agent", checks::agent("oneburst-controller"));
    let config = Check::done("config", configuration(context));
    let mut all = vec![Check::done("context", about_context), disk, room, agent, config];
    all.extend(of_the_provider);
    all.extend([channel, munge, slurm, directory, mounts, workers, Check::done("cluster", agents_view())]);
    all
}

fn configuration(context: Option<&Context>) -> Finding {
    match context.map(Setup::present) {
        None => Finding::needs("the context"),
        Some(Err(error)) => Finding::failed(error, "mend it, and run `oneburst config apply`"),
        Some(Ok(_)) => Finding::ok("it can be read; `oneburst config check` has Slurm try it"),
    }
}

/// With OneFlow, workers take the key from the controller's attributes, so that must be the one in its key file.
async fn munge(gate: Option<&Client>) -> Finding {
    let own_vm = async { gate?.vm(gate?.vm_id()).await.ok() }.await;
    let published = own_vm.and_then(|vm| MungeKey::from_attribute(vm.attribute(record::MUNGE_KEY)?).ok());
    if let (Some(published), Ok(own)) = (published, MungeKey::from_file(Path::new(KEY_FILE)))
        && published != own
    {
        return Finding::failed(
            "wrong Munge key: the controller has another key than it published",
            "the agent puts that right within a minute; see whether it runs",
        );
    }
    checks::munged().await
}

async fn slurm() -> Finding {
    let fix = format!("see {}", Daemon::slurmctld().log_file().display());
    let outcome = async {
        checks::slurm_version("slurmctld", oneburst_slurm::Version::installed("slurmctld").await)?;
        checks::daemon(&Daemon::slurmctld())?;
        let closed =
            |error| Finding::failed(format!("slurmctld does not listen on port {CONTROLLER_PORT}: {error}"), &fix);
        checks::connect(Ipv4Addr::LOCALHOST.into(), CONTROLLER_PORT).await.map_err(closed)?;
        let version = Slurm::local().with_limit(checks::PATIENCE).controller_version().await;
        let version = version.map_err(|error| Finding::failed(error, &fix))?;
        Ok(Finding::ok(format!("slurmctld {version} answers on port {CONTROLLER_PORT}")))
    };
    outcome.await.unwrap_or_else(|failure| failure)
}

/// What only a long watch shows: failed boots, back-offs, VMs that will not go.
fn agents_view() -> Vec<Finding> {
    let Ok(report) = Report::load() else { return Finding::needs("the agent").into() };
    let status = Status::of(report, clock::wall());
    let troubles = status.staleness.iter().chain(&status.report.problems);
    let fix = |problem: &str| if problem.contains('`') { "" } else { "look it up in troubleshooting.md of the manual" };
    let sound = if status.healthy {
        Finding::ok("the agent reports no problem")
    } else {
        Finding::warning("the cluster is not ready yet", "wait for each pool's first VM to join")
    };
    let crashes = crashes::recent().into_iter().map(|crash| Finding::warning(crash, ""));
    sound.unless(troubles.map(|problem| Finding::failed(problem, fix(problem))).chain(crashes).collect())
}

async fn bundle(options: &Options, context: Option<&Context>, services: Option<&Expected>) -> Bundle {
    let mut bundle = Bundle::of_this_vm(&options.source).await;
    services.inspect(|services| services.hide_secrets(&mut bundle));
    let in_force = context.and_then(|context| Some(Setup::in_force(context).ok()?.config));
    let present = context.and_then(|context| Some(Setup::present(context).ok()?.config));
    if let Some(Ok(provider)) = context.map(|context| Direct::open(&direct::dir(), &Config::default(), context)) {
        provider.secrets().iter().for_each(|token| bundle.hide(token));
        bundle.add_file(direct::dir().join("ledger.json"));
    }
    for config in in_force.iter().chain(&present) {
        config.dashboard.token.iter().for_each(|token| bundle.hide(token));
        let inputs = config.inputs.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        inputs.chain(config.slurm.iter()).for_each(|(name, value)| bundle.hide_if_secret(name, value));
    }
    bundle.add("config.txt", format!("{in_force:#?}\n"));
    let mut slurm_conf = PathBuf::from(SLURM_CONF);
    if let Ok(Some(attachment)) = Attachment::store().load() {
        slurm_conf = attachment.slurm_conf;
        bundle.add_file(slurm_conf.with_file_name(attached::OWN_FILE));
    }
    let lines = std::fs::read_to_string(&slurm_conf).ok().and_then(|text| conf_file::parse(&text).ok());
    if let Some(lines) = lines {
        lines.iter().flatten().for_each(|(key, value)| bundle.hide_if_secret(key, value));
        bundle.add_file(slurm_conf);
    }
    bundle.add_file(Path::new(RUN_DIR).join("status.json"));
    bundle.add_file(Path::new(store::DIR).join("state.json"));
    let events = events::latest(Path::new(store::DIR), 5000);
    bundle.add("events.txt", events.iter().map(|event| format!("{event}\n")).collect());
    bundle.add_output("nodes.txt", &["scontrol", "--oneliner", "show", "nodes"]).await;
    bundle.add_output("reservations.txt", &["scontrol", "show", "reservations"]).await;
    bundle
}
