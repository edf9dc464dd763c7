//! The commands that only look.

use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::daemon::opennebula::servers;
use crate::protocol::{Location, Request, RequestsReport, ServiceReport, VmReport};
use crate::registry::{Lab, Registry};

pub fn vms(lab: &Lab, all: bool, json: bool) -> Result<()> {
    let mut vms: Vec<VmReport> = lab.ask(Request::Vms)?;
    vms.retain(|vm| all || vm.is_live());
    show(&vms, json, || vm_table(&vms))
}

pub fn vm_table(vms: &[VmReport]) -> String {
    let row = |vm: &VmReport| {
        [
            vm.id.to_string(),
            vm.role.clone(),
            vm.hostname.clone(),
            vm.ip.to_string(),
            vm.state.clone(),
            vm.cloud.clone().unwrap_or_default(),
        ]
    };
    let last = if vms.iter().any(|vm| vm.cloud.is_some()) { "CLOUD" } else { "" };
    table(["ID", "ROLE", "HOSTNAME", "IP", "STATE", last], vms.iter().map(row))
}

pub fn service(lab: &Lab, json: bool) -> Result<()> {
    let service: ServiceReport = lab.ask(Request::Service)?;
    let rows = service.roles.iter().map(|role| [role.name.clone(), role.state.clone(), role.cardinality.to_string()]);
    show(&service, json, || {
        format!("The service is {}.\n{}", service.state, table(["ROLE", "STATE", "CARDINALITY"], rows))
    })
}

pub fn requests(lab: &Lab, json: bool) -> Result<()> {
    let report: RequestsReport = lab.ask(Request::Requests)?;
    let start = report.requests.iter().map(|request| request.at_ms).min().unwrap_or_default();
    let rows = report.requests.iter().map(|request| {
        [
            format!("{:.3}", (request.at_ms - start) as f64 / 1000.0),
            request.vm.map(|vm| vm.to_string()).unwrap_or_default(),
            format!("{} {}", request.cloud.as_ref().unwrap_or(&request.method), request.path),
            request.status.to_string(),
            request.action.clone().or(request.cardinality.map(|count| count.to_string())).unwrap_or_default(),
        ]
    });
    let head = ["SECONDS", "VM", "REQUEST", "STATUS", "ASKED"];
    show(&report, json, || format!("{}\n{} in all.", table(head, rows), report.total))
}

pub fn list(json: bool) -> Result<()> {
    #[derive(Serialize)]
    struct Entry {
        name: Lab,
        pid: i32,
        vms: usize,
    }
    let running = Registry::lock()?.sweep()?;
    // A lab may end while it is being asked.
    let entry = |name: Lab| {
        let vms = name.ask::<Vec<VmReport>>(Request::Vms).ok()?.iter().filter(|vm| vm.is_live()).count();
        Some(Entry { pid: name.daemon_pid().ok()??, name, vms })
    };
    let labs: Vec<_> = running.into_iter().filter_map(entry).collect();
    let rows = labs.iter().map(|lab| [lab.name.to_string(), lab.pid.to_string(), lab.vms.to_string()]);
    show(&labs, json, || table(["NAME", "PID", "VMS"], rows))
}

pub fn agent_log(lab: &Lab, vm: &str) -> Result<String> {
    let location: Location = lab.ask(Request::Locate { vm: vm.to_owned() })?;
    read(&lab.seen_from_host(&location.disk.agent_log())?).with_context(|| format!("VM {vm} has not booted yet"))
}

pub const SERVERS: [&str; 3] = ["oned", "oneflow", "onegate"];

pub fn server_log(lab: &Lab, server: &str) -> Result<String> {
    let log = lab.seen_from_host(&servers::location(lab).join(format!("var/{server}.log")))?;
    read(&log).with_context(|| format!("{server} is emulated in this lab, and has no log; see `requests`"))
}

pub fn daemon_logs(lab: &Lab, vm: &str) -> Result<String> {
    let location: Location = lab.ask(Request::Locate { vm: vm.to_owned() })?;
    let folder = std::fs::read_dir(lab.seen_from_host(&location.disk.daemon_logs())?);
    let mut logs = folder.with_context(|| format!("VM {vm} has not booted yet"))?.collect::<Result<Vec<_>, _>>()?;
    // A controller with a state disk keeps most of its logs there.
    if let Some(state) = location.state {
        let kept = std::fs::read_dir(lab.seen_from_host(&state.join("files/var/log/oneburst"))?);
        logs.extend(kept.into_iter().flatten().flatten());
    }
    // A link would be followed in the host's files, not the VM's.
    logs.retain(|log| {
        log.file_type().is_ok_and(|kind| kind.is_file()) && log.path().extension() == Some("log".as_ref())
    });
    logs.sort_by_key(|log| log.file_name());
    logs.iter().map(|log| Ok(format!("==> {} <==\n{}", log.file_name().display(), read(&log.path())?))).collect()
}

fn read(log: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(log)?).into_owned())
}

fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(head).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

fn show(report: &impl Serialize, json: bool, for_people: impl FnOnce() -> String) -> Result<()> {
    print(&(if json { serde_json::to_string_pretty(report)? } else { for_people() } + "\n"))
}

/// A reader such as `head` may stop early, which is no error.
pub fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
