//! A lab whose file has clouds gets its cluster, and each change to it, from `oneburst deploy`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_cluster::ClusterFile;
use toml::{Table, Value};

use crate::daemon::front_end;
use crate::protocol::{Request, Resize, VmReport};
use crate::registry::Lab;
use crate::vm::hardware::{self, DEFAULT_SIZE};
use crate::{files, host, process};

const LIMIT: Duration = Duration::from_secs(120);

/// A lab has its own endpoints and one account, whatever the file says.
pub fn with_lab_endpoints(file: &ClusterFile) -> Result<Table> {
    let mut table: Table = file.text().parse()?;
    let clouds = table.get_mut("clouds").and_then(Value::as_table_mut).into_iter().flatten();
    for (index, keys) in clouds.filter_map(|(_, cloud)| cloud.as_table_mut()).enumerate() {
        keys.retain(|key, _| !["auth", "ca"].contains(&key));
        keys.insert("endpoint".to_owned(), front_end::endpoint(index).into());
    }
    Ok(table)
}

pub fn deploy_first(lab: &Lab, file: &ClusterFile) -> Result<()> {
    let table = with_lab_endpoints(file)?;
    // `deploy` wants a key, and the lab logs in with its own. So this one has no private half.
    let key = [&b"\0\0\0\x0bssh-ed25519\0\0\0\x20"[..], &host::random::<32>()?].concat();
    let key_file = lab.cluster_file().with_file_name("nobody.pub");
    files::write(&key_file, 0o644, format!("ssh-ed25519 {}\n", STANDARD.encode(key)))?;
    let sizes = ["worker", "controller"].map(|role| format!("--{role}-memory={}MiB", DEFAULT_SIZE.memory_mib));
    deploy(lab, &table, &[&sizes[0], &sizes[1], "--yes", "--no-wait", &format!("--ssh-key={}", key_file.display())])
}

fn deploy(lab: &Lab, file: &Table, options: &[&str]) -> Result<()> {
    files::write(lab.cluster_file(), 0o600, file.to_string())?;
    let mut command = process::own_program();
    command.arg(format!("--name={lab}")).args(["workstation", "--"]).arg(host::find_agent("oneburst")?);
    process::run(command.arg("deploy").arg(lab.cluster_file()).args(options), LIMIT).map(drop)
}

fn change_pool(lab: &Lab, pool: &str, values: &[(&str, Option<Value>)]) -> Result<()> {
    let mut table: Table = std::fs::read_to_string(lab.cluster_file())?.parse()?;
    let keys = table.get_mut("pools").and_then(|pools| pools.get_mut(pool)?.as_table_mut());
    let keys = keys.with_context(|| format!("there is no pool {pool:?}"))?;
    keys.extend(values.iter().filter_map(|(key, value)| Some(((*key).to_owned(), value.clone()?))));
    deploy(lab, &table, &["--yes"])
}

/// As with OneFlow, it returns when the new VMs have been made, unless the cloud gives none.
pub fn scale(lab: &Lab, pool: &str, vms: u32) -> Result<()> {
    change_pool(lab, pool, &[("min", Some(vms.into()))])?;
    let are_made = || {
        let made = lab.ask::<Vec<VmReport>>(Request::Vms)?.iter().filter(|vm| vm.role == pool && vm.is_live()).count();
        Ok((made >= vms as usize).then_some(()))
    };
    process::poll_until(Duration::from_secs(20), Duration::from_millis(50), are_made).map(drop)
}

pub fn resize(lab: &Lab, pool: &str, change: &Resize) -> Result<()> {
    ensure!(change.vm_name.is_none(), "--vm-name needs OneFlow: here the controller names the VMs");
    hardware::check(change.applied_to(DEFAULT_SIZE))?;
    let memory = change.memory_mib.map(|mib| format!("{mib}MiB").into());
    change_pool(
        lab,
        pool,
        &[("cpus", change.cpus.map(Into::into)), ("memory", memory), ("gpus", change.gpus.map(Into::into))],
    )
}
