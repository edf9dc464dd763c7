//! The OneGate client.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use std::{fmt, io};

use backon::{ExponentialBuilder, Retryable};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_model::VmId;
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use reqwest::{Certificate, Method, RequestBuilder, Url, redirect};
use serde_json::{Value as Json, json};

use crate::error::{Kind, Purpose, excerpt};
use crate::{Context, ContextError, Error, Result, Service, Value, Vm, read_at_most, reply, value};

/// The extended view takes 2.6 KB a VM, and more with large contexts.
const REPLY_LIMIT: usize = 64 << 20;
const TOKEN_LIMIT: usize = 4096;
/// A scale is answered only when its last VM has been created, at about eight a second.
const SCALE_TIMEOUT_FACTOR: u32 = 12;
/// The extended view costs OneGate a call to oned for each VM.
const EXTENDED_TIMEOUT_FACTOR: u32 = 6;

/// The context variable that names OneGate's certificate authority: certificates in PEM, in standard base64.
pub const AUTHORITY_VARIABLE: &str = "ONEGATE_CA_BASE64";

/// What can be done to a VM of the service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Asks the guest to shut down. One that does not stays running.
    Terminate,
    TerminateHard,
    Resume,
    Poweroff,
    Suspend,
}

impl Action {
    fn body(self) -> Json {
        match self {
            Self::TerminateHard => json!({"action": {"perform": "terminate", "params": true}}),
            // OneGate takes nearly any `params` for "hard", so the others have none.
            gentle => json!({"action": {"perform": gentle.to_string()}}),
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Terminate => "terminate",
            Self::TerminateHard => "terminate-hard",
            Self::Resume => "resume",
            Self::Poweroff => "poweroff",
            Self::Suspend => "suspend",
        })
    }
}

/// Speaks to OneGate as one VM. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: Url,
    vm_id: VmId,
    token: HeaderValue,
    timeout: Duration,
    retries: usize,
}

impl Client {
    /// A client for the VM that `context` describes, with the token from `token.txt` in `dir`.
    pub fn from_context(context: &Context, dir: &Path) -> Result<Self, ContextError> {
        let variable = |key| context.get(key).map(str::trim).ok_or(ContextError::Missing(key));
        let url = Url::parse(variable("ONEGATE_ENDPOINT")?)
            .ok()
            // The endpoint appears in messages, so it may hold no password.
            .filter(|url| matches!(url.scheme(), "http" | "https") && url.password().is_none())
            .ok_or(ContextError::Invalid { what: "ONEGATE_ENDPOINT", expected: "a plain http:// or https:// URL" })?;
        let vm_id: VmId =
            variable("VMID")?.parse().map_err(|_| ContextError::Invalid { what: "VMID", expected: "a number" })?;

        let token = read_token(dir)?;
        let http = if url.scheme() == "https" {
            reqwest::Client::builder().tls_certs_merge(authorities(context)?)
        } else {
            // Parsing the system's certificates would be most of an agent's start-up time.
            reqwest::Client::builder().tls_certs_only(authorities(context)?)
        };
        let http = http
            // The token controls the whole service, so it goes to the endpoint and nowhere else.
            .no_proxy()
            .redirect(redirect::Policy::none())
            // OneGate closes idle connections, and a scale that crosses that close cannot be sent again.
            .pool_idle_timeout(Duration::from_secs(5))
            .build()
            .map_err(|error| ContextError::Http(root_cause(&error)))?;
        Ok(Self { http, url, vm_id, token, timeout: Duration::from_secs(10), retries: 2 })
    }

    /// A client of the same OneGate that speaks as another VM, with that VM's token.
    pub fn as_vm(&self, vm_id: VmId, token: &str) -> Result<Self, ContextError> {
        let token = parse_token(token.as_bytes())?;
        Ok(Self { vm_id, token, ..self.clone() })
    }

    pub fn vm_id(&self) -> VmId {
        self.vm_id
    }

    pub fn endpoint(&self) -> &str {
        self.url.as_str().trim_end_matches('/')
    }

    /// The same client with another limit for each attempt and another number of retries; the defaults are 10 s and 2.
    ///
    /// The extended view gets 6 times the limit and a scale 12 times. Scales and actions are never retried.
    pub fn with_patience(&self, timeout: Duration, retries: usize) -> Self {
        Self { timeout, retries, ..self.clone() }
    }

    /// The time on OneGate's machine, if its web server tells.
    pub async fn clock(&self) -> Option<std::time::SystemTime> {
        let response = self.request(Method::GET, &["vm"]).send().await.ok()?;
        httpdate::parse_http_date(response.headers().get(reqwest::header::DATE)?.to_str().ok()?).ok()
    }

    /// The service with the ids and names of its VMs.
    pub async fn service(&self) -> Result<Service> {
        let purpose = self.purpose(Kind::Read, None, "a read of the service".into());
        self.read(&purpose, || self.request(Method::GET, &["service"]), reply::service).await
    }

    /// The service with every VM in full. This is costly: a few at once stall OneGate for all its callers.
    pub async fn service_extended(&self) -> Result<Service> {
        self.read_extended(reply::service).await
    }

    /// Like [`Self::service_extended`], and also the context of each VM.
    pub async fn service_with_contexts(&self) -> Result<(Service, BTreeMap<VmId, Context>)> {
        self.read_extended(|json| Some((reply::service(json)?, reply::contexts(json)))).await
    }

    /// This VM's whole record, as oned has it. Only the extended view shows that, so it is as costly.
    pub async fn own_record(&self) -> Result<Json> {
        let find = |json: &Json| {
            let roles = json["SERVICE"]["roles"].as_array()?;
            let mut records = roles.iter().filter_map(|role| role["nodes"].as_array()).flatten();
            let own = records.find(|node| node["deploy_id"] == self.vm_id().0)?;
            Some(own["vm_info"]["VM"].clone())
        };
        self.read_extended(find).await
    }

    async fn read_extended<T>(&self, parse: impl Fn(&Json) -> Option<T>) -> Result<T> {
        let purpose = self.purpose(Kind::Read, None, "an extended read of the service".into());
        let timeout = self.timeout.saturating_mul(EXTENDED_TIMEOUT_FACTOR);
        let request = || self.request(Method::GET, &["service"]).query(&[("extended", "true")]).timeout(timeout);
        self.read(&purpose, request, parse).await
    }

    pub async fn vm(&self, id: VmId) -> Result<Vm> {
        let purpose = self.purpose(Kind::Read, Some(id), format!("a read of VM {id}"));
        self.read(&purpose, || self.vm_request(Method::GET, id), |json| reply::vm(json).filter(|vm| vm.id == id)).await
    }

    /// Sets attributes of a VM in one write, and leaves its others alone.
    pub async fn publish(&self, id: VmId, attributes: &[(&str, Value)]) -> Result<()> {
        let purpose = self.purpose(Kind::Write, Some(id), format!("a write to the attributes of VM {id}"));
        let data = value::assignments(attributes).map_err(|problem| purpose.refused(problem))?;
        self.retry(|| self.change(&purpose, self.vm_request(Method::PUT, id).form(&[("data", &data)]), 200)).await
    }

    /// Sets a role's cardinality. Lowering it terminates the role's oldest VMs.
    ///
    /// After an error, read the service before asking again: a scale to the current cardinality switches off
    /// OneFlow's watchdog, and one that ran out of leases is refused although it made VMs.
    pub async fn scale(&self, role: &str, cardinality: u32) -> Result<()> {
        let purpose = self.purpose(Kind::Scale, None, format!("a scale of role {} to {cardinality}", excerpt(role)));
        let request = self.request(Method::PUT, &["service", "role", role]);
        let request = request.timeout(self.timeout.saturating_mul(SCALE_TIMEOUT_FACTOR));
        self.change(&purpose, with_json(request, &json!({"cardinality": cardinality})), 200).await
    }

    /// Starts an action. Success means that OpenNebula took it, not that it has happened.
    pub async fn act(&self, id: VmId, action: Action) -> Result<()> {
        let purpose = self.purpose(Kind::Action, Some(id), format!("a {action} of VM {id}"));
        let request = self.request(Method::POST, &["vms", &id.to_string(), "action"]);
        self.change(&purpose, with_json(request, &action.body()), 204).await
    }

    fn purpose(&self, kind: Kind, subject: Option<VmId>, phrase: String) -> Purpose {
        Purpose { kind, caller: self.vm_id, subject, phrase }
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an http URL has a path").pop_if_empty().extend(path);
        self.http
            .request(method, url)
            .header("x-onegate-token", &self.token)
            .header("x-onegate-vmid", self.vm_id.0)
            .timeout(self.timeout)
    }

    fn vm_request(&self, method: Method, id: VmId) -> RequestBuilder {
        if id == self.vm_id { self.request(method, &["vm"]) } else { self.request(method, &["vms", &id.to_string()]) }
    }

    async fn read<T>(
        &self,
        purpose: &Purpose,
        request: impl Fn() -> RequestBuilder,
        parse: impl Fn(&Json) -> Option<T>,
    ) -> Result<T> {
        self.retry(|| async {
            match self.exchange(purpose, request()).await? {
                (200, body) if body.is_empty() => Err(purpose.unknown("the reply is empty")),
                (200, body) => serde_json::from_slice(&body).ok().and_then(|json| parse(&json)).ok_or_else(|| {
                    purpose.unknown(format!("the reply of {} bytes is garbled or cut short", body.len()))
                }),
                (status, body) => Err(purpose.failure(status, &body)),
            }
        })
        .await
    }

    async fn change(&self, purpose: &Purpose, request: RequestBuilder, accepted: u16) -> Result<()> {
        match self.exchange(purpose, request).await? {
            (status, body) if status == accepted && body.is_empty() => Ok(()),
            (status, body) => Err(purpose.failure(status, &body)),
        }
    }

    async fn retry<T, F: Future<Output = Result<T>>>(&self, attempt: impl FnMut() -> F) -> Result<T> {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(200))
            .with_max_delay(Duration::from_secs(5))
            .with_max_times(self.retries)
            .with_jitter();
        attempt
            .retry(backoff)
            .when(Error::is_unknown)
            .notify(|error, delay| tracing::debug!("{error}; trying again in {delay:.1?}"))
            .await
    }

    async fn exchange(&self, purpose: &Purpose, request: RequestBuilder) -> Result<(u16, Vec<u8>)> {
        let broken = |error: reqwest::Error| {
            let endpoint = self.endpoint();
            purpose.unknown(if error.is_timeout() {
                format!("{endpoint} did not answer in time; it is overloaded, or a firewall drops the traffic")
            } else if root_cause(&error).contains("UnknownIssuer") {
                format!(
                    "the certificate of {endpoint} is from an authority that this VM does not know; deploy with --ca, \
                     or put the authority's certificate in the context as {AUTHORITY_VARIABLE}"
                )
            } else if error.is_connect() {
                format!("cannot connect to {endpoint} ({}); check that it runs and can be reached", root_cause(&error))
            } else {
                format!("the connection to {endpoint} broke before the reply was whole ({})", root_cause(&error))
            })
        };
        let mut response = request.send().await.map_err(broken)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            if body.len() + chunk.len() > REPLY_LIMIT {
                return Err(purpose.unknown(format!("the reply is larger than {} MiB", REPLY_LIMIT >> 20)));
            }
            body.extend_from_slice(&chunk);
        }
        Ok((response.status().as_u16(), body))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("endpoint", &self.endpoint()).field("vm_id", &self.vm_id).finish_non_exhaustive()
    }
}

/// Under any other content type, or none, OneGate 7 sees an empty body.
fn with_json(request: RequestBuilder, body: &Json) -> RequestBuilder {
    request.header(CONTENT_TYPE, "application/json").body(body.to_string())
}

/// The authorities that the context adds to the system's.
fn authorities(context: &Context) -> Result<Vec<Certificate>, ContextError> {
    let Some(encoded) = context.get(AUTHORITY_VARIABLE) else { return Ok(Vec::new()) };
    // `base64` breaks its output into lines.
    let pem = STANDARD.decode(encoded.split_whitespace().collect::<String>()).ok();
    let certificates = pem.and_then(|pem| Certificate::from_pem_bundle(&pem).ok()).filter(|all| !all.is_empty());
    certificates.ok_or(ContextError::Invalid { what: AUTHORITY_VARIABLE, expected: "a PEM certificate in base64" })
}

fn read_token(dir: &Path) -> Result<HeaderValue, ContextError> {
    let path = dir.join("token.txt");
    let bytes = match read_at_most(&path, TOKEN_LIMIT + 1) {
        Ok(bytes) if !bytes.trim_ascii().is_empty() => bytes,
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(ContextError::Unreadable { path, cause }),
        _ => return Err(ContextError::NoToken { path }),
    };
    parse_token(&bytes)
}

fn parse_token(bytes: &[u8]) -> Result<HeaderValue, ContextError> {
    let token = HeaderValue::from_bytes(bytes.trim_ascii()).ok().filter(|_| bytes.len() <= TOKEN_LIMIT);
    let mut token = token.ok_or(ContextError::Invalid { what: "token.txt", expected: "one short line of text" })?;
    token.set_sensitive(true);
    Ok(token)
}

/// reqwest's own message only repeats the URL.
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| excerpt(&error.to_string()), root_cause)
}
