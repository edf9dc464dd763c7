//! An emulator of OneGate, OneFlow and as much of oned as they need, with the real servers' faults.
//!
//! It runs no guests. It sends [`HostCommand`]s to whoever plays the hypervisor, who answers with [`HostEvent`]s.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use oneburst_onegate::ServiceState;
//! use oneburst_emulator::{Emulator, HostCommand, HostEvent, RoleSpec, ServiceSpec, Settings};
//!
//! let (emulator, mut commands) = Emulator::new(Settings::default());
//! let service = emulator.instantiate(ServiceSpec::new("one", vec![RoleSpec::new("controller", 1)]))?;
//! let Some(HostCommand::Boot(vm)) = commands.recv().await else { panic!("the first command is a boot") };
//! emulator.report(vm.id, HostEvent::Running);
//! emulator.set_attribute(vm.id, "READY", "YES")?;
//! assert_eq!(emulator.service(service)?.state, ServiceState::Running);
//! # Ok(()) }
//! ```

mod action;
mod admin;
mod fault;
mod front_end;
mod gate;
mod host;
mod info;
mod journal;
mod model;
mod refusal;
mod spec;
mod storage;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::{
    sync::{mpsc, watch},
    time::{Instant, timeout_at},
};

pub use self::{
    action::VmAction,
    fault::{Fault, FaultScope, UnknownFault},
    front_end::{Account, FrontEnd, Image, Inventory, Network, Rejection},
    gate::gate_response,
    host::{Disk, HostCommand, HostEvent, VmSpec},
    info::{NodeInfo, RoleInfo, ServiceInfo, VmInfo},
    journal::{Journal, JournalEntry},
    refusal::Refusal,
    spec::{RoleSpec, ServiceSpec, Settings, Size},
    storage::{Datastore, DatastoreKind, MemoryStorage, Storage, Volume},
};
use oneburst_model::VmId;

use model::Model;

/// A handle on one emulated OpenNebula. Clones share it.
#[derive(Clone)]
pub struct Emulator(Arc<Shared>);

struct Shared {
    model: Mutex<Model>,
    journal: Mutex<Journal>,
    started: Instant,
    /// Ticks when the model or the journal may have changed.
    changes: watch::Sender<()>,
}

impl Emulator {
    /// An empty cloud, and the commands for its host. OneFlow's timers run on the current Tokio runtime.
    pub fn new(settings: Settings) -> (Self, mpsc::UnboundedReceiver<HostCommand>) {
        let (host, commands) = mpsc::unbounded_channel();
        let (changes, changed) = watch::channel(());
        let started = Instant::now();
        let model = Mutex::new(Model::new(settings, host, started));
        let shared = Arc::new(Shared { model, journal: Mutex::default(), started, changes });
        tokio::spawn(keep_time(Arc::downgrade(&shared), changed));
        (Self(shared), commands)
    }

    /// OneGate's HTTP interface.
    pub fn gate_router(&self) -> axum::Router {
        gate::router(self.clone())
    }

    /// Tells what became of a guest. An event that comes too late to matter is dropped.
    pub fn report(&self, id: VmId, event: HostEvent) {
        self.change(|model| model.oned.report(id, event));
    }

    /// Returns once `condition` holds. It is tested again after every change.
    pub async fn wait_until(&self, mut condition: impl FnMut(&Self) -> bool) {
        let mut changes = self.0.changes.subscribe();
        while !condition(self) {
            // `self` keeps the sender alive.
            let _ = changes.changed().await;
        }
    }

    fn read<T>(&self, look: impl FnOnce(&Model) -> T) -> T {
        look(&lock(&self.0.model))
    }

    fn change<T>(&self, edit: impl FnOnce(&mut Model) -> T) -> T {
        let mut model = lock(&self.0.model);
        model.advance(Instant::now());
        let result = edit(&mut model);
        model.settle();
        self.0.changes.send_replace(());
        result
    }
}

/// Fires the model's timers until the last handle is dropped.
async fn keep_time(shared: Weak<Shared>, mut changed: watch::Receiver<()>) {
    while let Some(deadline) = shared.upgrade().map(|shared| lock(&shared.model).next_deadline()) {
        if timeout_at(deadline, changed.changed()).await.is_err()
            && let Some(shared) = shared.upgrade()
        {
            Emulator(shared).change(|_| ());
        }
    }
}

/// A panic in one request should fail that request, not every later one.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
