//! `oneburst-worker`: makes its VM a node of the cluster, and keeps it one.

mod agent;
mod attributes;
mod clock;
mod connection;
mod diagnosis;
mod doctor;
mod folders;
mod gpu_drain;
mod guest;
mod hardware;
mod jobs;
mod key;
mod leave;
mod login;
mod membership;
mod network;
mod obstacle;
mod reset;
mod role;
mod scratch;
mod shared;
mod site_job_hooks;
mod site_settings;
mod site_slurm;
mod ssh_access;
mod system_accounts;
mod users_and_mounts;
mod witness;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use oneburst_appliance::{ContextSource, manuals, named_files, process};
use oneburst_cluster::NO_ROLE;

use crate::hardware::Hardware;
use crate::role::Role;

/// The worker agent of a oneburst cluster
#[derive(Parser)]
#[command(name = "oneburst-worker", version, after_help = "Example:\n  oneburst-worker probe")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Join the cluster and stay in it. Stopping this disturbs no job
    #[command(after_help = "Example:\n  oneburst-worker run --context-dir /root/context")]
    Run(ContextSource),
    /// Requeue this node's jobs and take it out of the cluster, as a VM does when it shuts down
    #[command(after_help = "Example:\n  oneburst-worker leave")]
    Leave,
    /// Show the hardware that this VM would report
    #[command(after_help = "Example:\n  oneburst-worker probe --json")]
    Probe {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check everything that this worker needs, and name the cause and the fix of each failure
    #[command(after_help = "Example:\n  sudo oneburst-worker doctor --bundle support.tar.gz")]
    Doctor(oneburst_appliance::doctor::Options),
    /// Print which agent this VM is to run, `controller`, `worker` or `none`, and remember it
    #[command(after_help = "Example:\n  oneburst-worker role")]
    Role(ContextSource),
    /// Write systemd-networkd's files for the NICs in the context, as the image does at every boot
    #[command(after_help = "Example:\n  oneburst-worker network --output /tmp/network")]
    Network {
        #[command(flatten)]
        source: ContextSource,
        /// Where to write them
        #[arg(long, default_value = guest::network::FOLDER, value_name = "DIR")]
        output: PathBuf,
    },
    /// Set this VM up from its context, as the image does at every boot
    #[command(after_help = "Example:\n  sudo oneburst-worker guest access")]
    Guest {
        stage: guest::Stage,
        #[command(flatten)]
        source: ContextSource,
    },
    /// Succeed if the user who is logging in has a job here, for sshd's PAM stack
    #[command(hide = true)]
    Admit,
    /// Write man pages and shell completions, for the package
    #[command(hide = true)]
    Manuals { dir: PathBuf },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli: Cli = named_files::parse_command_line();
    process::start_log();
    run(cli.command).await.unwrap_or_else(|error| {
        eprintln!("oneburst-worker: {error:#}");
        ExitCode::FAILURE
    })
}

async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Doctor(options) => return doctor::run(&options).await,
        Command::Run(source) => agent::run(&source).await,
        Command::Leave => leave::leave().await,
        Command::Probe { json } => probe(json),
        Command::Role(source) => print_role(&source).await,
        Command::Network { source, output } => guest::network::configure(&source.context()?, &output),
        Command::Guest { stage, source } => guest::set_up(stage, &source).await,
        Command::Admit => ssh_access::admit().await,
        Command::Manuals { dir } => manuals::write(Cli::command(), &dir).map_err(Into::into),
    }?;
    Ok(ExitCode::SUCCESS)
}

async fn print_role(source: &ContextSource) -> anyhow::Result<()> {
    println!("{}", role::find(source).await?.map_or(NO_ROLE, Role::as_str));
    Ok(())
}

fn probe(json: bool) -> anyhow::Result<()> {
    let hardware = Hardware::measure()?.with_tmp_disk(None);
    if json {
        println!("{}", serde_json::to_string_pretty(&hardware)?);
    } else {
        print!("{}\n{}", hardware.shape, hardware.gres_conf());
    }
    Ok(())
}
