//! The workstation's commands: `template`, `deploy` and `destroy`.

use std::path::PathBuf;

use oneburst_cluster::{ClusterFile, ConfigError};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write the VM template and the OneFlow service template for a cluster file
    #[command(after_help = "Example:\n  oneburst template cluster.toml")]
    Template(Target),
    /// Start a cluster on OpenNebula, and print how to log in
    #[command(after_help = "Example:\n  oneburst deploy cluster.toml")]
    Deploy(Target),
    /// End a cluster, with its VMs and their disks
    #[command(after_help = "Example:\n  oneburst destroy cluster.toml")]
    Destroy(Target),
}

#[derive(clap::Args)]
pub struct Target {
    /// The cluster file
    file: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] ConfigError),
    #[error("this build can only check the cluster file, which is valid")]
    CheckOnly,
}

pub async fn run(command: Command) -> Result<(), Error> {
    let (Command::Template(target) | Command::Deploy(target) | Command::Destroy(target)) = command;
    ClusterFile::load(&target.file)?;
    Err(Error::CheckOnly)
}
