//! `workstation` and `instantiate`: the two ways to start a cluster in an empty lab.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use oneburst_model::ServiceId;

use super::report;
use crate::daemon::front_end::{self, ONEFLOW};
use crate::protocol::{Instantiation, NOT_EMPTY, Request};
use crate::registry::Lab;

/// Replaces this process with the command. Only its network is the lab's: it sees the caller's files.
pub fn workstation(lab: &Lab, words: &[OsString]) -> Result<()> {
    let (program, arguments) = words.split_first().context("give a command after `--`")?;
    let network = lab.network()?;
    ensure!(lab.credentials().exists(), NOT_EMPTY);
    let enter = || anyhow::Ok(setns(File::open(&network)?, CloneFlags::CLONE_NEWNET)?);
    enter().with_context(|| format!("cannot enter the network of lab {lab}"))?;

    // Put the lab's own folder first on PATH, so that `oneburst` is the one that the lab took for its VMs.
    let own_folder = std::env::current_exe()?.parent().map(Path::to_owned);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env("PATH", std::env::join_paths(own_folder.into_iter().chain(std::env::split_paths(&path)))?);
    command.env("ONE_AUTH", lab.credentials());
    command.env("ONE_XMLRPC", front_end::endpoint(0)).env("ONEFLOW_URL", format!("http://{ONEFLOW}"));
    Err(command.exec()).with_context(|| format!("cannot run {}", program.display()))
}

pub fn instantiate(lab: &Lab, service: &Path, vms: &[PathBuf], inputs: Vec<(String, String)>) -> Result<()> {
    let read = |path: &Path| std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    let service_template = serde_json::from_str(&read(service)?);
    let request = Instantiation {
        service_template: service_template.with_context(|| format!("{} is not JSON", service.display()))?,
        vm_templates: vms.iter().map(|path| read(path)).collect::<Result<_>>()?,
        inputs: inputs.into_iter().collect(),
    };
    report::print(&format!("{}\n", lab.ask::<ServiceId>(Request::Instantiate(request))?))
}
