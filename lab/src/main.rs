//! `oneburst-lab`: a whole cluster on one machine.
//!
//! The one program plays three parts: the [`commands`], a lab's [`daemon`], and the first process of each [`vm`].

mod channel;
mod cli;
mod cloud_options;
mod commands;
mod cut;
mod daemon;
mod fault;
mod files;
mod host;
mod image;
mod net;
mod process;
mod protocol;
mod registry;
mod vm;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    commands::run(cli::Cli::parse()).unwrap_or_else(|error| {
        eprintln!("oneburst-lab: {error:#}");
        ExitCode::FAILURE
    })
}
