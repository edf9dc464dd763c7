//! `oneburst`: the controller agent and the administrator's commands.

use std::process::ExitCode;

use clap::Parser;
use oneburst::commands::Cli;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    Cli::parse().run().await.unwrap_or_else(|error| {
        eprintln!("oneburst: {error:#}");
        ExitCode::FAILURE
    })
}
