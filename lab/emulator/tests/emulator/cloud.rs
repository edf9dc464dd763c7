//! An emulator with a host that does as it is told, and a way to ask OneGate without a socket.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use oneburst_emulator::{Emulator, HostCommand, HostEvent, RoleSpec, ServiceSpec, Settings, VmSpec};
use oneburst_model::{ServiceId, VmId, VmState};
use oneburst_onegate::ServiceState;
use serde_json::Value as Json;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

/// Longer than any of OneFlow's timers. Under a paused clock it passes at once.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Cloud {
    pub emulator: Emulator,
    pub service: ServiceId,
    router: Router,
    /// How each VM was last booted.
    booted: Arc<Mutex<BTreeMap<VmId, VmSpec>>>,
}

/// A controller, and after it `workers` workers with no cooldown.
pub fn cluster(workers: u32) -> ServiceSpec {
    let worker =
        RoleSpec { parents: vec!["controller".into()], cooldown: Duration::ZERO, ..RoleSpec::new("worker", workers) };
    ServiceSpec::new("one", vec![RoleSpec::new("controller", 1), worker])
}

impl Cloud {
    /// A cloud with no service yet, whose host takes `latency` over each command.
    pub fn empty(settings: Settings, latency: Duration) -> Self {
        let service = settings.first_service_id;
        let (emulator, mut commands) = Emulator::new(settings);
        let cloud = Self { router: emulator.gate_router(), emulator, service, booted: Arc::default() };
        let host = cloud.clone();
        tokio::spawn(async move {
            while let Some(command) = commands.recv().await {
                let (id, event) = match command {
                    HostCommand::Boot(vm) => {
                        let id = vm.id;
                        host.booted.lock().unwrap().insert(id, vm);
                        (id, HostEvent::Running)
                    }
                    HostCommand::Shutdown(id) | HostCommand::Suspend(id) | HostCommand::Destroy(id) => {
                        (id, HostEvent::Stopped)
                    }
                    HostCommand::Reconfigure(_) => continue,
                };
                let emulator = host.emulator.clone();
                tokio::spawn(async move {
                    sleep(latency).await;
                    emulator.report(id, event);
                });
            }
        });
        cloud
    }

    /// A cloud in which `spec` is deployed and RUNNING.
    pub async fn running(settings: Settings, spec: ServiceSpec) -> Self {
        let cloud = Self::empty(settings, Duration::from_millis(10));
        cloud.emulator.instantiate(spec).unwrap();
        cloud.bring_up().await;
        cloud
    }

    /// Reports READY for each VM once it runs, until all do and the service is RUNNING.
    pub async fn bring_up(&self) {
        let silent = |emulator: &Emulator| {
            emulator.vms().into_iter().find(|vm| vm.state == VmState::Running && !vm.attributes.contains_key("READY"))
        };
        loop {
            self.until(|emulator| silent(emulator).is_some() || self.state() == ServiceState::Running).await;
            let Some(vm) = silent(&self.emulator) else { return };
            self.emulator.set_attribute(vm.id, "READY", "YES").unwrap();
        }
    }

    pub async fn until(&self, condition: impl FnMut(&Emulator) -> bool) {
        let waited = timeout(PATIENCE, self.emulator.wait_until(condition)).await;
        assert!(waited.is_ok(), "stuck at {:?} with {:?}", self.emulator.service(self.service), self.emulator.vms());
    }

    pub async fn until_vm(&self, id: VmId, state: VmState) {
        self.until(|emulator| emulator.vm(id).is_ok_and(|vm| vm.state == state)).await;
    }

    pub async fn until_service(&self, state: ServiceState) {
        self.until(|_| self.state() == state).await;
    }

    pub fn state(&self) -> ServiceState {
        self.emulator.service(self.service).unwrap().state
    }

    /// The VMs that OneFlow lists in a role.
    pub fn members(&self, role: &str) -> Vec<VmId> {
        self.emulator.service(self.service).unwrap().role(role).unwrap().nodes.iter().map(|node| node.id).collect()
    }

    pub fn booted(&self, id: VmId) -> VmSpec {
        self.booted.lock().unwrap().get(&id).unwrap_or_else(|| panic!("VM {id} was never booted")).clone()
    }

    /// The status, and the body as JSON or else as a string.
    pub async fn send(&self, request: Request<Body>) -> (u16, Json) {
        let response = self.router.clone().oneshot(request).await.unwrap();
        let status = response.status().as_u16();
        let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
        (status, serde_json::from_slice(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into()))
    }

    /// A request from a VM, as in `ask(id, "GET /service", "")`.
    pub async fn ask(&self, caller: VmId, line: &str, body: &str) -> (u16, Json) {
        let (method, path) = line.split_once(' ').unwrap();
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("X-ONEGATE-VMID", caller.0)
            .header("X-ONEGATE-TOKEN", self.booted(caller).token.unwrap())
            .header("Content-Type", "application/json");
        self.send(request.body(body.to_owned().into()).unwrap()).await
    }
}
