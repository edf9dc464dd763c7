//! Opens the connection: TCP to whichever of the controller's addresses works, then TLS, then the WebSocket.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::TryFutureExt;
use futures_util::future::select_ok;
use oneburst_appliance::Error;
use oneburst_appliance::host::{self, Interface};
use oneburst_model::{CONTROLLER_HOST, printable};
use oneburst_protocol::{CHECK_PATH, CONNECTION_TIMEOUT, MAX_ASSIGNMENT_BYTES, PATH, VM_HEADER};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::tungstenite::http::{Response, StatusCode, header};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, ClientRequestBuilder};
use tokio_tungstenite::{WebSocketStream, client_async_with_config};

use super::bootstrap::Endpoint;
use super::succession::Succession;
use crate::obstacle::Obstacle;
use crate::shared::Route;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Enough for a second SYN. A standby that has just taken over is found only at the next try.
const PRIMARY_TIMEOUT: Duration = Duration::from_millis(1500);
/// The library clears its whole buffer for each read, and nearly every frame is a pong.
const READ_BUFFER_BYTES: usize = 4 << 10;

pub type Socket = WebSocketStream<TlsStream<TcpStream>>;

/// `in_use` is the controller's address that slurmd and the mounts have. It is kept for as long as it works, since another
/// would restart the one and remount the others.
pub async fn open(endpoint: &Endpoint, in_use: Option<Ipv4Addr>) -> Result<(Socket, Route), Obstacle> {
    let (mut stream, mut route) = connect_to_any(endpoint).await?;
    if let Some(address) = in_use.filter(|address| *address != route.controller && endpoint.addresses.contains(address))
        && Succession::load().is_none()
        && let Ok(kept) = connect(SocketAddrV4::new(address, endpoint.port)).await
    {
        (stream, route) = kept;
    }
    match request(endpoint, stream, PATH).await {
        Ok(socket) => Ok((socket, route)),
        Err(error) => Err(explain(endpoint, route, error)),
    }
}

/// Opens a WebSocket to another of the controller's routes, beside the agent's own connection.
pub async fn open_route(endpoint: &Endpoint, path: &str) -> Result<Socket, Obstacle> {
    let (stream, route) = connect_to_any(endpoint).await?;
    request(endpoint, stream, path).await.map_err(|error| explain(endpoint, route, error))
}

/// Asks whether the controller would accept this VM, without displacing the agent's connection. Returns the
/// controller's time too.
pub async fn check(endpoint: &Endpoint) -> Result<(Route, Option<SystemTime>), Obstacle> {
    let (stream, route) = connect_to_any(endpoint).await?;
    match request(endpoint, stream, CHECK_PATH).await {
        Err(tungstenite::Error::Http(response)) if response.status().is_success() => Ok((route, date_of(&response))),
        Err(error) => Err(explain(endpoint, route, error)),
        Ok(_) => Ok((route, None)),
    }
}

fn date_of<T>(response: &Response<T>) -> Option<SystemTime> {
    httpdate::parse_http_date(response.headers().get(header::DATE)?.to_str().ok()?).ok()
}

async fn request(endpoint: &Endpoint, stream: TcpStream, path: &str) -> tungstenite::Result<Socket> {
    let uri = format!("wss://{CONTROLLER_HOST}{path}").parse().expect("a host name and a path make a URI");
    let request = ClientRequestBuilder::new(uri)
        .with_header(VM_HEADER, endpoint.vm.to_string())
        .with_header(header::AUTHORIZATION.as_str(), format!("Bearer {}", endpoint.token));
    let limits = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_message_size(Some(MAX_ASSIGNMENT_BYTES))
        .max_frame_size(Some(MAX_ASSIGNMENT_BYTES));
    let handshakes = async {
        stream.set_nodelay(true)?;
        let connector = TlsConnector::from(Arc::new(trusting_only(&endpoint.authority)?));
        let stream = connector.connect(CONTROLLER_HOST.try_into().expect("it is a host name"), stream).await?;
        let (socket, _response) = client_async_with_config(request, stream, Some(limits)).await?;
        Ok(socket)
    };
    timeout(CONNECTION_TIMEOUT, handshakes).await.map_err(std::io::Error::from)?
}

fn trusting_only(authority: &str) -> std::io::Result<ClientConfig> {
    let garbled = || std::io::Error::other("the certificate of the cluster's authority is garbled");
    let certificate = URL_SAFE_NO_PAD.decode(authority).map_err(|_| garbled())?;
    let mut roots = RootCertStore::empty();
    roots.add(certificate.into()).map_err(|_| garbled())?;
    // The cheapest key exchange: the controller pays for one with each of hundreds of VMs that boot together.
    let provider = CryptoProvider { kx_groups: vec![aws_lc_rs::kx_group::X25519], ..aws_lc_rs::default_provider() };
    let builder =
        ClientConfig::builder_with_provider(provider.into()).with_protocol_versions(&[&rustls::version::TLS13]);
    Ok(builder.map_err(std::io::Error::other)?.with_root_certificates(roots).with_no_client_auth())
}

pub fn explain(endpoint: &Endpoint, route: Route, error: tungstenite::Error) -> Obstacle {
    let tungstenite::Error::Http(response) = error else {
        let address = SocketAddrV4::new(route.controller, endpoint.port);
        return Obstacle::Unreachable { address, cause: printable(&error.to_string()) };
    };
    let reason = match response.body().as_deref() {
        Some(body) if !body.is_empty() => printable(&String::from_utf8_lossy(body)),
        _ => response.status().to_string(),
    };
    if response.status() == StatusCode::SERVICE_UNAVAILABLE {
        Obstacle::NotAdmittedYet(reason)
    } else {
        Obstacle::Refused(reason)
    }
}

/// Tries all the addresses at once, and takes the most preferred one that works.
async fn connect_to_any(endpoint: &Endpoint) -> Result<(TcpStream, Route), Obstacle> {
    if let Some(succession) = Succession::load() {
        return connect_to_the_primary(endpoint, succession).await;
    }
    let addresses = shared_networks_first(&host::interfaces()?, &endpoint.addresses);
    let socket_addresses = addresses.into_iter().map(|address| SocketAddrV4::new(address, endpoint.port));
    let attempts: Vec<_> = socket_addresses.map(|address| (address, tokio::spawn(connect(address)))).collect();
    let mut first_failure = None;
    for (address, attempt) in attempts {
        match attempt.await.map_err(std::io::Error::from).flatten() {
            Ok(connected) => return Ok(connected),
            Err(error) => {
                first_failure = first_failure.or(Some(Obstacle::Unreachable { address, cause: error.to_string() }))
            }
        }
    }
    Err(first_failure.unwrap_or_else(|| Error::Unfit("the controller has published no address".to_owned()).into()))
}

/// Takes whichever controller answers first, since only a primary listens. The dead one's silence must not hold this up.
async fn connect_to_the_primary(endpoint: &Endpoint, succession: Succession) -> Result<(TcpStream, Route), Obstacle> {
    let addresses: BTreeSet<_> = succession.addresses().chain(endpoint.addresses.iter().copied()).collect();
    let attempts = addresses.into_iter().map(|address| {
        let address = SocketAddrV4::new(address, endpoint.port);
        let attempt =
            async move { timeout(PRIMARY_TIMEOUT, connect(address)).await.map_err(std::io::Error::from).flatten() };
        Box::pin(attempt.map_err(move |error| Obstacle::Unreachable { address, cause: error.to_string() }))
    });
    select_ok(attempts).await.map(|(connected, _)| connected)
}

pub async fn connect(address: SocketAddrV4) -> std::io::Result<(TcpStream, Route)> {
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    match stream.local_addr()? {
        SocketAddr::V4(own) => Ok((stream, Route { own_address: *own.ip(), controller: *address.ip() })),
        SocketAddr::V6(_) => Err(std::io::ErrorKind::AddrNotAvailable.into()),
    }
}

fn shared_networks_first(own: &[Interface], controller: &[Ipv4Addr]) -> Vec<Ipv4Addr> {
    let mut addresses = controller.to_vec();
    addresses.sort_by_key(|address| !own.iter().any(|interface| interface.reaches(*address)));
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_with_a_public_address_is_tried_on_the_shared_network_first() {
        let own = Interface { address: [10, 0, 0, 7].into(), mask: [255, 255, 255, 0].into(), mac: None };
        let (public, private) = ([198, 51, 100, 2].into(), [10, 0, 0, 2].into());
        assert_eq!(shared_networks_first(&[own], &[public, private]), [private, public]);
    }
}
