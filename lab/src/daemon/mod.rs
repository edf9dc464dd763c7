//! The process that keeps a lab: it runs OpenNebula, plays the hypervisor and answers the commands.
//!
//! It is the first process of a PID namespace that holds every VM, and it alone has the bridge and the disks. So the
//! kernel clears the whole lab away when it ends, also when it is killed.

mod agent_layers;
mod cloud;
mod clouds;
mod control;
mod data_disks;
mod emulated;
mod faults;
pub mod front_end;
mod guest;
mod machine;
mod mirror;
mod names;
mod oned;
pub mod opennebula;
pub mod service;
mod site_hosts;
mod site_power;
mod volume;

use std::collections::BTreeMap;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use oneburst_cluster::ClusterFile;
use oneburst_emulator::ServiceSpec;
use oneburst_model::VmId;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::channel::Channel;
use crate::cut::Cut;
use crate::fault::{Fault, GuestFault, GuestFaults};
use crate::process::{FirstProcess, Handle};
use crate::protocol::Plan;
use crate::vm::mounts::Mounts;
use crate::vm::{Conditions, Disk};
use crate::{host, net};
use agent_layers::AgentLayers;
use clouds::Clouds;
use data_disks::DataDisks;
use machine::Machine;
use mirror::Mirrors;

struct Daemon {
    plan: Plan,
    agents: AgentLayers,
    clouds: Clouds,
    data_disks: Arc<DataDisks>,
    mirrors: Arc<Mirrors>,
    cuts: Mutex<BTreeMap<VmId, Cut>>,
    /// The roles of the cluster that `up` starts, which faults may name before it exists.
    first_roles: Vec<String>,
    /// What the lab adds to the context of a controller that `oneburst deploy` has made for it.
    task_plugin_override: Option<(String, String)>,
    /// The faults inside VMs that are on, for each cloud.
    faults: Vec<Mutex<GuestFaults>>,
    machines: Mutex<BTreeMap<VmId, Machine>>,
    boots: AtomicU32,
}

impl Daemon {
    fn faults(&self, vm: VmId) -> MutexGuard<'_, GuestFaults> {
        lock(&self.faults[names::place_of(vm).0])
    }

    /// What holds now for a VM, which may have booted under `boot-hang`.
    fn conditions(&self, vm: VmId, role: &str, hung: bool) -> Conditions {
        Conditions { cut: lock(&self.cuts).get(&vm).copied(), ..self.faults(vm).conditions(role, hung) }
    }

    fn machines(&self) -> MutexGuard<'_, BTreeMap<VmId, Machine>> {
        lock(&self.machines)
    }

    fn disk(&self, id: VmId) -> Disk {
        Disk(self.plan.lab.disks().join(id.to_string()))
    }

    fn home(&self) -> PathBuf {
        self.data_disks.home()
    }
}

fn unix_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// A panic in one task should fail that task, not every later one.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the first value that `look` gives, or `None` once `limit` has passed.
async fn poll<T, F>(limit: Duration, interval: Duration, mut look: impl FnMut() -> F) -> Result<Option<T>>
where
    F: Future<Output = Result<Option<T>>>,
{
    let deadline = tokio::time::Instant::now() + limit;
    loop {
        match look().await? {
            None if tokio::time::Instant::now() < deadline => tokio::time::sleep(interval).await,
            found => return Ok(found),
        }
    }
}

pub fn run() -> Result<()> {
    let first = FirstProcess::prove()?;
    nix::unistd::setsid()?;
    let mut up = Channel::from_stdin()?;
    let Some(plan) = up.receive::<Plan>()? else { return Ok(()) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let control =
        runtime.block_on(async { UnixListener::bind(plan.lab.socket()).context("cannot open the lab's socket") });
    up.answer(control.as_ref().map(|_| ()))?;
    let Some(()) = up.receive()? else { return Ok(()) };
    let started = runtime.block_on(start(&first, plan, control?));
    up.answer(started.as_ref().map(|_| ()))?;
    let ended = runtime.block_on(wait_for_the_end(started?));
    runtime.shutdown_background();
    ended
}

/// Sets everything going, and returns the owner to watch. No other thread exists yet, so all will share the namespaces.
async fn start(first: &FirstProcess, plan: Plan, control: UnixListener) -> Result<Option<OwnedFd>> {
    // SAFETY: `up` left this descriptor open for the daemon, and nothing else here knows of it.
    let owner = plan.owner.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
    if let Some(owner) = &owner {
        fcntl(owner, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    }
    umask(Mode::from_bits_truncate(0o022));
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    // Enough for every VM's sockets. Far more would slow down the programs that close every possible descriptor.
    setrlimit(Resource::RLIMIT_NOFILE, most_files.min(8192), most_files)?;

    let mounts = Mounts::private(first)?;
    mounts.fresh("proc", "/proc", "")?;
    mounts.fresh("tmpfs", plan.lab.disks(), "mode=700")?;
    net::isolate()?;

    let file = plan.cluster_file.as_deref().map(ClusterFile::parse).transpose()?;
    let mut spec = file.as_ref().map(|file| service::spec(file, host::bindable_cpus())).transpose()?;
    if let Some(spec) = &mut spec {
        spec.straight = !plan.faults.iter().any(|scoped| scoped.fault == Fault::Guest(GuestFault::ControllerLate));
    }
    let (clouds, commands, emulator) = Clouds::start(&plan, &mounts).await?;
    let data_disks = Arc::new(DataDisks::new(plan.lab.disks()));
    emulator.iter().for_each(|emulator| emulator.use_storage(data_disks.clone()));
    let daemon = Arc::new(Daemon {
        task_plugin_override: file
            .filter(|_| !plan.clouds.is_empty())
            .and_then(|file| service::task_plugin_override(&file, host::bindable_cpus())),
        faults: clouds.members.iter().map(|_| Mutex::default()).collect(),
        agents: AgentLayers::new(plan.lab.disks().join("agents")),
        plan,
        clouds,
        mirrors: Mirrors::start(Arc::clone(&data_disks)),
        cuts: Mutex::default(),
        data_disks,
        first_roles: spec.iter().flat_map(|spec| &spec.roles).map(|role| role.name.clone()).collect(),
        machines: Mutex::default(),
        boots: AtomicU32::new(0),
    });
    volume::make(&daemon.home(), 0o755)?;
    daemon.agents.add(&daemon.plan.agents)?;

    // The first VMs must meet the faults, but it takes OneFlow to deploy them.
    let faults = daemon.plan.faults.iter();
    let (later, now): (Vec<_>, _) =
        faults.partition(|scoped| scoped.fault == Fault::Cloud(oneburst_emulator::Fault::FlowDown));
    for scoped in now {
        daemon.start_fault(scoped).await?;
    }
    tokio::spawn(machine::dispatch(daemon.clone(), commands));
    match (spec.filter(|_| daemon.plan.clouds.is_empty()), emulator) {
        (Some(spec), Some(emulator)) => _ = emulator.instantiate(spec)?,
        (Some(spec), None) => instantiate_on_real_servers(&daemon, &spec).await?,
        (None, _) => {}
    }
    site_power::boot(&daemon).await?;
    for scoped in later {
        daemon.start_fault(scoped).await?;
    }
    tokio::spawn(control::serve(daemon, control));
    Ok(owner)
}

async fn instantiate_on_real_servers(daemon: &Daemon, spec: &ServiceSpec) -> Result<()> {
    let oneburst = daemon.agents.newest().join("usr/bin/oneburst");
    let folder = daemon.plan.lab.disks().join("templates");
    let cluster_file = daemon.plan.cluster_file.as_deref().unwrap_or_default();
    let request = opennebula::templates::instantiation(&oneburst, &folder, cluster_file, spec)?;
    daemon.clouds.first().instantiate(request).await.map(drop)
}

async fn wait_for_the_end(owner: Option<OwnedFd>) -> Result<()> {
    // The first process of a namespace gets only the signals that it handles.
    let mut terminated = signal(SignalKind::terminate())?;
    match owner.map(Handle::from) {
        Some(owner) => tokio::select! {
            _ = terminated.recv() => {}
            _ = tokio::task::spawn_blocking(move || while !owner.ends_within(Duration::from_secs(3600)) {}) => {}
        },
        None => drop(terminated.recv().await),
    }
    Ok(())
}
