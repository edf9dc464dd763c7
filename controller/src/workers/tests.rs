//! The listener over real TLS, on the loopback, with a client that stands for a worker.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::{SinkExt, StreamExt};
use oneburst_appliance::guest::record::UsersAndMounts;
use oneburst_emulator::{Emulator, HostCommand, HostEvent, RoleSpec, ServiceSpec};
use oneburst_model::{CONTROLLER_HOST, ServiceId, VmId};
use oneburst_onegate::Client;
use oneburst_planner::Queue;
use oneburst_protocol::{Assignment, MAX_REPORT_BYTES, PATH, Report, Role, VM_HEADER, WorkerState};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{ClientRequestBuilder, Error, Message};

use super::table::tests::{cluster, listing};
use super::{Authority, Credentials, FirewallPolicy, HostsFile, Workers};

const SERVICE: ServiceId = ServiceId(9);
const TIMEOUT: Duration = Duration::from_secs(60);

type Socket = WebSocketStream<TlsStream<TcpStream>>;

struct Controller {
    workers: Workers,
    authority: Arc<Authority>,
    address: SocketAddrV4,
    services: watch::Sender<Option<UsersAndMounts>>,
    _dir: TempDir,
}

impl Controller {
    async fn start(credentials: Credentials, service: ServiceId, vms: &[u32]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let authority = Arc::new(Authority::in_folder(dir.path()).unwrap());
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap().local_addr().unwrap().port();
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
        let workers =
            Workers::listen(address, dir.path(), HostsFile::default(), Arc::clone(&authority), credentials).unwrap();
        let services = watch::Sender::new(Some(UsersAndMounts::default()));
        workers.follow_services(services.subscribe());
        workers.shared.change(|table, _| table.set_policy(&FirewallPolicy::default()));
        workers.publish(cluster("first key"));
        workers.follow_slurm(&Queue::default());
        workers.follow_cloud(&listing(service, vms));
        until(|| workers.is_listening()).await;
        Self { workers, authority, address, services, _dir: dir }
    }

    /// An error is the refusal's status and text.
    async fn connect(&self, vm: VmId, token: &str) -> Result<Socket, String> {
        let stream = handshake(self.address, &self.authority).await.unwrap();
        let request = ClientRequestBuilder::new(format!("wss://{CONTROLLER_HOST}{PATH}").parse().unwrap())
            .with_header(VM_HEADER, vm.to_string())
            .with_header("Authorization", format!("Bearer {token}"));
        match tokio_tungstenite::client_async(request, stream).await {
            Ok((socket, _)) => Ok(socket),
            Err(Error::Http(refusal)) => {
                let text = String::from_utf8_lossy(refusal.body().as_deref().unwrap_or_default());
                Err(format!("{} {text}", refusal.status().as_u16()))
            }
            Err(error) => panic!("{error}"),
        }
    }

    /// Connects with the VM's join token, and reports.
    async fn join(&self, vm: VmId) -> Socket {
        let mut socket = self.connect(vm, &self.authority.join_token(vm)).await.unwrap();
        send(&mut socket, &Report::default()).await;
        socket
    }
}

async fn handshake(address: SocketAddrV4, trusted: &Authority) -> std::io::Result<TlsStream<TcpStream>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(URL_SAFE_NO_PAD.decode(trusted.certificate()).unwrap().into()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let stream = TcpStream::connect(address).await?;
    TlsConnector::from(Arc::new(config)).connect(CONTROLLER_HOST.try_into().unwrap(), stream).await
}

async fn send(socket: &mut Socket, report: &Report) {
    socket.send(Message::text(serde_json::to_string(report).unwrap())).await.unwrap();
}

/// Acknowledges assignments as a running worker until one is `wanted`. An error is why the connection has ended.
async fn receive(socket: &mut Socket, wanted: impl Fn(&Assignment) -> bool) -> Result<Assignment, String> {
    loop {
        let assignment: Assignment = match timeout(TIMEOUT, socket.next()).await.expect("nothing came") {
            Some(Ok(Message::Text(json))) => serde_json::from_str(&json).unwrap(),
            other => return Err(format!("{other:?}")),
        };
        let generation = assignment.generation;
        let report = Report { generation, state: WorkerState::Running, is_healthy: true, ..Report::default() };
        // If the controller has hung up meanwhile, the next read says so.
        socket.send(Message::text(serde_json::to_string(&report).unwrap())).await.ok();
        if wanted(&assignment) {
            return Ok(assignment);
        }
    }
}

async fn until(holds: impl Fn() -> bool) {
    let waiting = async {
        while !holds() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(TIMEOUT, waiting).await.expect("the condition never held");
}

#[tokio::test]
async fn a_worker_gets_everything_at_first_and_then_only_what_has_changed() {
    let controller = Controller::start(Credentials::JoinTokens, SERVICE, &[1]).await;
    let mut socket = controller.join(VmId(1)).await;
    let first = receive(&mut socket, |_| true).await.unwrap();
    assert_eq!((first.generation, first.name.as_str(), first.register), (1, "worker-1", true));
    assert!(first.services.is_some() && first.settings.is_some_and(|settings| settings.munge_key == "first key"));

    controller.workers.publish(cluster("first key"));
    controller.workers.set_exports([(VmId(1), Ipv4Addr::LOCALHOST)].into());
    let exported = receive(&mut socket, |assignment| assignment.may_mount_home).await.unwrap();
    assert!(exported.settings.is_none() && exported.services.is_none() && !exported.register);

    let infiniband = Some("10.9.0.0/24".parse().unwrap());
    controller.services.send_replace(Some(UsersAndMounts { infiniband, ..UsersAndMounts::default() }));
    let changed = receive(&mut socket, |assignment| assignment.services.is_some()).await.unwrap();
    assert!(changed.settings.is_none() && changed.services.unwrap().infiniband == infiniband);
}

#[tokio::test]
async fn a_parked_vm_is_sent_no_key_until_it_is_woken() {
    let controller = Controller::start(Credentials::JoinTokens, SERVICE, &[1]).await;
    let mut parked = listing(SERVICE, &[1]);
    parked.roles.values_mut().for_each(|role| role.parked = [VmId(1)].into());
    controller.workers.follow_cloud(&parked);
    let mut socket = controller.join(VmId(1)).await;
    let first = receive(&mut socket, |_| true).await.unwrap();
    assert!(first.role == Role::Parked && first.settings.is_none() && first.services.is_none());

    controller.workers.follow_cloud(&listing(SERVICE, &[1]));
    let woken = receive(&mut controller.join(VmId(1)).await, |_| true).await.unwrap();
    assert!(woken.role == Role::Compute && woken.settings.is_some() && woken.services.is_some());
}

#[tokio::test]
async fn a_worker_that_stops_its_heartbeat_without_closing_wakes_the_loop() {
    let controller = Controller::start(Credentials::JoinTokens, SERVICE, &[1]).await;
    let _socket = controller.join(VmId(1)).await;
    while !controller.workers.take_news().cloud {
        timeout(TIMEOUT, controller.workers.changed()).await.unwrap();
    }
    let report = &controller.workers.reports().unwrap().vms[&VmId(1)];
    assert!(report.silent_since.unwrap().since(report.state_since) < oneburst_protocol::CONNECTION_TIMEOUT);
}

#[tokio::test]
async fn a_join_token_is_good_for_its_own_vm_and_only_while_that_is_listed() {
    let controller = Controller::start(Credentials::JoinTokens, SERVICE, &[1, 2]).await;
    let token = controller.authority.join_token(VmId(1));
    assert!(controller.connect(VmId(2), &token).await.unwrap_err().starts_with("401"));

    let mut socket = controller.join(VmId(1)).await;
    receive(&mut socket, |_| true).await.unwrap();
    controller.workers.follow_cloud(&listing(SERVICE, &[2]));
    assert!(receive(&mut socket, |_| false).await.is_err());
    assert!(controller.connect(VmId(1), &token).await.unwrap_err().starts_with("401"));
    assert!(controller.workers.reports().unwrap().vms.is_empty());
}

#[tokio::test]
async fn a_controller_with_another_authority_is_not_trusted() {
    let controller = Controller::start(Credentials::JoinTokens, SERVICE, &[]).await;
    let other = Authority::in_folder(tempfile::tempdir().unwrap().path()).unwrap();
    assert!(handshake(controller.address, &other).await.unwrap_err().to_string().contains("certificate"));
}

#[tokio::test]
async fn a_report_that_is_garbled_or_too_large_ends_the_connection_and_is_not_taken() {
    let controller = Controller::start(Credentials::JoinTokens, SERVICE, &[1]).await;
    let too_long = Report { problem: Some("x".repeat(MAX_REPORT_BYTES)), ..Report::default() };
    let too_many = Report { addresses: (0..40).map(|host| [10, 0, 0, host].into()).collect(), ..Report::default() };
    let [too_long, too_many] = [too_long, too_many].map(|report| serde_json::to_string(&report).unwrap());
    for text in [r#"{"name":"a b\n"}"#, "[1", &too_long, &too_many] {
        let mut socket = controller.connect(VmId(1), &controller.authority.join_token(VmId(1))).await.unwrap();
        // The controller may hang up before all of a long one is written.
        socket.send(Message::text(text)).await.ok();
        assert!(receive(&mut socket, |_| true).await.is_err());
    }
    assert!(controller.workers.reports().unwrap().vms.is_empty());
}

#[tokio::test]
async fn with_oneflow_a_vm_is_known_by_its_onegate_token_before_any_listing_has_it() {
    let gate_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let endpoint = format!("http://{}", gate_listener.local_addr().unwrap());
    let (emulator, mut commands) = Emulator::new(oneburst_emulator::Settings { endpoint, ..Default::default() });
    tokio::spawn(axum::serve(gate_listener, emulator.gate_router()).into_future());
    let mut vms = Vec::new();
    for name in ["own", "other"] {
        let roles = vec![RoleSpec::new("controller", 1), RoleSpec::new("worker", 1)];
        emulator.instantiate(ServiceSpec::new(name, roles)).unwrap();
        for _ in 0..2 {
            let Some(HostCommand::Boot(vm)) = commands.recv().await else { panic!("the first commands are boots") };
            emulator.report(vm.id, HostEvent::Running);
            emulator.set_attribute(vm.id, "READY", "YES").unwrap();
            vms.push(vm);
        }
    }
    let token = |index: usize| vms[index].token.clone().unwrap();
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("token.txt"), token(0)).unwrap();
    let gate = Client::from_context(&vms[0].context, dir.path()).unwrap();
    let service = gate.service().await.unwrap().id;
    let controller = Controller::start(Credentials::OneGate(gate), service, &[]).await;

    let [own_controller, worker, _, other_worker] = [0, 1, 2, 3].map(|index| vms[index].id);
    for (vm, token) in [(worker, token(0)), (own_controller, token(0)), (other_worker, token(3))] {
        assert!(controller.connect(vm, &token).await.unwrap_err().starts_with("401"), "VM {vm}");
    }
    let mut socket = controller.connect(worker, &token(1)).await.unwrap();
    send(&mut socket, &Report::default()).await;
    let tag = receive(&mut socket, |_| true).await.unwrap().tag;
    assert_eq!((tag.service, tag.vm, tag.pool.as_str()), (service, worker, "worker"));
    assert!(controller.workers.take_news().cloud);
    assert!(controller.connect(worker, &token(0)).await.unwrap_err().starts_with("401"));
}
