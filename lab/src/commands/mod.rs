//! From a parsed command line to its work.

mod cloud;
mod dashboard;
mod direct;
mod enter;
mod ready;
mod report;
mod site;
mod up;

use std::net::Ipv4Addr;
use std::process::ExitCode;

use anyhow::{Context, Result};
use oneburst_emulator::VmAction;

use crate::cli::{Cli, Command, Switch, Target};
use crate::fault::ScopedFault;
use crate::protocol::{Request, Resize};
use crate::registry::{Lab, Registry};
use crate::{daemon, host, vm};

pub fn run(Cli { name: lab, command }: Cli) -> Result<ExitCode> {
    host::require_root()?;
    let act = |Target { vm }, action| lab.ask(Request::Act { vm, action });
    match command {
        Command::Exec { user, target, command } => return enter::exec(&lab, &target.vm, &user, &command),
        Command::Ssh { user, command } => return enter::ssh(&lab, &user, &command),
        Command::Prepare { root } => {
            host::check_kernel()?;
            report::print(&format!("{}\n", root.prepare(root.suite)?.display()))
        }
        Command::Up(options) => up::up(&lab, *options),
        Command::Workstation { command } => cloud::workstation(&lab, &command),
        Command::Instantiate { service_template, vm_templates, input } => {
            cloud::instantiate(&lab, &service_template, &vm_templates, input)
        }
        Command::Dashboard { port } => dashboard::tunnel(&lab, port),
        Command::Down => down(&lab),
        Command::List { format } => report::list(format.json),
        Command::Vms { all, format } => report::vms(&lab, all, format.json),
        Command::Service { format } => report::service(&lab, format.json),
        Command::Requests { format } => report::requests(&lab, format.json),
        Command::Logs { target, .. } if report::SERVERS.contains(&target.vm.as_str()) => {
            report::print(&report::server_log(&lab, &target.vm)?)
        }
        Command::Logs { target, daemons: false } => report::print(&report::agent_log(&lab, &target.vm)?),
        Command::Logs { target, daemons: true } => report::print(&report::daemon_logs(&lab, &target.vm)?),
        Command::Attribute { target: Target { vm }, key, value: Some(value) } => {
            lab.ask(Request::SetAttribute { vm, key, value })
        }
        Command::Attribute { target: Target { vm }, key, value: None } => {
            let unset = format!("VM {vm} has no attribute {key}");
            report::print(&(lab.ask::<Option<String>>(Request::Attribute { vm, key })?.context(unset)? + "\n"))
        }
        Command::Scale { pool, cardinality } if lab.cluster_file().exists() => direct::scale(&lab, &pool, cardinality),
        Command::Scale { pool, cardinality } => lab.ask(Request::Scale { pool, cardinality }),
        Command::Resize { pool, cpus, memory, gpus, vm_name } => {
            let change = Resize { cpus, memory_mib: memory.map(|memory| memory.mib()), gpus, vm_name };
            if lab.cluster_file().exists() {
                direct::resize(&lab, &pool, &change)
            } else {
                lab.ask(Request::Resize { pool, change })
            }
        }
        Command::Terminate { target } => act(target, VmAction::Terminate),
        Command::Poweroff { target, hard } => {
            act(target, if hard { VmAction::PoweroffHard } else { VmAction::Poweroff })
        }
        Command::Reboot { target, hard } => act(target, if hard { VmAction::RebootHard } else { VmAction::Reboot }),
        Command::Resume { target } => act(target, VmAction::Resume),
        Command::Retry { target } => act(target, VmAction::Retry),
        Command::Rename { target: Target { vm }, new_name } => lab.ask(Request::Rename { vm, name: new_name }),
        Command::Programs { folder } => lab.ask(Request::ChangeAgents(host::agents_in(&folder)?)),
        Command::RunBackups => lab.ask(Request::RunBackups),
        Command::Kill { target: Target { vm } } => lab.ask(Request::Kill { vm }),
        Command::Crash { target: Target { vm } } => lab.ask(Request::Crash { vm }),
        Command::Freeze { target: Target { vm } } => lab.ask(Request::SetFrozen { vm, is_frozen: true }),
        Command::Thaw { target: Target { vm } } => lab.ask(Request::SetFrozen { vm, is_frozen: false }),
        Command::Cut { target: Target { vm }, parties, way } => lab.ask(Request::Cut { vm, parties, way }),
        Command::Readdress { target: Target { vm } } => {
            report::print(&format!("{}\n", lab.ask::<Ipv4Addr>(Request::Readdress { vm })?))
        }
        Command::Fault { fault, switch: Switch::On, pool, cloud, room } => {
            lab.ask(Request::StartFault(ScopedFault { fault, role: pool, cloud, room }))
        }
        Command::Fault { fault, switch: Switch::Off, cloud, .. } => lab.ask(Request::EndFault { fault, cloud }),
        Command::Recover => lab.ask(Request::Recover),
        Command::RestartFlow => lab.ask(Request::RestartFlow),
        Command::Daemon => daemon::run(),
        Command::OpennebulaDriver => daemon::opennebula::drivers::pass_on(&lab),
        Command::VmInit => vm::init::run(),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn down(lab: &Lab) -> Result<()> {
    if !lab.end()? {
        eprintln!("Lab {lab} was not running.");
    }
    Registry::lock()?.sweep().map(drop)
}
