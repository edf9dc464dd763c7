//! `oneburst detach`. It can be interrupted and run again at any point.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use oneburst_appliance::{ATTACHED_DIR, ContextSource, RUN_DIR, clock, process};
use oneburst_model::{PoolName, Time, count, printable};
use oneburst_slurm::{Slurm, SlurmWriter};
use tokio::time::{Instant, sleep};

use super::{agent_service, print, require_root};
use crate::config::Setup;
use crate::mode::{self, SlurmKind};
use crate::provider::direct::{self, Direct};
use crate::slurmctld::attached::{self, AttachedSlurmctld, INCLUDE_LINE, OWN_FILE};
use crate::store::attachment::{self, Attachment};
use crate::store::report::{Report, load_explanations};
use crate::store::{self, orders};
use crate::workers::HostsFile;

const POLL_INTERVAL: Duration = Duration::from_millis(300);
/// With a very long queue, the agent rests for 30 s between turns.
const REPORT_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_JOBS_NAMED: usize = 200;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo oneburst detach")]
pub struct Args {
    /// Go on although jobs wait that only VMs could run. They stay in the queue, and never start
    #[arg(long)]
    strand: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    require_root("detach from a site's Slurm")?;
    ensure!(mode::slurm_kind() == SlurmKind::Attached, "this host is not attached to a site's Slurm");
    let context = ContextSource { context_dir: None }.context()?;
    store::set_aside_damaged_files()?;
    let setup = Setup::in_force(&context)?;
    let slurm = SlurmWriter::new(attachment::slurm()?);
    let slurmctld = AttachedSlurmctld::open(&setup)?;
    let own_file = slurmctld.own_file().clone();
    let pools = own_file.pools();
    if !process::agent_runs() {
        agent_service::start().await?;
    }
    check_reservations(&slurm, &pools).await?;
    let way_back =
        if attachment::is_detaching() { "`oneburst attach` lets the pools grow again" } else { "Nothing was changed" };
    check_stranded(args.strand, way_back).await?;

    attachment::set_detaching(true)?;
    for partition in own_file.partitions() {
        // It fails for a partition that slurmctld does not have.
        slurm.set_takes_jobs(&partition, false).await.ok();
    }
    eprintln!("The pools have stopped growing, and each VM goes when its jobs end. Ctrl-C leaves that going on.");
    await_no_vms(&slurm, &pools).await;
    // A job may have been requeued meanwhile.
    if !args.strand {
        check_stranded(false, "The VMs have gone, and `oneburst attach` lets the pools grow again").await?;
    }

    let _lock = agent_service::stop().await?;
    let mut left = Vec::new();
    if let Err(error) = AttachedSlurmctld::open(&setup)?.withdraw().await? {
        left.push(format!("{error:#}."));
    }
    left.extend(
        HostsFile::new(&setup.config)
            .clear()
            .await
            .err()
            .map(|error| format!("The VMs' names may be left: {error:#}.")),
    );
    left.extend(Direct::open(&direct::dir(), &setup.config, &context)?.leave_the_clouds().await);
    forget(&pools)?;
    let left: String = left.iter().map(|line| format!("{line}\n")).collect();
    print(&format!(
        "Detached. {OWN_FILE} adds no node now, so the line `{INCLUDE_LINE}` can stay. To be rid of the file, put its \
         lines in place of that one. Do not just take them out: slurmctld does not start while a partition names one of \
         its NodeSets, and it ends the jobs that were submitted to one of its partitions, even those that run on your own \
         nodes.\n{left}\nVMs have had the site's {}, and a cloud may keep their disks. Change the key on all of the \
         site's hosts.",
        slurmctld.key_name()
    ))?;
    ensure!(left.is_empty(), "not all is undone; see the lines above");
    Ok(())
}

/// Slurm purges a reservation that loses its nodes, and holds its jobs.
async fn check_reservations(slurm: &Slurm, pools: &BTreeSet<PoolName>) -> anyhow::Result<()> {
    let is_own = |node: &String| pools.iter().any(|pool| pool.names_node(node));
    let mut reservations = slurm.reservations().await?;
    reservations.retain(|reservation| !reservation.is_blanket() && reservation.nodes.iter().any(is_own));
    let names: Vec<_> = reservations.iter().map(|reservation| printable(&reservation.name)).collect();
    ensure!(
        names.is_empty(),
        "these reservations hold VMs or placeholders; delete or change them first: {}",
        names.join(", ")
    );
    Ok(())
}

async fn check_stranded(may_strand: bool, way_back: &str) -> anyhow::Result<()> {
    fresh_report().await?;
    let jobs = load_explanations()?.need_vms;
    if jobs.is_empty() {
        return Ok(());
    }
    let mut named: Vec<_> = jobs.iter().take(MAX_JOBS_NAMED).map(ToString::to_string).collect();
    named.extend((jobs.len() > MAX_JOBS_NAMED).then(|| "...".to_owned()));
    let stranded =
        format!("{} that only VMs could run would be stranded: {}", count(jobs.len(), "waiting job"), named.join(","));
    if !may_strand {
        bail!(
            "{stranded}. Let them run, cancel them, move them with `scontrol update jobid=ID partition=NAME`, or pass --strand. {way_back}"
        );
    }
    eprintln!("{stranded}.");
    Ok(())
}

/// A report from a reading of Slurm and the clouds that began after this call.
async fn fresh_report() -> anyhow::Result<Report> {
    let began = clock::wall();
    let deadline = Instant::now() + REPORT_TIMEOUT;
    loop {
        let report = Report::load()?;
        if is_read_since(&report, began) {
            return Ok(report);
        }
        let cause = report.slurm.error.or(report.onegate.error).unwrap_or_else(|| "see `oneburst status`".to_owned());
        ensure!(Instant::now() < deadline, "the agent cannot tell which jobs would be stranded: {cause}");
        sleep(POLL_INTERVAL).await;
    }
}

fn is_read_since(report: &Report, time: Time) -> bool {
    report.slurm.error.is_none() && report.slurm.read_at_ms > Some(time) && report.onegate.read_at_ms.is_some()
}

/// Jobs may take days, so this has no limit.
async fn await_no_vms(slurm: &Slurm, pools: &BTreeSet<PoolName>) {
    let began = clock::wall();
    let mut shown = String::new();
    loop {
        sleep(POLL_INTERVAL).await;
        let Some(report) = Report::load().ok().filter(|report| report.written_at_ms > began) else { continue };
        let vms = report.summary.pools.iter().map(|pool| pool.vms).sum::<u32>();
        let jobs = report.summary.running_jobs;
        let has_no_node = async || {
            slurm
                .own_nodes(|node| pools.iter().any(|pool| pool.names_node(node)))
                .await
                .is_ok_and(|nodes| nodes.is_empty())
        };
        if vms == 0 && is_read_since(&report, began) && has_no_node().await {
            return;
        }
        let trouble = report
            .slurm
            .error
            .iter()
            .chain(&report.onegate.error)
            .chain(report.problems.iter().filter(|problem| problem.contains("VM")))
            .next();
        let progress = format!(
            "{} left, with {}{}",
            count(vms, "VM"),
            count(jobs, "job"),
            trouble.map(|trouble| format!("; {trouble}")).unwrap_or_default()
        );
        if progress != shown {
            eprintln!("{progress}");
            shown = progress;
        }
    }
}

/// The events stay, for whoever wants to know what oneburst did.
fn forget(pools: &BTreeSet<PoolName>) -> anyhow::Result<()> {
    let dir = Path::new(store::DIR);
    for pool in pools {
        orders::set_paused(dir, pool, false)?;
        orders::end_refresh(dir, pool)?;
    }
    attached::key::forget();
    crate::workers::forget()?;
    Attachment::store().remove()?;
    Setup::forget_accepted()?;
    let reports = ["status.json", "why.json", "site.json"].map(|name| Path::new(RUN_DIR).join(name));
    for file in reports.into_iter().chain([dir.join(store::state::FILE)]) {
        std::fs::remove_file(file).ok();
    }
    std::fs::remove_dir_all(oneburst_appliance::private_reports::dir()).ok();
    std::fs::remove_dir_all(direct::dir()).ok();
    std::fs::remove_dir_all(ATTACHED_DIR).with_context(|| format!("cannot remove {ATTACHED_DIR}"))
}
