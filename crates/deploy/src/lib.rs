//! The workstation's commands: `init`, `image build`, `template`, `deploy`, `status`, `ssh`, `upgrade`, `stop`, `start` and `destroy`.
//!
//! `template` turns a cluster file into OpenNebula's templates and talks to nobody. `commands` sends those to
//! oned and OneFlow.

mod cli;
mod commands;
mod console;
mod error;
mod template;

use std::io::{BufReader, stderr, stdin, stdout};

pub use cli::{Command, Reach, Ssh};
pub use commands::direct::enrolment::{Enrolment, EnrolmentOptions};
pub use commands::remote::ssh;
pub use console::Console;
pub use error::Error;

pub async fn run(command: Command) -> Result<(), Error> {
    on_own_streams(async |console| run_on(command, console).await).await
}

/// Shows how the cluster of that `file` stands, and says whether it is healthy.
pub async fn status(file: &std::path::Path, reach: &Reach, as_json: bool) -> Result<bool, Error> {
    on_own_streams(async |console| commands::remote::status(file, reach, as_json, console).await).await
}

async fn on_own_streams<T>(work: impl AsyncFnOnce(&mut Console<'_>) -> T) -> T {
    let (output, messages, answers) = (&mut stdout(), &mut stderr(), &mut BufReader::new(stdin()));
    work(&mut Console { output, messages, answers }).await
}

/// Like [`run`], with other streams than the process's own.
pub async fn run_on(command: Command, console: &mut Console<'_>) -> Result<(), Error> {
    match command {
        Command::Init(options) => commands::init(&options, console).await,
        Command::Image(cli::Image::Build(options)) => commands::image::build(&options, console).await,
        Command::Template(options) => commands::template(&options, console).await,
        Command::Deploy(options) => commands::deploy(&options, console).await,
        Command::Upgrade(options) => commands::direct::upgrade(&options, console).await,
        Command::Stop(options) => commands::direct::stop(&options, console).await,
        Command::Start(options) => commands::direct::start(&options, console).await,
        Command::Destroy(options) => commands::destroy(&options, console).await,
    }
}
