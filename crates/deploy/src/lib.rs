//! The workstation's commands: `template`, `deploy`, `upgrade`, `stop`, `start` and `destroy`.
//!
//! `template` turns a cluster file into OpenNebula's templates and talks to nobody. `commands` sends those to
//! oned and OneFlow.

mod cli;
mod commands;
mod console;
mod error;
mod template;

use std::io::{BufReader, stderr, stdin, stdout};

pub use cli::Command;
pub use commands::direct::enrolment::{Enrolment, EnrolmentOptions};
pub use console::Console;
pub use error::Error;

pub async fn run(command: Command) -> Result<(), Error> {
    let (output, messages, answers) = (&mut stdout(), &mut stderr(), &mut BufReader::new(stdin()));
    run_on(command, &mut Console { output, messages, answers }).await
}

/// Like [`run`], with other streams than the process's own.
pub async fn run_on(command: Command, console: &mut Console<'_>) -> Result<(), Error> {
    match command {
        Command::Template(options) => commands::template(&options, console).await,
        Command::Deploy(options) => commands::deploy(&options, console).await,
        Command::Upgrade(options) => commands::direct::upgrade(&options, console).await,
        Command::Stop(options) => commands::direct::stop(&options, console).await,
        Command::Start(options) => commands::direct::start(&options, console).await,
        Command::Destroy(options) => commands::destroy(&options, console).await,
    }
}
