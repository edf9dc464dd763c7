//! The administrator's commands for users.

mod home;
mod input;
mod user;

use std::io::Write;

use clap::Subcommand;

use crate::Result;

#[derive(Subcommand)]
pub enum Command {
    /// Manage the users in the controller's directory
    #[command(subcommand, after_help = "Example:\n  sudo oneburst user add ada --ssh-key ada.pub")]
    User(user::Command),
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let Self::User(command) = self;
        let said = command.run().await?;
        // The work is done, whether or not anyone still reads.
        writeln!(std::io::stdout(), "{said}").ok();
        Ok(())
    }
}

fn warn(warning: impl std::fmt::Display) {
    eprintln!("oneburst: warning: {warning}");
}
