//! The command line.

mod agent_service;
mod attach;
mod backup;
mod config;
mod detach;
mod doctor;
mod events;
mod plan;
mod pool;
mod reserve;
mod screen;
mod simulate;
mod status;
mod usage;
mod why;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand};
use oneburst_appliance::{ContextSource, manuals, process};
use serde::Serialize;

use crate::mode;

/// An elastic Slurm cluster on OpenNebula
#[derive(Parser)]
#[command(name = "oneburst", version, after_help = "Example:\n  oneburst status")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the pools, the queue and any trouble. The exit status is 0 if all is well, and 3 if not
    #[command(after_help = "Example:\n  oneburst status --watch\n  oneburst status cluster.toml")]
    Status {
        /// On a workstation: the cluster file
        file: Option<PathBuf>,
        /// Keep it live, until Ctrl-C
        #[arg(short, long, conflicts_with = "file")]
        watch: bool,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        reach: Box<oneburst_deploy::Reach>,
    },
    /// Check everything that the cluster needs, and name the cause and the fix of each failure
    #[command(after_help = "Example:\n  sudo oneburst doctor --bundle support.tar.gz")]
    Doctor(oneburst_appliance::doctor::Options),
    /// Say why a job has not started
    #[command(after_help = "Example:\n  oneburst why 42")]
    Why {
        /// A job's id, as squeue shows it: 42, 42_7 or 42+1
        job: String,
        #[command(flatten)]
        format: Format,
    },
    /// List the controller's recent decisions, with their reasons and what came of them
    #[command(after_help = "Example:\n  oneburst events -n 100")]
    Events {
        /// How many to list
        #[arg(short = 'n', long, default_value_t = 40)]
        last: usize,
        #[command(flatten)]
        format: Format,
    },
    /// Show the VM-hours and the cost of the workers, by pool, user or account
    Usage(usage::Args),
    /// Read Slurm and the cloud, and show what the controller would do now. It changes nothing
    #[command(after_help = "Example:\n  sudo oneburst plan")]
    Plan {
        #[command(flatten)]
        source: ContextSource,
        #[command(flatten)]
        format: Format,
    },
    /// Stop or restart the scaling of a pool, or replace its VMs
    #[command(subcommand, after_help = "Example:\n  sudo oneburst pool pause gpu")]
    Pool(pool::Command),
    /// Check a change to the configuration, or put it in force
    #[command(subcommand, after_help = "Example:\n  sudo oneburst config check")]
    Config(config::Command),
    #[command(flatten)]
    Services(oneburst_services::Command),
    /// Save the Munge key, the configuration, the users and the accounts. The cluster runs on
    #[command(after_help = "Example:\n  sudo oneburst backup /root/cluster.backup")]
    Backup {
        /// A file, or - for standard output. Only its owner can read it, since it holds the key and passwords
        file: PathBuf,
    },
    /// Make this controller the one that a backup was taken from
    #[command(after_help = "Example:\n  sudo oneburst restore /root/cluster.backup")]
    Restore {
        /// What `oneburst backup` wrote: a file, or - for standard input
        file: PathBuf,
        /// Drop the users, jobs and job history that this controller has
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        source: ContextSource,
    },
    /// Replay a job history, to see what a cluster file's settings would cost and how long jobs would wait
    Simulate(simulate::Args),
    /// Book nodes that do not exist yet. Their VMs boot ahead of the start
    Reserve(reserve::Args),
    /// Add pools of VMs to the site's own Slurm, whose slurmctld runs on this host
    Attach(Box<attach::Args>),
    /// Let the VMs' jobs end, end the VMs, and leave the site's Slurm as it was
    Detach(detach::Args),
    /// Run the controller agent. Stopping it disturbs no job
    #[command(after_help = "Example:\n  oneburst controller --context-dir /root/context")]
    Controller(ContextSource),
    /// Keep this controller's side of the mirror. The agent starts it
    #[command(hide = true)]
    KeepMirror(ContextSource),
    #[command(flatten)]
    Workstation(oneburst_deploy::Command),
    /// Log in to a cluster from a workstation, or run a command there
    #[command(after_help = "Example:\n  oneburst ssh cluster.toml\n  oneburst ssh cluster.toml --user ada -- squeue")]
    Ssh(Box<oneburst_deploy::Ssh>),
    /// Write man pages and shell completions
    #[command(hide = true)]
    Manuals { dir: PathBuf },
}

#[derive(Args, Clone, Copy)]
struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Format {
    fn print(self, json: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        let output = if self.json { serde_json::to_string_pretty(json)? } else { text() };
        print(output.trim_end()).map(drop)
    }
}

/// Says whether anyone still reads.
fn print(text: &str) -> anyhow::Result<bool> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

impl Cli {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        process::start_log();
        let is_for_own_slurm =
            matches!(self.command, Command::Services(_) | Command::Backup { .. } | Command::Restore { .. });
        anyhow::ensure!(
            !(is_for_own_slurm && mode::is_head_node()),
            "this host's Slurm, users and key are the site's own, and oneburst neither manages nor saves them"
        );
        match self.command {
            Command::Status { file: Some(file), format, reach, .. } => {
                return status::from_afar(&file, &reach, format).await;
            }
            Command::Status { watch: false, format, .. } => return status::show(format),
            Command::Status { watch: true, format, .. } => return status::watch(format).await,
            Command::Doctor(options) => return doctor::run(&options).await,
            Command::Why { job, format } => why::answer(&job, format).await?,
            Command::Events { last, format } => events::list(last, format)?,
            Command::Usage(args) => usage::show(args).await?,
            Command::Plan { source, format } => plan::show(&source, format).await?,
            Command::Pool(command) => command.run()?,
            Command::Config(command) => return command.run().await,
            Command::Services(command) => command.run().await?,
            Command::Backup { file } => backup::save(&file).await?,
            Command::Restore { file, force, source } => backup::restore(&file, force, &source).await?,
            Command::Simulate(args) => simulate::run(&args)?,
            Command::Reserve(args) => reserve::run(args).await?,
            Command::Attach(args) => return attach::run(*args).await,
            Command::Detach(args) => detach::run(args).await?,
            Command::Controller(source) => crate::agent::run(&source).await?,
            Command::KeepMirror(source) => crate::standby::keeper::run(&source).await?,
            Command::Workstation(command) => oneburst_deploy::run(command).await?,
            Command::Ssh(options) => return Ok(oneburst_deploy::ssh(&options).await?),
            Command::Manuals { dir } => manuals::write(Self::command(), &dir)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn require_root(what: &str) -> anyhow::Result<()> {
    anyhow::ensure!(nix::unistd::geteuid().is_root(), "only root can {what}");
    Ok(())
}
