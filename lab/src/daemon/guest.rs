//! One boot of a VM, seen from outside.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use oneburst_cluster::LOGIN_ROLE;
use oneburst_emulator::{VmInfo, VmSpec};
use oneburst_model::{CONTROLLER_ROLE, VmId};
use tokio::net::UnixListener;
use tokio::process::{Child, Command};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::mirror::Mirrors;
use super::{Daemon, data_disks, names, site_hosts, volume};
use crate::channel::AsyncChannel;
use crate::fault::GuestFault;
use crate::files;
use crate::net::Port;
use crate::process::{FirstProcess, spawn_first};
use crate::vm::hardware::Hardware;
use crate::vm::init::REBOOT_STATUS;
use crate::vm::{CONTEXT_DIR, Conditions, Disk, Environment, Guest, Order, Workload};

/// What OpenNebula leaves out of a context that lacks `TOKEN=YES`, and the direct provider's join token.
const TOKEN_VARIABLES: [&str; 4] = ["TOKEN", "ONEGATE_ENDPOINT", "VMID", oneburst_model::channel::TOKEN];

/// Slurm's timers need the monotonic clock as it is. The dynamic loader expands `$LIB`.
const SKEWED_CLOCK: [(&str, &str); 3] = [
    ("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1"),
    ("FAKETIME", "+1h"),
    ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
];

pub struct Running {
    init: Child,
    orders: AsyncChannel,
    port: Port,
    id: VmId,
    role: String,
    /// Whether it booted under `boot-hang`.
    hung: bool,
    /// Whether its processes are stopped, which stands for a suspend.
    pub is_halted: bool,
    /// The controller's disk, and whether it is full. Other VMs have no disk that can fill.
    own_disk: Option<(Disk, bool)>,
    /// `None` once it has been told to shut down, after which it takes no orders.
    conditions: Option<Conditions>,
    pub environment: Environment,
    mirrors: Arc<Mirrors>,
    /// A controller's, which answers its stand-in for DRBD.
    drbd_task: Option<JoinHandle<()>>,
}

impl Running {
    pub async fn boot(daemon: &Daemon, spec: &VmSpec) -> Result<Self> {
        // A template can ask for any size.
        let hardware = Hardware::new(spec.size, daemon.plan.topologies.get(&spec.role).copied().unwrap_or_default())?;
        let hung = daemon.faults(spec.id).affects(GuestFault::BootHang, &spec.role);
        let has_script = daemon.plan.boot_scripts.contains_key(&spec.role);
        let vms = if has_script { daemon.clouds.vms().await? } else { Vec::new() };
        let guest = describe(daemon, spec, hardware, hung, names::find(&vms, CONTROLLER_ROLE).ok())?;
        files::make_dir(&guest.disk.0, 0o700)?;
        let own_disk = (spec.role == CONTROLLER_ROLE).then(|| (guest.disk.clone(), false));
        let mut drbd_task = None;
        if let Some((disk, _)) = &own_disk {
            // The lab's own part of a boot needs room.
            volume::make(&disk.volume(), 0o700).and_then(|()| volume::set_full(&disk.volume(), false))?;
            if daemon.mirrors.note_boot(spec) {
                daemon.data_disks.show_at_home(data_disks::of(spec).map(|[_, home]| home))?;
            }
            files::remove(disk.drbd_socket())?;
            let (socket, log) = (UnixListener::bind(disk.drbd_socket())?, files::append(disk.agent_log())?);
            drbd_task = Some(tokio::spawn(Arc::clone(&daemon.mirrors).serve(spec.id, socket, log)));
        }
        let log = files::append(guest.disk.agent_log())?;
        let (near, far) = UnixStream::pair()?;
        near.set_nonblocking(true)?;
        let orders = AsyncChannel::new(near.try_into()?);
        let mut command = Command::from(FirstProcess::command("vm-init"));
        command.stdin(OwnedFd::from(far)).stdout(log.try_clone()?).stderr(log).kill_on_drop(true);

        // The thread ends up in the VM's namespaces, so it cannot be one of a pool.
        let port = Port::of_boot(daemon.boots.fetch_add(1, Ordering::Relaxed));
        let address = spec.address;
        let (done, spawned) = oneshot::channel();
        let runtime = tokio::runtime::Handle::current();
        std::thread::Builder::new().spawn(move || {
            let _inside = runtime.enter();
            let _ = done.send(port.plug_in(address).and_then(|()| spawn_first(move || command.spawn())));
        })?;
        let init = spawned.await?.context("cannot start its first process")?;

        let role = spec.role.clone();
        let environment = guest.environment.clone();
        let mut running = Self {
            init,
            orders,
            port,
            id: spec.id,
            role,
            hung,
            is_halted: false,
            own_disk,
            conditions: Some(guest.conditions),
            environment,
            mirrors: Arc::clone(&daemon.mirrors),
            drbd_task,
        };
        running.orders.ask(&guest).await?;
        running.follow_faults(daemon).await?;
        Ok(running)
    }

    pub fn pid(&self) -> Option<u32> {
        self.init.id()
    }

    pub async fn follow_faults(&mut self, daemon: &Daemon) -> Result<()> {
        let is_full = daemon.faults(self.id).affects(GuestFault::DiskFull, &self.role);
        if let Some((disk, was_full)) = self.own_disk.as_mut().filter(|(_, was_full)| *was_full != is_full) {
            volume::set_full(&disk.volume(), is_full)?;
            *was_full = is_full;
        }
        let wanted = daemon.conditions(self.id, &self.role, self.hung);
        self.mirrors.note_state(self.id, self.is_halted, wanted);
        if self.conditions.is_some_and(|conditions| conditions != wanted) {
            self.give(Order::Apply(wanted)).await?;
            self.conditions = Some(wanted);
        }
        Ok(())
    }

    /// A guest that reboots itself just then takes no order, and needs none: its next boot has the news.
    async fn give(&mut self, order: Order) -> Result<()> {
        match self.orders.ask(&order).await {
            Err(_) if timeout(Duration::from_secs(5), self.init.wait()).await.is_ok() => Ok(()),
            answer => answer,
        }
    }

    pub async fn change_context(&mut self, daemon: &Daemon, spec: &VmSpec) -> Result<()> {
        match self.conditions {
            Some(_) => self.give(Order::ChangeContext(context(daemon, spec, true))).await,
            None => Ok(()),
        }
    }

    pub async fn set_halted(&mut self, is_halted: bool) -> Result<()> {
        self.is_halted = is_halted;
        self.mirrors.note_state(self.id, is_halted, self.conditions.unwrap_or_default());
        self.give(Order::SetHalted(is_halted)).await
    }

    /// The kernel would go on answering for a halted VM, as a paused one's does not.
    pub async fn set_frozen(&mut self, is_frozen: bool) -> Result<()> {
        self.port.set_plugged(!is_frozen)?;
        self.set_halted(is_frozen).await
    }

    pub async fn begin_shutdown(&mut self) {
        if self.conditions.take().is_some() {
            // One that cannot be told has ended already.
            let _ = self.orders.send(&Order::ShutDown).await;
        }
    }

    /// Returns once every process of the VM has gone, and says whether the guest has asked to boot again.
    pub async fn ended(&mut self) -> bool {
        self.init.wait().await.is_ok_and(|status| status.code() == Some(REBOOT_STATUS)) && self.conditions.is_some()
    }

    /// Kills the VM. Its link goes down first, or the kernel would close its connections, as no lost machine does.
    pub async fn destroy(mut self) {
        let port = self.port;
        // Both fail only if the VM is gone already.
        let _ = tokio::task::spawn_blocking(move || port.set_plugged(false)).await;
        let _ = self.init.kill().await;
        self.mirrors.note_stop(self.id);
        self.drbd_task.inspect(|task| task.abort());
    }
}

/// Everything that a VM's first process needs. Only a boot script is told of the `controller`.
fn describe(
    daemon: &Daemon,
    spec: &VmSpec,
    hardware: Hardware,
    hung: bool,
    controller: Option<&VmInfo>,
) -> Result<Guest> {
    let conditions = daemon.conditions(spec.id, &spec.role, hung);
    let faults = daemon.faults(spec.id);
    let mut environment = Environment::new();
    let mut set = |name: &str, value: &str| drop(environment.insert(name.to_owned(), value.to_owned()));
    set("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin");
    set("LANG", "C.UTF-8");
    set("HOME", "/root");
    set("USER", "root");
    set("LOGNAME", "root");
    let site = daemon.plan.site.as_ref().filter(|_| site_hosts::is_site_host(spec.id));
    let (name, value) = site.map_or(("ONEBURST_CONTEXT_DIR", CONTEXT_DIR.to_owned()), |_| site_hosts::variable());
    set(name, &value);
    set("HWLOC_SYNTHETIC", &hardware.hwloc_synthetic());
    if faults.affects(GuestFault::ClockSkew, &spec.role) {
        SKEWED_CLOCK.iter().for_each(|(name, value)| set(name, value));
    }

    let is_controller = spec.role == CONTROLLER_ROLE;
    let workload = match (site, daemon.plan.boot_scripts.get(&spec.role)) {
        (Some(site), _) => Workload::SiteHost(site_hosts::describe(&daemon.plan, site, spec)?),
        (None, Some(script)) => {
            if let Some(controller) = controller {
                set("CONTROLLER_IP", &controller.address.to_string());
            }
            set("VM_HOSTNAME", &names::host_name(&spec.role, &spec.name, spec.id));
            Workload::Script(script.clone())
        }
        (None, None) if is_controller => Workload::Controller,
        (None, None) if spec.role == LOGIN_ROLE => Workload::Login,
        (None, None) => Workload::Worker,
    };

    let has_token = !faults.affects(GuestFault::NoToken, &spec.role);
    Ok(Guest {
        disk: daemon.disk(spec.id),
        layers: [daemon.agents.of(spec.id)].into_iter().chain(daemon.plan.layers_of(&spec.role)).collect(),
        home: daemon.home(),
        state: data_disks::of(spec).map(|[state, _]| daemon.data_disks.folder(state)),
        hardware,
        context: context(daemon, spec, has_token),
        token: spec.token.clone().filter(|_| has_token),
        workload,
        delay: if is_controller { Default::default() } else { daemon.plan.boot_delay },
        environment,
        conditions,
    })
}

fn context(daemon: &Daemon, spec: &VmSpec, has_token: bool) -> String {
    let variables = spec.context.iter().filter(|(name, _)| has_token || !TOKEN_VARIABLES.contains(name));
    let added = daemon.task_plugin_override.clone().filter(|_| spec.role == CONTROLLER_ROLE);
    variables
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .chain(added)
        .collect::<oneburst_onegate::Context>()
        .render()
}
