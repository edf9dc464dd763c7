//! `oneburst attach`, and `attach check`.

use std::collections::BTreeSet;
use std::io::{BufReader, stderr, stdin, stdout};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context as _, ensure};
use clap::Subcommand;
use oneburst_appliance::files::{self, PRIVATE, PRIVATE_DIR, PUBLIC_DIR};
use oneburst_appliance::{ATTACHED_DIR, ContextSource, process};
use oneburst_cluster::cleartext_warning;
use oneburst_deploy::{Console, Enrolment, EnrolmentOptions};
use oneburst_model::count;
use oneburst_onegate::Context;
use oneburst_slurm::SlurmWriter;
use serde_json::json;

use super::{Format, agent_service, config, print, require_root};
use crate::config::{CONFIG_DIR, Setup};
use crate::mode::{self, SlurmKind};
use crate::slurmctld;
use crate::slurmctld::attached::{AttachedSlurmctld, Finding, INCLUDE_LINE, OWN_FILE, SiteReview, key};
use crate::store;
use crate::store::attachment::{self, Attachment};

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "Example:\n  sudo oneburst attach check\n  sudo oneburst attach"
)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Do not ask before VMs are given the site's key, or a cloud's token goes over plain HTTP
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    clouds: EnrolmentOptions,
}

#[derive(Subcommand)]
enum Command {
    /// List all that stands in the way, and show the file that `attach` would write. It changes nothing
    #[command(after_help = "Example:\n  sudo oneburst attach check")]
    Check {
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        clouds: EnrolmentOptions,
    },
}

/// All that has been read and tried.
struct Examination {
    setup: Setup,
    site: SiteReview,
    enrolment: Option<Enrolment>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    require_root("attach to a site's Slurm")?;
    let is_clear = match args.command {
        Some(Command::Check { format, clouds }) => check(&examine(&clouds).await?, format)?,
        None => attach(examine(&args.clouds).await?, args.yes).await?,
    };
    Ok(if is_clear { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn examine(options: &EnrolmentOptions) -> anyhow::Result<Examination> {
    ensure!(slurmctld::is_new_cluster(), "this host's Slurm is oneburst's own, and needs no attaching");
    let is_attached = mode::slurm_kind() == SlurmKind::Attached;
    let earlier = is_attached.then(|| ContextSource { context_dir: None }.context().ok()).flatten();
    let setup = Setup::present(&Context::default())?;
    let attach = setup.config.attach.as_ref().with_context(|| {
        format!(
            "{} needs the tables [attach], [clouds.NAME] and [pools.NAME]; see attach.md of the manual",
            Setup::local_file().display()
        )
    })?;
    let mut site = SiteReview::of(&setup, attach, &BTreeSet::new()).await;
    // Two sites that share an account must not share a register, or each would end the other's VMs.
    let name = format!(
        "{}@{}",
        site.cluster.as_deref().unwrap_or_default(),
        site.address.map(|address| address.to_string()).unwrap_or_default()
    );
    let enrolment = Enrolment::try_clouds(&setup.config, &name, Path::new(CONFIG_DIR), earlier.as_ref(), options).await;
    let problems =
        enrolment.as_ref().map_or_else(|error| vec![error.to_string()], |enrolment| enrolment.problems.clone());
    site.findings.extend(problems.iter().map(|problem| Finding::obstacle("cloud", problem.trim_end_matches('.'))));
    site.findings.sort_by_key(|finding| finding.level);
    Ok(Examination { setup, site, enrolment: enrolment.ok() })
}

fn findings(site: &SiteReview) -> String {
    site.findings.iter().map(|finding| format!("{finding}\n")).collect()
}

fn obstacles(site: &SiteReview) -> String {
    count(site.findings.iter().filter(|finding| finding.is_obstacle()).count(), "obstacle")
}

fn accounts(enrolment: Option<&Enrolment>) -> String {
    let clouds = enrolment.into_iter().flat_map(Enrolment::clouds);
    clouds.map(|(name, access)| format!("  {name}: {} at {}\n", access.user, access.endpoint)).collect()
}

fn check(Examination { site, enrolment, .. }: &Examination, format: Format) -> anyhow::Result<bool> {
    let mut json = json!(site);
    json["ok"] = json!(!site.has_obstacle());
    format.print(&json, || {
        let mut text = String::new();
        if let Some((cluster, address)) = site.cluster.as_ref().zip(site.address) {
            let accounts = accounts(enrolment.as_ref());
            let clouds = if accounts.is_empty() { "" } else { " The clouds that answer:" };
            text += &format!("Cluster {cluster}, which VMs will reach at {address}.{clouds}\n{accounts}\n");
        }
        if let Some((file, content)) = site.file.as_ref().zip(site.content.as_ref()) {
            let lines: String =
                content.0.lines().map(|line| format!("    {line}").trim_end().to_owned() + "\n").collect();
            text += &format!(
                "`oneburst attach` would write {}. A pool's placeholders follow with its first VM.\n\n{lines}\n",
                file.display()
            );
        }
        text + &findings(site)
            + &match (site.has_obstacle(), site.has_include_line) {
                (true, _) => format!("Found {}.", obstacles(site)),
                (false, true) => "Nothing stands in the way.".to_owned(),
                (false, false) => {
                    format!("Nothing stands in the way. Run `oneburst attach`, and only then add `{INCLUDE_LINE}`.")
                }
            }
    })?;
    Ok(!site.has_obstacle())
}

async fn attach(Examination { setup, site, enrolment }: Examination, is_agreed: bool) -> anyhow::Result<bool> {
    eprint!("{}", findings(&site));
    let (false, Some(enrolment), Some(content)) = (site.has_obstacle(), enrolment, &site.content) else {
        eprintln!("Found {}. Nothing was changed.", obstacles(&site));
        return Ok(false);
    };
    eprintln!(
        "Every VM will get this site's {}. Root on any VM, and the administrator of each of these clouds, can then \
         act as any user on the site's own nodes, root included:\n{}",
        key::name(site.uses_auth_slurm),
        accounts(Some(&enrolment))
    );
    if let Some(warning) = cleartext_warning(enrolment.clouds().map(|(_, access)| access.endpoint.as_str())) {
        eprintln!("{warning}\n");
    }
    let output = &mut stdout();
    let messages = &mut stderr();
    let answers = &mut BufReader::new(stdin());
    if !is_agreed && !(Console { output, messages, answers }).confirm("Attach?") {
        eprintln!("Nothing was changed. `--yes` attaches without asking.");
        return Ok(false);
    }

    store::set_aside_damaged_files()?;
    let was_attached = mode::slurm_kind() == SlurmKind::Attached;
    let has_an_agent = was_attached && process::agent_runs();
    let is_new = enrolment.is_new;
    let context = enrolment.carry_out().await?;
    files::make_dir(store::DIR, PUBLIC_DIR)?;
    if !was_attached {
        crate::agent::firewall::enable_by_default()?;
    }
    files::make_dir(ATTACHED_DIR, PRIVATE_DIR)?;
    files::write(Path::new(ATTACHED_DIR).join("context.sh"), context.render(), PRIVATE)?;
    if is_new {
        attachment::mark_as_new()?;
    }
    Attachment::store().save(&site.attachment)?;
    if attachment::is_detaching() {
        for partition in site.earlier.partitions() {
            // It fails for a partition that slurmctld does not have yet.
            SlurmWriter::new(site.attachment.slurm()).set_takes_jobs(&partition, true).await.ok();
        }
        attachment::set_detaching(false)?;
    }
    if has_an_agent {
        let refusal = config::ask_the_agent().await?.failure();
        refusal.map_or(Ok(()), |why| {
            Err(anyhow::anyhow!("the agent has its new tokens, and refuses the configuration: {why}"))
        })?;
    } else {
        setup.accept()?;
        let mut slurmctld = AttachedSlurmctld::open(&setup)?;
        if slurmctld.own_file().pools().is_empty() || site.earlier.shapes().is_empty() {
            slurmctld.begin_with(content.clone()).await?;
        }
        agent_service::start().await?;
    }
    print(&next_steps(&site)).map(|_| true)
}

fn next_steps(site: &SiteReview) -> String {
    let file = site.file.clone().unwrap_or_default();
    let conf = site.attachment.slurm_conf.display();
    let done = format!("The agent runs, and keeps {}.", file.display());
    if site.has_include_line {
        return format!("{done} {conf} includes it. `oneburst status` says whether anything is left to do.");
    }
    let backups = match site.backup_controllers.join(", ") {
        names if names.is_empty() => String::new(),
        names => format!("The backup controller ({names}) needs the line and the file too. "),
    };
    let others = match site.is_configless {
        true => "Configless nodes and login hosts are sent the file by slurmctld.",
        false => {
            "Nodes and login hosts can keep the slurm.conf that they have, which costs a line about its hash in the log."
        }
    };
    format!(
        "{done}\n\nNow add this line at the end of {conf}, and run `scontrol reconfigure`:\n\n    {INCLUDE_LINE}\n\n\
         {backups}{others}\nAny other host that gets the line needs a copy of {OWN_FILE} beside it first, or its commands \
         hang.\n\nThe first VM then shows what its pool offers, and `oneburst status` says when the pools take jobs."
    )
}
