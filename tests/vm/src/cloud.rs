//! The emulated OpenNebula, with QEMU as its hypervisor.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oneburst_cluster::ClusterFile;
use oneburst_emulator::{
    Account, Emulator, FrontEnd, HostCommand, HostEvent, Image, Inventory, RoleSpec, ServiceSpec, Settings, Size,
    VmInfo, VmSpec,
};
use oneburst_model::{ServiceId, VmId};
use tempfile::TempDir;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;

use crate::qemu::{Guest, image_file};
use crate::{Login, PATIENCE, built, checkout, network, program, wait_for};

/// A service input, and so in every VM's context, that no job may get to see.
pub const PASSWORD: &str = "a-password-in-the-context";
/// The name and the password of oned's one account.
pub const ONED_CREDENTIALS: [&str; 2] = ["oneadmin", "its-password"];
const GATE_PORT: u16 = 5030;
const ONED_PORT: u16 = 2633;
const FLOW_PORT: u16 = 2474;
/// Where [`Cloud::serve_mirror`] does so.
pub const MIRROR: &str = "http://192.0.2.1:8080";
/// The usual limits are for real CPUs.
const CLUSTER_FILE: &str =
    "pools.worker.boot_timeout = '30m'\nslurm.MessageTimeout = 60\nslurm.BatchStartTimeout = 120";

#[derive(Clone, Default)]
struct Guests(Arc<Mutex<BTreeMap<VmId, Guest>>>);

impl Guests {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<VmId, Guest>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One service of a controller and the pool `worker`. Dropping it ends every guest.
pub struct Cloud {
    pub emulator: Emulator,
    pub front_end: FrontEnd,
    pub service: ServiceId,
    /// Consoles and journals, which are kept after the run.
    pub logs: PathBuf,
    guests: Guests,
    usual_image: Arc<AtomicU32>,
    host: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    scratch: TempDir,
    _dnsmasq: program::Owned,
}

impl Cloud {
    /// Starts to deploy, and moves the calling thread onto the guests' network.
    pub fn deploy(name: &str, workers: u32) -> Self {
        Self::deploy_with(name, &["oneburst"], workers)
    }

    /// The same, with these images of `target/image`. VMs boot from the first unless told otherwise.
    pub fn deploy_with(name: &str, images: &[&str], workers: u32) -> Self {
        Self::start(name, images, Some(workers))
    }

    /// A cloud with no service, that has these images of `target/image`.
    pub fn empty(name: &str, images: &[&str]) -> Self {
        Self::start(name, images, None)
    }

    fn start(name: &str, images: &[&str], workers: Option<u32>) -> Self {
        network::enter();
        let _dnsmasq = network::serve_dhcp_and_dns();
        let logs = checkout().join("target/tmp/vm").join(name);
        std::fs::remove_dir_all(&logs).ok();
        std::fs::create_dir_all(&logs).expect("a folder for logs");
        let scratch = tempfile::tempdir_in(&logs).expect("a folder for disks");
        // Otherwise a `make image` meanwhile would change the disks under the guests.
        let [user, password] = ONED_CREDENTIALS;
        let mut inventory = Inventory { images: Vec::new(), ..Inventory::new(Account::new(0, user, password)) };
        for (id, name) in (0..).zip(images) {
            let image = built(&format!("image/{name}.qcow2"), "image");
            std::fs::hard_link(image, image_file(scratch.path(), id)).expect("a link within target");
            inventory.images.push(Image::new(id, name, 0));
        }
        std::fs::write(scratch.path().join("auth"), ONED_CREDENTIALS.join(":")).expect("room for a file");
        let key = scratch.path().join("key");
        program::run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-C", "test", "-f"]).arg(&key));
        let public_key = std::fs::read_to_string(key.with_extension("pub")).expect("ssh-keygen wrote it");
        let spec = workers.map(|workers| service(public_key.trim(), workers));

        let guests = Guests::default();
        let usual_image = Arc::new(AtomicU32::new(0));
        let hypervisor = Hypervisor {
            guests: guests.clone(),
            usual_image: Arc::clone(&usual_image),
            disks: scratch.path().to_owned(),
            logs: logs.clone(),
        };
        let ((stop, stopped), (tell, told)) = (oneshot::channel(), mpsc::channel());
        let host = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
            runtime.block_on(async {
                let endpoint = format!("http://{}:{GATE_PORT}", network::GATE);
                let settings = Settings { endpoint, shutdown_timeout: PATIENCE, ..Settings::default() };
                let (emulator, commands) = Emulator::new(settings);
                let gate = tokio::net::TcpListener::bind((network::GATE, GATE_PORT)).await.expect("a new network");
                tokio::spawn(axum::serve(gate, emulator.gate_router()).into_future());
                let front_end = FrontEnd::new(emulator.clone(), inventory);
                let flow = tokio::net::TcpListener::bind((network::GATE, FLOW_PORT)).await.expect("a new network");
                tokio::spawn(axum::serve(flow, front_end.flow_router()).into_future());
                let oned = tokio::net::TcpListener::bind((network::GATE, ONED_PORT)).await.expect("a new network");
                tokio::spawn(axum::serve(oned, front_end.rpc_router()).into_future());
                let service = spec.map_or(ServiceId(0), |spec| emulator.instantiate(spec).expect("a valid service"));
                tell.send((emulator.clone(), front_end, service)).expect("the caller waits");
                tokio::select! { () = hypervisor.serve(&emulator, commands) => {}, _ = stopped => {} }
            });
        });
        let (emulator, front_end, service) = told.recv().expect("the emulator starts");
        Self { emulator, front_end, service, logs, guests, usual_image, host: Some((stop, host)), scratch, _dnsmasq }
    }

    /// Serves the Debian packages that `prepare-image-build` has fetched, until the test ends.
    pub fn serve_mirror(&self) {
        let folder = built("image/mirror", "test-image-build");
        let file = move |axum::extract::Path(path): axum::extract::Path<String>| {
            std::future::ready(std::fs::read(folder.join(path)).map_err(|_| axum::http::StatusCode::NOT_FOUND))
        };
        let router = axum::Router::new().route("/{*path}", axum::routing::get(file));
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime").block_on(async {
                let listener = tokio::net::TcpListener::bind(MIRROR.trim_start_matches("http://")).await;
                axum::serve(listener.expect("a new network"), router).await
            })
        });
    }

    /// The package's `oneburst` as on a workstation, with that file.
    pub fn command(&self, words: &str, cluster_file: &str) -> Command {
        let dir = self.scratch.path();
        if !dir.join("deb").exists() {
            let package = built("deb/oneburst.deb", "deb");
            program::run(Command::new("dpkg-deb").arg("--extract").arg(package).arg(dir.join("deb")));
        }
        std::fs::write(dir.join("cluster.toml"), cluster_file).expect("room for a file");
        let mut command = Command::new(dir.join("deb/usr/bin/oneburst"));
        command.current_dir(dir).args(words.split(' ')).arg("cluster.toml").env_clear().env("ONE_AUTH", "auth");
        command.env("ONE_XMLRPC", format!("http://{}:{ONED_PORT}/RPC2", network::GATE));
        command.env("ONEFLOW_URL", format!("http://{}:{FLOW_PORT}", network::GATE));
        command
    }

    /// Runs such a command. All that it has printed is an error if it has failed.
    pub fn workstation(&self, words: &str, cluster_file: &str) -> Result<String, String> {
        let output = self.command(words, cluster_file).output().expect("it runs");
        let said = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
        println!("$ oneburst {words}\n{said}");
        if output.status.success() { Ok(said) } else { Err(said) }
    }

    /// For the VMs of the service, whose templates name no image.
    pub fn boot_new_vms_from(&self, image: u32) {
        self.usual_image.store(image, Ordering::Relaxed);
    }

    pub fn file_of(&self, image: u32) -> PathBuf {
        image_file(self.scratch.path(), image)
    }

    /// The VMs of a role whose guest runs, oldest first.
    pub fn running(&self, role: &str) -> Vec<VmInfo> {
        assert!(self.host.as_ref().is_some_and(|(_, host)| !host.is_finished()), "the hypervisor has failed");
        let guests = self.guests.lock();
        self.emulator.vms().into_iter().filter(|vm| vm.role == role && guests.contains_key(&vm.id)).collect()
    }

    pub fn controller(&self) -> VmInfo {
        wait_for("the controller's VM", || self.running("controller").pop().ok_or_else(|| "none".to_owned()))
    }

    /// Does what `oneflow scale` does, as soon as the service allows it.
    pub fn scale(&self, workers: u32) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        let scale = || runtime.block_on(self.emulator.scale(self.service, "worker", workers));
        wait_for("OneFlow to take a scale", || scale().map_err(|refusal| refusal.to_string()));
    }

    /// Logs in as root with the context's key, once that is possible.
    pub fn login(&self, vm: &VmInfo) -> Login {
        Login::open(vm.address, &self.scratch.path().join("key"))
    }

    /// What the VM was booted with.
    pub fn spec(&self, vm: VmId) -> VmSpec {
        self.with_guest(vm, |guest| guest.spec.clone())
    }

    pub fn powered_on(&self, vm: VmId) -> Instant {
        self.with_guest(vm, |guest| guest.powered_on)
    }

    /// The host CPU time that the guest has used since it was powered on.
    pub fn cpu_time(&self, vm: VmId) -> Duration {
        self.with_guest(vm, |guest| guest.cpu_time())
    }

    pub fn wait_for_boot_after(&self, vm: VmId, earlier: Instant) {
        let has_booted = || self.guests.lock().get(&vm).is_some_and(|guest| guest.powered_on > earlier);
        wait_for(&format!("VM {vm} to boot again"), || has_booted().then_some(()).ok_or_else(|| "no boot".to_owned()));
    }

    /// Kills the VM's QEMU behind OpenNebula's back.
    pub fn kill(&self, vm: VmId) {
        self.with_guest(vm, Guest::kill);
    }

    /// While a VM is not connected every packet to or from it is lost, and OpenNebula sees nothing of that.
    pub fn set_connected(&self, vm: VmId, is_connected: bool) {
        network::set_connected(vm, is_connected);
    }

    fn with_guest<T>(&self, vm: VmId, act: impl FnOnce(&mut Guest) -> T) -> T {
        act(self.guests.lock().get_mut(&vm).unwrap_or_else(|| panic!("VM {vm} does not run")))
    }

    /// Saves the journal and the daemons' logs of every guest that answers, in a folder of `logs`.
    pub fn save_journals(&self, folder: &str) {
        let folder = self.logs.join(folder);
        std::fs::create_dir_all(&folder).expect("a folder for logs");
        let script = "journalctl --no-pager -o short-monotonic; tail -n 200 /var/log/oneburst/*.log";
        for vm in ["controller", "login", "worker"].into_iter().flat_map(|role| self.running(role)) {
            let login = Login::try_open(vm.address, &self.scratch.path().join("key"));
            let journal = login.map_or_else(|refusal| refusal, |login| login.attempt(script).stdout);
            std::fs::write(folder.join(format!("{}-{}.journal", vm.role, vm.id)), journal).expect("room for logs");
        }
    }
}

impl Drop for Cloud {
    fn drop(&mut self) {
        if let Some((stop, host)) = self.host.take() {
            drop(stop);
            // Its panic has been printed.
            host.join().ok();
        }
        self.guests.lock().clear();
    }
}

/// Saves the journals if the test fails.
pub struct Watched(pub Cloud);

impl Drop for Watched {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.save_journals("failure");
        }
    }
}

/// As in OneSlurm's templates, no context names its role, so each VM has to ask OneGate.
fn service(public_key: &str, workers: u32) -> ServiceSpec {
    let role = |name, cardinality| {
        let mut role = RoleSpec::new(name, cardinality);
        role.size = Size { cpus: 1, memory_mib: 1024, gpus: 0 };
        role.cooldown = Duration::ZERO;
        role.context.insert("SSH_PUBLIC_KEY".to_owned(), public_key.to_owned());
        role
    };
    let mut pool = role("worker", workers);
    pool.parents.push("controller".to_owned());
    pool.context.insert("ETH0_DNS".to_owned(), network::GATE.to_string());
    let mut controller = role("controller", 1);
    // As on a network that gives addresses by DHCP.
    controller.context.extend(["ETH0_IP", "ETH0_MASK"].map(|name| (name.to_owned(), String::new())));
    let file = ClusterFile::parse(CLUSTER_FILE).expect("a valid cluster file");
    let (variable, encoded) = file.context_variable();
    controller.context.insert(variable.to_owned(), encoded);
    let mut service = ServiceSpec::new("one", vec![controller, pool]);
    service.inputs.insert("ONEAPP_LDAP_BIND_PASSWORD".to_owned(), PASSWORD.to_owned());
    service
}

struct Hypervisor {
    guests: Guests,
    usual_image: Arc<AtomicU32>,
    disks: PathBuf,
    logs: PathBuf,
}

impl Hypervisor {
    async fn serve(&self, emulator: &Emulator, mut commands: UnboundedReceiver<HostCommand>) {
        loop {
            let command = tokio::time::timeout(Duration::from_millis(100), commands.recv()).await;
            let mut guests = self.guests.lock();
            let mut stopped: Vec<_> = guests.iter_mut().filter_map(|(id, it)| it.has_ended().then_some(*id)).collect();
            match command.ok().flatten() {
                Some(HostCommand::Boot(spec)) => {
                    let id = spec.id;
                    let image = spec.disks.first().map_or(self.usual_image.load(Ordering::Relaxed), |disk| disk.image);
                    guests.insert(id, Guest::boot(spec, image, &self.disks, &self.logs));
                    emulator.report(id, HostEvent::Running);
                }
                Some(HostCommand::Suspend(id)) => {
                    guests.get_mut(&id).into_iter().for_each(|guest| guest.save(&self.disks));
                    stopped.push(id);
                }
                Some(HostCommand::Shutdown(id)) => match guests.get_mut(&id) {
                    Some(guest) => guest.press_power_button(),
                    None => stopped.push(id),
                },
                Some(HostCommand::Destroy(id)) => stopped.push(id),
                Some(HostCommand::Reconfigure(spec)) => {
                    guests.get_mut(&spec.id).into_iter().for_each(|it| it.change_context(&spec, &self.disks))
                }
                None => {}
            }
            stopped.sort();
            stopped.dedup();
            for id in stopped {
                guests.remove(&id).into_iter().for_each(Guest::remove);
                emulator.report(id, HostEvent::Stopped);
            }
        }
    }
}
