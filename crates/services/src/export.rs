//! The controller's NFS server, which exports `/home` to the VMs that the planner names.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::sys::statvfs::{FsFlags, statvfs};
use oneburst_appliance::files::{self, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::guest::storage::{HOME, is_shared, mounted_at};
use oneburst_appliance::guest::system::{self, SHORT};
use oneburst_model::VmId;
use tokio::sync::watch;

use crate::{Error, Result};

/// This file is also the memory of who was admitted, so that mounts outlast a reboot of the controller.
const EXPORTS: &str = "/etc/exports.d/oneburst.exports";
const OPTIONS: &str = "rw,sync,root_squash,no_subtree_check";
const SERVER_SETTINGS: &str = "# Written by oneburst.\n[nfsd]\nvers3=n\nthreads=32\ngrace-time=30\nlease-time=30\n";
/// The server's unit wants these, and NFSv4 needs none of their open ports.
const VERSION_3_UNITS: [&str; 4] =
    ["rpcbind.socket", "rpcbind.service", "rpc-statd.service", "rpc-statd-notify.service"];
const CHECK_INTERVAL: Duration = Duration::from_secs(60);
/// How long a new controller waits to hear which of the last one's workers still exist.
const LISTING_TIMEOUT: Duration = Duration::from_secs(60);

pub type Clients = BTreeMap<VmId, Ipv4Addr>;

pub struct Exporter {
    state: Mutex<State>,
    /// The text that the kernel was last given. It is locked while the exports are changed.
    in_force: tokio::sync::Mutex<Option<String>>,
    /// The VMs of the first complete listing, for [`Self::inherit`].
    listed: watch::Sender<Option<BTreeSet<VmId>>>,
    /// Where the exports are also kept, for the next controller.
    copy: Option<PathBuf>,
}

struct State {
    clients: Clients,
    /// When the NFS server was last seen to run.
    served_at: Option<Instant>,
}

impl Exporter {
    pub fn new(copy: Option<PathBuf>) -> Self {
        let state = State { clients: clients_in(&system::read(EXPORTS)).collect(), served_at: None };
        Self { state: state.into(), in_force: Default::default(), listed: Default::default(), copy }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False where `/home` comes from elsewhere: from a shared file system, or from a container's host.
    pub fn is_called_for() -> bool {
        !is_shared(HOME) && (system::has_systemd() || mounted_at(HOME).is_none())
    }

    /// Whether the NFS server runs.
    pub fn is_serving(&self) -> bool {
        self.state().served_at.is_some()
    }

    pub async fn add(&self, new: &[(VmId, Ipv4Addr)]) -> Result<()> {
        if !self.is_serving() {
            return Err(Error::Refused("the NFS server does not run".to_owned()));
        }
        self.change(|clients| add_clients(clients, new)).await
    }

    pub fn clients(&self) -> Clients {
        self.state().clients.clone()
    }

    pub async fn remove(&self, vms: &[VmId]) -> Result<()> {
        if !self.state().clients.keys().any(|vm| vms.contains(vm)) {
            return Ok(());
        }
        self.change(|clients| clients.retain(|vm, _| !vms.contains(vm))).await
    }

    pub fn follow_cloud(&self, vms: &BTreeSet<VmId>) {
        self.listed.send_if_modified(|listed| listed.is_none() && listed.replace(vms.clone()).is_none());
    }

    /// Takes over the last controller's workers before the NFS server starts: a single refusal fails their jobs' writes.
    /// It leaves out those that are gone, as after a `destroy`, since their addresses may be anyone's by now.
    async fn inherit(&self, kept: &str) {
        let mut clients: BTreeMap<_, _> = clients_in(kept).collect();
        let mut listed = self.listed.subscribe();
        if !clients.is_empty()
            && let Ok(Ok(listed)) = tokio::time::timeout(LISTING_TIMEOUT, listed.wait_for(Option::is_some)).await
        {
            clients.retain(|vm, _| listed.as_ref().is_some_and(|vms| vms.contains(vm)));
        }
        self.state().clients = clients;
    }

    pub async fn reconcile(&self, wanted: bool) -> Result<()> {
        if !wanted {
            self.state().clients.clear();
            return if system::read(EXPORTS).is_empty() { Ok(()) } else { self.change(|_| ()).await };
        }
        if let Some(copy) = self.copy.as_ref().filter(|_| !Path::new(EXPORTS).exists()) {
            self.inherit(&system::read(copy)).await;
            self.write(&exports(&self.clients()))?;
        }
        if self.state().served_at.is_none_or(|at| at.elapsed() > CHECK_INTERVAL) {
            let started = start_server().await;
            self.state().served_at = started.is_ok().then(Instant::now);
            started.map_err(|error| {
                Error::Refused(format!("{error}. To do without the export, set ONEAPP_SLURM_NFS_HOME=none"))
            })?;
        }
        self.change(|_| ()).await
    }

    fn write(&self, exports: &str) -> Result<()> {
        files::make_dir("/etc/exports.d", PUBLIC_DIR)?;
        for path in [Path::new(EXPORTS)].into_iter().chain(self.copy.as_deref()) {
            files::write(path, exports, PUBLIC)?;
        }
        Ok(())
    }

    /// Gives the kernel the clients with a change, which counts as made only once that has worked.
    async fn change(&self, change: impl Fn(&mut Clients)) -> Result<()> {
        let mut in_force = self.in_force.lock().await;
        let mut clients = self.clients();
        change(&mut clients);
        let text = exports(&clients);
        if in_force.take().as_ref() != Some(&text) {
            self.write(&text)?;
            let mut exportfs = system::unconfined(system::find("exportfs", "nfs-kernel-server")?).await;
            system::run("export /home", exportfs.arg("-r"), SHORT).await?;
        }
        *in_force = Some(text);
        change(&mut self.state().clients);
        Ok(())
    }
}

async fn start_server() -> Result<()> {
    let doing = "start the NFS server for /home";
    system::find("exportfs", "nfs-kernel-server").map_err(Error::failed(doing))?;
    forbid_set_id_programs().await?;
    files::make_dir("/etc/nfs.conf.d", PUBLIC_DIR)?;
    files::write("/etc/nfs.conf.d/oneburst.conf", SERVER_SETTINGS, PUBLIC)?;
    if !Path::new("/run/systemd/system").join(VERSION_3_UNITS[0]).is_symlink() {
        let mut mask = oneburst_model::program::command("systemctl");
        system::run(doing, mask.args(["mask", "--runtime"]).args(VERSION_3_UNITS), SHORT).await?;
    }
    system::run(doing, oneburst_model::program::command("systemctl").args(["start", "nfs-server.service"]), SHORT)
        .await
        .map(drop)
}

/// Root on a worker can leave a program in `/home` that is set to any group's id but root's, such as that of `disk`.
pub async fn forbid_set_id_programs() -> Result<()> {
    if statvfs(HOME).is_ok_and(|it| it.flags().contains(FsFlags::ST_NOSUID)) {
        return Ok(());
    }
    let mut mount = system::unconfined(system::find("mount", "mount")?).await;
    match mounted_at(HOME) {
        Some(_) => mount.args(["-o", "remount,bind,nosuid,nodev", HOME]),
        None => mount.args(["--rbind", "-o", "nosuid,nodev", HOME, HOME]),
    };
    system::run("mount /home with nosuid", &mut mount, SHORT).await.map(drop)
}

/// Takes each address from the VM that had it before.
fn add_clients(clients: &mut Clients, new: &[(VmId, Ipv4Addr)]) {
    for (vm, address) in new {
        clients.retain(|_, known| known != address);
        clients.insert(*vm, *address);
    }
}

fn exports(clients: &Clients) -> String {
    clients.iter().map(|(vm, address)| format!("# VM {vm}\n{HOME} {address}({OPTIONS})\n")).collect()
}

fn clients_in(exports: &str) -> impl Iterator<Item = (VmId, Ipv4Addr)> {
    exports.split("# VM ").filter_map(|entry| {
        let (vm, line) = entry.split_once('\n')?;
        Some((vm.parse().ok()?, line.strip_prefix(HOME)?.split_once('(')?.0.trim().parse().ok()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_worker_has_a_line_of_its_own_that_is_read_back() {
        let clients = [(VmId(7), Ipv4Addr::new(10, 0, 0, 7)), (VmId(12), Ipv4Addr::new(10, 0, 0, 3))];
        let text = exports(&clients.into());
        assert!(text.contains("\n/home 10.0.0.7(rw,sync,root_squash,no_subtree_check)\n"), "{text}");
        assert_eq!(clients_in(&text).collect::<Vec<_>>(), clients);
    }

    #[tokio::test]
    async fn a_new_controller_takes_over_the_exports_of_the_workers_that_still_exist() {
        let kept = exports(&[7, 12].map(|id| (VmId(id), Ipv4Addr::new(10, 0, 0, id as u8))).into());
        let exporter = Exporter::new(None);
        tokio::join!(exporter.inherit(&kept), async { exporter.follow_cloud(&[VmId(12), VmId(13)].into()) });
        assert_eq!(exporter.clients(), [(VmId(12), Ipv4Addr::new(10, 0, 0, 12))].into());
    }
}
