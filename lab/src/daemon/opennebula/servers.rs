//! Runs oned, OneFlow and OneGate from an overlay of their installation, which itself is never written to.

use std::net::SocketAddrV4;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;

use super::api::Account;
use crate::daemon::front_end::{ONED, ONEFLOW, ONEGATE};
use crate::daemon::{poll, service};
use crate::files;
use crate::registry::Lab;
use crate::vm::mounts::Mounts;

const ONED_PROGRAM: &str = "bin/oned";
const FLOW_PROGRAM: &str = "lib/oneflow/oneflow-server.rb";
const GATE_PROGRAM: &str = "lib/onegate/onegate-server.rb";
/// What an installation that has been run holds of that run.
const EARLIER_STATE: [&str; 3] = ["var/one.db", "var/lock/.lock", "var/config"];
pub const START_LIMIT: Duration = Duration::from_secs(90);

/// oned remembers one login for each user. OneGate and OneFlow take turns with different ones, so it would have a Ruby
/// program check nearly every call, at a third of a second each. This remembers what that program has accepted.
const REMEMBER_LOGINS: &str = r#"#!/bin/sh
request=$(cat)
accepted=$ONE_LOCATION/var/.one/accepted-$(printf %s "$request" | sha256sum | cut -c1-64)
[ -e "$accepted" ] || { printf %s "$request" | "$0.stock" && : >"$accepted"; }
"#;

/// The stock driver `qemu`, under the name of `kvm`, from which it differs only in its `TYPE`. The storage drivers copy
/// the disk of a running VM for no other name.
const QEMU_DRIVER: &str = r#"[NAME = "kvm", TYPE = "qemu", EXECUTABLE = "one_vmm_exec", ARGUMENTS = "-t 15 -r 0 kvm",
    DEFAULT = "vmm_exec/vmm_exec_kvm.conf", KEEP_SNAPSHOTS = "yes", LIVE_RESIZE = "yes", SUPPORT_SHAREABLE = "yes"]"#;

/// Refuses a folder that `install.sh -d` has not filled, before anything is built or started.
pub fn check(prefix: &Path) -> Result<PathBuf> {
    let prefix = files::overlay_layer(prefix).context("--opennebula")?;
    for part in [ONED_PROGRAM, FLOW_PROGRAM, GATE_PROGRAM, "etc/oned.conf"] {
        ensure!(
            prefix.join(part).is_file(),
            "--opennebula: {} has no {part}; give the folder of a self-contained installation, its ONE_LOCATION",
            prefix.display()
        );
    }
    Ok(prefix)
}

/// `ONE_LOCATION`, as the daemon sees it.
pub fn location(lab: &Lab) -> PathBuf {
    lab.disks().join("opennebula/root")
}

pub struct Servers {
    lab: Lab,
    pub root: PathBuf,
    /// `None` while OneFlow is stopped. The other servers end with the lab.
    flow: Mutex<Option<Child>>,
}

impl Servers {
    pub fn install(
        lab: &Lab,
        prefix: &Path,
        mounts: &Mounts,
        administrator: &Account,
        qemu: bool,
        stock_scheduler: bool,
    ) -> Result<Self> {
        let root = location(lab);
        let [upper, work] = ["upper", "work"].map(|name| root.with_file_name(name));
        [&upper, &work].into_iter().try_for_each(std::fs::create_dir_all)?;
        let layers = format!("lowerdir={},upperdir={},workdir={}", prefix.display(), upper.display(), work.display());
        mounts.fresh("overlay", &root, &layers)?;
        EARLIER_STATE.iter().try_for_each(|path| files::remove(root.join(path)))?;
        for folder in ["var/.one", "var/vms", "var/datastores"] {
            files::remove_tree(&root.join(folder))?;
            files::make_dir(root.join(folder), 0o700)?;
        }
        administrator.save(root.join("var/.one/one_auth"))?;

        let edit = |name: &str, edited: &dyn Fn(&str) -> String| {
            let path = root.join("etc").join(name);
            let stock = std::fs::read_to_string(&path).with_context(|| format!("cannot read etc/{name}"))?;
            files::write(path, 0o600, edited(&stock))
        };
        edit("oned.conf", &|stock| with_settings(stock, &oned_settings(&root, qemu, stock_scheduler)))?;
        // In these three the last value of a key wins.
        let oned = format!(":one_xmlrpc: http://{ONED}/RPC2\n:log:\n  :level: 2\n  :system: file");
        let flow_host = ONEFLOW.ip();
        let flow_port = ONEFLOW.port();
        let events = ":subscriber_endpoint: tcp://127.0.0.1:2101";
        edit("oneflow-server.conf", &|stock| {
            format!("{stock}\n{oned}\n{events}\n:host: {flow_host}\n:port: {flow_port}\n")
        })?;
        let listen = format!(":server:\n  :bind: {}\n  :port: {}", ONEGATE.ip(), ONEGATE.port());
        edit("onegate-server.conf", &|stock| {
            format!("{stock}\n{oned}\n{listen}\n:oneflow_server: http://{ONEFLOW}\n")
        })?;
        // At their usual niceness of 19, the drivers would starve beside the lab's VMs.
        edit("defaultrc", &|stock| format!("{stock}\nPRIORITY=0\n"))?;
        if qemu {
            // The default is a link that only OpenNebula's package for hosts makes.
            edit("vmm_exec/vmm_exec_kvm.conf", &|stock| format!("{stock}\nEMULATOR = /usr/bin/qemu-system-x86_64\n"))?;
        }
        let check_login = root.join("var/remotes/auth/server_cipher/authenticate");
        std::fs::copy(&check_login, check_login.with_extension("stock"))
            .context("cannot find oned's check of logins")?;
        files::write(check_login, 0o755, REMEMBER_LOGINS)?;
        Ok(Self { lab: lab.clone(), root, flow: Mutex::default() })
    }

    /// Starts a server, whose output goes to `var/NAME.out`.
    pub fn spawn(&self, name: &str, program: impl AsRef<Path>, arguments: &[&str]) -> Result<Child> {
        let output = files::append(self.root.join(format!("var/{name}.out")))?;
        let path = format!("{}/bin:/usr/local/bin:/usr/sbin:/usr/bin", self.root.display());
        let mut command = Command::new(program.as_ref());
        command.args(arguments).current_dir(&self.root).env_clear().env("PATH", path).env("LANG", "C.UTF-8");
        command.env("ONE_LOCATION", &self.root).env("HOME", self.root.join("var"));
        command.env("ONE_AUTH", self.root.join("var/.one/one_auth")).env("RUBYLIB", self.root.join("lib/ruby"));
        command.env("ONEBURST_LAB", self.lab.to_string());
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        command.spawn().with_context(|| format!("cannot start {name}, with {}", program.as_ref().display()))
    }

    /// Waits until `answers` holds, and fails with the server's last words if it ends or takes too long.
    pub async fn await_start<F>(&self, name: &str, server: &mut Child, answers: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = bool>,
    {
        let look = || {
            let ended = server.try_wait();
            let answers = answers();
            async { Ok(if ended?.is_some() { Some(false) } else { answers.await.then_some(true) }) }
        };
        if poll(START_LIMIT, Duration::from_millis(50), look).await? != Some(true) {
            bail!("{name} did not start:\n{}", self.last_words(name));
        }
        Ok(())
    }

    fn last_words(&self, name: &str) -> String {
        let read = |ending| std::fs::read_to_string(self.root.join(format!("var/{name}.{ending}"))).unwrap_or_default();
        let said = ["log", "out"].map(read).concat();
        let lines: Vec<_> = said.lines().collect();
        lines[lines.len().saturating_sub(12)..].join("\n")
    }

    pub async fn start_oned(&self, administrator: &Account) -> Result<()> {
        let mut oned = self.spawn("oned", self.root.join(ONED_PROGRAM), &["-f"])?;
        self.await_start("oned", &mut oned, || async { administrator.call("one.system.version", &[]).await.is_ok() })
            .await
    }

    pub async fn start_gate(&self) -> Result<()> {
        self.start_ruby("onegate", GATE_PROGRAM, ONEGATE).await.map(drop)
    }

    /// Does nothing if OneFlow runs.
    pub async fn start_flow(&self) -> Result<()> {
        let mut flow = self.flow.lock().await;
        if flow.is_none() {
            *flow = Some(self.start_ruby("oneflow", FLOW_PROGRAM, ONEFLOW).await?);
        }
        Ok(())
    }

    pub async fn stop_flow(&self) {
        if let Some(mut flow) = self.flow.lock().await.take() {
            // It fails only for a server that has ended already.
            let _ = flow.kill().await;
        }
    }

    async fn start_ruby(&self, name: &str, program: &str, address: SocketAddrV4) -> Result<Child> {
        let mut server = self.spawn(name, "ruby", &[&self.root.join(program).to_string_lossy()])?;
        self.await_start(name, &mut server, || async { TcpStream::connect(address).await.is_ok() }).await?;
        Ok(server)
    }
}

/// What the lab changes in oned.conf.
fn oned_settings(root: &Path, qemu: bool, stock_scheduler: bool) -> Vec<(&'static str, String)> {
    // The daemon is the first process of its namespace.
    let driver = r#"EXECUTABLE = "/proc/1/exe", ARGUMENTS = "opennebula-driver""#;
    let hypervisor = if qemu { QEMU_DRIVER.to_owned() } else { format!(r#"[NAME = "lab", TYPE = "xml", {driver}]"#) };
    let quoted = |value: &dyn std::fmt::Display| format!("\"{value}\"");
    let mut settings = vec![
        ("LISTEN_ADDRESS", quoted(ONED.ip())),
        ("PORT", quoted(&ONED.port())),
        ("GRPC_LISTEN_ADDRESS", quoted(ONED.ip())),
        ("DB", r#"[BACKEND = "sqlite", TIMEOUT = 2500]"#.to_owned()),
        ("LOG", r#"[SYSTEM = "file", DEBUG_LEVEL = 2]"#.to_owned()),
        ("ONEGATE_ENDPOINT", quoted(&service::settings().endpoint)),
        ("SCRIPTS_REMOTE_DIR", quoted(&root.join("var/remotes").display())),
        ("VM_MAD", hypervisor),
        ("IM_MAD", format!(r#"[NAME = "monitord", THREADS = 0, {driver}]"#)),
        // OpenNebula's own would ask the public marketplaces what they have.
        ("MARKET_MAD", format!("[{driver}]")),
        ("DATASTORE_CAPACITY_CHECK", quoted(&"no")),
    ];
    // By default a new VM waits ten seconds or more for the scheduler, and a host boots one at a time.
    let quick_scheduler = [
        ("MANAGER_TIMER", quoted(&1)),
        // The measurement of a new datastore can be lost, and the lab waits for one.
        ("MONITORING_INTERVAL_DATASTORE", quoted(&30)),
        ("SCHED_MAX_WND_TIME", quoted(&0)),
        ("SCHED_RETRY_TIME", quoted(&1)),
        ("MAX_ACTIONS_PER_HOST", quoted(&1000)),
        ("MAX_ACTIONS_PER_CLUSTER", quoted(&1000)),
    ];
    if !stock_scheduler {
        settings.extend(quick_scheduler);
    }
    settings
}

/// oned.conf with these attributes in place of its own. The first of two would win, so the stock ones must go.
fn with_settings(stock: &str, settings: &[(&str, String)]) -> String {
    let mut kept = String::new();
    // Whether the vector attribute that is being read is to go.
    let mut open_vector = None;
    for line in stock.lines().filter(|line| !line.trim_start().starts_with('#')) {
        let name = line.split('=').next().unwrap_or_default().trim();
        let is_replaced =
            open_vector.unwrap_or_else(|| settings.iter().any(|(ours, _)| ours.eq_ignore_ascii_case(name)));
        let unquoted: String = line.split('"').step_by(2).collect();
        let is_open = (open_vector.is_some() || unquoted.contains('[')) && !unquoted.contains(']');
        open_vector = is_open.then_some(is_replaced);
        if !is_replaced {
            kept.extend([line, "\n"]);
        }
    }
    kept.extend(settings.iter().map(|(name, value)| format!("{name} = {value}\n")));
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attribute_is_replaced_with_all_its_lines_and_repeats_and_no_field_is_taken_for_one() {
        let stock = "# PORT = 1\nPORT = 2\nA = [\n  PORT = 3,\n  B = \"]\" ]\nMAD = [ X = 1,\n Y = 2\n]\nMAD = [ X = 2 ]\nC = 4\n";
        let settings = [("PORT", "9".to_owned()), ("MAD", "[]".to_owned())];
        assert_eq!(with_settings(stock, &settings), "A = [\n  PORT = 3,\n  B = \"]\" ]\nC = 4\nPORT = 9\nMAD = []\n");
    }

    #[test]
    fn a_folder_that_is_no_installation_is_refused_by_what_it_lacks() {
        let folder = tempfile::tempdir().unwrap();
        assert!(check(folder.path()).unwrap_err().to_string().contains("has no bin/oned"));
    }
}
