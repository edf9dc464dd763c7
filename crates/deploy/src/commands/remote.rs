//! `ssh FILE` and `status FILE`. Both take a VM's address and host key from the cloud.

use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use oneburst_cluster::{SshKey, key_of_seed};
use oneburst_model::persistent_state::HOST_KEY_VARIABLE;
use oneburst_model::{VmState, printable, record};
use oneburst_opennebula::VmRecord;
use serde_json::{Value as Json, json};

use super::ssh_login::SshLogin;
use super::standing::{Standing, State};
use crate::cli::{Reach, Ssh};
use crate::{Console, Error};

const STATUS_LIMIT: Duration = Duration::from_secs(30);
/// The exit statuses with which `oneburst status` has a report.
const HEALTHY: i32 = 0;
const DEGRADED: i32 = 3;

fn login(vm: &VmRecord, user: &str, reach: &Reach, options: &[&str]) -> Result<SshLogin, Error> {
    let id = vm.vm.id;
    let address = vm.vm.address.ok_or_else(|| Error::State(format!("OpenNebula knows no address of VM {id}")))?;
    SshLogin::new(id, address, host_key(vm), user, reach.identity.as_deref(), options)
}

/// `None` until the controller's agent has reported.
fn host_key(vm: &VmRecord) -> Option<SshKey> {
    // The controller has the seed too, to hand on, and a key of its own.
    let is_controller = vm.attribute("ROLE_NAME") == Some(oneburst_model::CONTROLLER_ROLE);
    match vm.context_variable(HOST_KEY_VARIABLE).filter(|_| !is_controller) {
        Some(seed) => key_of_seed(seed).public_key().to_openssh().ok()?.parse().ok(),
        None => vm.attribute(record::HOST_KEY)?.parse().ok(),
    }
}

/// Ends as ssh does. A session has no time limit.
pub async fn ssh(options: &Ssh) -> Result<ExitCode, Error> {
    let Standing { found, summary, .. } = Standing::read(&options.file, &options.reach).await?;
    let for_researchers = options.user != "root" && !found.login_nodes.is_empty();
    let vms = if for_researchers { &found.login_nodes[..] } else { found.controller.as_slice() };
    let Some(vm) = vms.iter().find(|it| it.vm.state == VmState::Running) else {
        return Err(Error::State(if for_researchers { "no login node runs yet".to_owned() } else { summary }));
    };
    let mut login = login(vm, &options.user, &options.reach, &[])?;
    let ended = login.command.args(&options.command).status().map_err(Error::Ssh)?;
    Ok(ExitCode::from(ended.code().map_or(u8::MAX, |code| code as u8)))
}

/// Says whether the cluster runs, and is healthy.
pub async fn status(file: &Path, reach: &Reach, as_json: bool, console: &mut Console<'_>) -> Result<bool, Error> {
    let Standing { name, mut state, mut summary, found } = Standing::read(file, reach).await?;
    let (mut report, mut is_healthy) = (String::new(), false);
    if let Some(controller) = found.controller.as_ref().filter(|_| state == State::Running) {
        match ask(controller, reach, as_json).await? {
            Ok(answer) => (report, is_healthy) = answer,
            Err(cause) => {
                let problem = controller.attribute(record::PROBLEM).map(printable);
                let problem = problem.map(|problem| format!("\nIts last word was: {problem}")).unwrap_or_default();
                state = State::Unreachable;
                summary = format!(
                    "Cluster {name} does not answer, though OpenNebula lists its controller, VM {}, as running. It does so \
                     for minutes after a host has died.\n{cause}{problem}",
                    controller.vm.id
                );
            }
        }
    }
    let controller = found.controller.map(|it| json!({ "vm": it.vm.id, "address": it.vm.address }));
    let login: Vec<_> = found.login_nodes.iter().filter_map(|it| it.vm.address).collect();
    let json = json!({
        "name": name, "state": state, "summary": summary, "healthy": is_healthy, "controller": controller, "login": login,
        "status": serde_json::from_str::<Json>(&report).ok(),
    });
    let lines = report.trim_end().lines().map(|line| line.replace(char::is_control, " ")).collect::<Vec<_>>();
    console.print_either(as_json, json, if lines.is_empty() { summary } else { lines.join("\n") })?;
    Ok(is_healthy)
}

/// The controller's own report and whether it is healthy, or else why there is none.
async fn ask(controller: &VmRecord, reach: &Reach, as_json: bool) -> Result<Result<(String, bool), String>, Error> {
    let SshLogin { command, _known_hosts } = login(controller, "root", reach, &["BatchMode=yes", "ConnectTimeout=10"])?;
    let mut command = tokio::process::Command::from(command);
    command.args(["oneburst", "status"]).args(as_json.then_some("--json")).stdin(Stdio::null()).kill_on_drop(true);
    let Ok(output) = tokio::time::timeout(STATUS_LIMIT, command.output()).await else {
        return Ok(Err(format!("ssh has had no answer for {} s", STATUS_LIMIT.as_secs())));
    };
    let output = output.map_err(Error::Ssh)?;
    Ok(match output.status.code() {
        Some(code @ (HEALTHY | DEGRADED)) => {
            Ok((String::from_utf8_lossy(&output.stdout).into_owned(), code == HEALTHY))
        }
        _ => Err(printable(&String::from_utf8_lossy(&output.stderr))),
    })
}
