//! The administrator's commands for users and backups.

mod home;
mod input;
mod user;

use std::io::Write;
use std::path::PathBuf;

use clap::Subcommand;

use crate::{Result, backup};

#[derive(Subcommand)]
pub enum Command {
    /// Manage the users in the controller's directory
    #[command(subcommand, after_help = "Example:\n  sudo oneburst user add ada --ssh-key ada.pub")]
    User(user::Command),
    /// Save the Munge key, the configuration, the directory and the accounts. The cluster runs on
    #[command(after_help = "Example:\n  sudo oneburst backup /root/cluster.backup")]
    Backup {
        /// Only its owner can read it, since it holds the key and passwords
        file: PathBuf,
    },
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let said = match self {
            Self::User(command) => command.run().await?,
            Self::Backup { file } => {
                let held = backup::back_up(&file).await?.join(", ");
                format!("{} holds {held}. It does not hold /home.", file.display())
            }
        };
        // The work is done, whether or not anyone still reads.
        writeln!(std::io::stdout(), "{said}").ok();
        Ok(())
    }
}

fn warn(warning: impl std::fmt::Display) {
    eprintln!("oneburst: warning: {warning}");
}
