//! `oneburst`: the controller agent and the administrator's commands.

use std::process::ExitCode;

use oneburst::commands::Cli;
use oneburst_appliance::named_files::parse_command_line;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    parse_command_line::<Cli>().run().await.unwrap_or_else(|error| {
        eprintln!("oneburst: {error:#}");
        ExitCode::FAILURE
    })
}
