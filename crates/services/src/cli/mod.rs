//! The administrator's commands for users and their mail.

mod adding;
mod class_list;
pub(crate) mod first_user;
mod home;
mod input;
mod journal;
mod progress;
mod removing;
mod user;

use std::io::Write;

use clap::Subcommand;

use crate::{Result, mail};

#[derive(Subcommand)]
pub enum Command {
    /// Manage the users in the controller's directory
    #[command(subcommand, after_help = "Example:\n  sudo oneburst user add ada --ssh-key ada.pub")]
    User(user::Command),
    /// Send a mail through the cluster's relay, as Slurm does for --mail-type
    #[command(after_help = "Example:\n  sudo oneburst mail -s Test ada@example.org")]
    Mail(mail::Args),
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let said = match self {
            Self::User(command) => command.run().await?,
            Self::Mail(args) => mail::send(&args)?,
        };
        // The work is done, whether or not anyone still reads.
        writeln!(std::io::stdout(), "{said}").ok();
        Ok(())
    }
}
