//! Finds OpenNebula's two servers and logs in to them, as its own commands do.

mod failover;

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::{RequestBuilder, StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use tokio::time::{Instant, sleep};

use crate::Error;
use crate::authority::Authority;
use crate::server::Server;

/// OneFlow answers a request for a service only when a scale of it has created every VM.
const REQUEST_LIMIT: Duration = Duration::from_secs(120);
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// How long a request waits for a highly available front-end to elect a leader. By default that takes 5 to 10 s.
const ELECTION_LIMIT: Duration = Duration::from_secs(30);
const ELECTION_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A listing takes about 2 KB a VM.
const REPLY_LIMIT: usize = 128 << 20;

impl Server {
    fn locate(self, given: Option<&str>, folders: &[PathBuf]) -> Result<Url, Error> {
        let stored = || std::fs::read_to_string(setting(folders, self.endpoint_file())?).ok();
        let typed = given.filter(|url| !url.is_empty()).map(str::to_owned).or_else(stored);
        let url = Url::parse(typed.as_deref().unwrap_or(self.default_url()).trim()).ok();
        // Addresses appear in messages, so one must not hold a password.
        let is_plain = |url: &Url| matches!(url.scheme(), "http" | "https") && !url.authority().contains('@');
        url.filter(is_plain).ok_or(Error::Endpoint(self))
    }
}

fn is_loopback(url: &Url) -> bool {
    matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

fn setting(folders: &[PathBuf], name: &str) -> Option<PathBuf> {
    folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// Where the servers are and how to log in. What is unset is looked for where OpenNebula's own commands look.
#[derive(Default)]
pub struct Access<'a> {
    /// A file that holds `USER:PASSWORD`.
    pub auth: Option<&'a Path>,
    pub oned: Option<&'a str>,
    pub oneflow: Option<&'a str>,
    pub authority: Option<Authority>,
}

pub struct Cloud {
    pub(crate) http: reqwest::Client,
    pub(crate) oned: Url,
    pub(crate) flow: Url,
    pub(crate) user: String,
    pub(crate) password: SecretString,
    /// Servers quote what they refuse, so these are removed from whatever they say.
    secrets: Vec<SecretString>,
    limit: Duration,
}

impl Cloud {
    /// Reads the credentials. Nothing is sent yet.
    pub fn new(access: &Access) -> Result<Self, Error> {
        let home = std::env::home_dir().map(|home| home.join(".one"));
        let folders: Vec<_> = home.into_iter().chain([PathBuf::from("/var/lib/one/.one")]).collect();
        let oned = Server::Oned.locate(access.oned, &folders)?;
        let flow = Server::OneFlow.locate(access.oneflow, &folders)?;
        let given = access.auth.filter(|path| !path.as_os_str().is_empty()).map(PathBuf::from);
        let path = given.or_else(|| setting(&folders, "one_auth"));
        let (user, password) =
            credentials(&path.ok_or_else(|| Error::Credentials("there is no ~/.one/one_auth".into()))?)?;

        Self::build(oned, flow, user, password.into(), access.authority.as_ref())
    }

    /// A client of oned alone, for a user with a password or a token.
    pub fn with_login(endpoint: &str, user: &str, secret: &str, authority: Option<&Authority>) -> Result<Self, Error> {
        let oned = Server::Oned.locate(Some(endpoint), &[])?;
        Self::build(oned.clone(), oned, user.to_owned(), secret.into(), authority)
    }

    fn build(
        oned: Url,
        flow: Url,
        user: String,
        password: SecretString,
        authority: Option<&Authority>,
    ) -> Result<Self, Error> {
        // A redirect would take the password somewhere that the user did not name.
        let mut http = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        if [&oned, &flow].into_iter().all(is_loopback) {
            http = http.no_proxy();
        }
        let certificates = authority.into_iter().flat_map(Authority::certificates).collect::<Vec<_>>();
        let uses_tls = [&oned, &flow].iter().any(|url| url.scheme() == "https");
        let http = if uses_tls { http.tls_certs_merge(certificates) } else { http.tls_certs_only(certificates) };
        // oned closes idle connections, and a request for a VM that crosses that close cannot be sent again.
        let http = http.connect_timeout(CONNECT_LIMIT).pool_idle_timeout(Duration::from_secs(5)).build();
        let http = http.map_err(|error| unreachable(Server::Oned, &oned, &error))?;
        Ok(Self { http, oned, flow, user, password, secrets: Vec::new(), limit: REQUEST_LIMIT })
    }

    /// The same client, with another limit on each request.
    pub fn with_limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    pub fn endpoint(&self) -> &str {
        self.oned.as_str()
    }

    /// Whether oned's address means this machine, and so would mean another to a VM.
    pub fn is_on_loopback(&self) -> bool {
        is_loopback(&self.oned)
    }

    pub fn user_name(&self) -> &str {
        &self.user
    }

    pub(crate) fn logs_in_with(&self, secret: &str) -> bool {
        self.password.expose_secret() == secret
    }

    pub fn keep_secret(&mut self, secret: &str) {
        if !secret.is_empty() {
            // As it is in a template's text, in JSON, and as typed.
            let in_json = serde_json::Value::from(secret).to_string();
            let forms = [secret.replace('"', "\\\""), in_json[1..in_json.len() - 1].to_owned(), secret.to_owned()];
            self.secrets.extend(forms.map(SecretString::from));
        }
    }

    /// A server's words, fit for a terminal.
    pub(crate) fn quote(&self, said: &str) -> String {
        let hide = |text: String, secret: &SecretString| text.replace(secret.expose_secret(), "(hidden)");
        let hidden = self.secrets.iter().fold(said.to_owned(), hide);
        hidden.trim().chars().map(|c| if c.is_control() { ' ' } else { c }).take(1000).collect()
    }

    pub(crate) fn url(&self, server: Server) -> &Url {
        if server == Server::Oned { &self.oned } else { &self.flow }
    }

    /// Sends the request again only while oned says that it has no leader, and so has not carried it out.
    pub(crate) async fn send(&self, server: Server, request: RequestBuilder) -> Result<(StatusCode, String), Error> {
        let deadline = Instant::now() + ELECTION_LIMIT.min(self.limit);
        loop {
            let attempt = request.try_clone().ok_or_else(|| Error::Credentials("they fit no HTTP request".into()))?;
            let (status, answer) = self.send_once(server, attempt).await?;
            let Some(failover) = failover::recognise(&answer) else { return Ok((status, answer)) };
            if failover.may_have_taken_effect || Instant::now() >= deadline {
                let url = self.url(server).to_string();
                let cause = failover.cause.to_owned();
                return Err(Error::Unreachable { server, url, cause, was_sent: failover.may_have_taken_effect });
            }
            sleep(ELECTION_POLL_INTERVAL).await;
        }
    }

    async fn send_once(&self, server: Server, request: RequestBuilder) -> Result<(StatusCode, String), Error> {
        let url = self.url(server);
        let mut response =
            request.timeout(self.limit).send().await.map_err(|error| unreachable(server, url, &error))?;
        let status = response.status();
        if matches!(status.as_u16(), 502..=504) {
            let was_sent = status != StatusCode::SERVICE_UNAVAILABLE;
            return Err(Error::Unreachable { server, url: url.to_string(), cause: status.to_string(), was_sent });
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| unreachable(server, url, &error))? {
            if body.len() + chunk.len() > REPLY_LIMIT {
                return Err(self.garbled(server, format!("its answer is larger than {} MiB", REPLY_LIMIT >> 20)));
            }
            body.extend_from_slice(&chunk);
        }
        Ok((status, String::from_utf8_lossy(&body).into_owned()))
    }

    pub(crate) fn garbled(&self, server: Server, problem: impl fmt::Display) -> Error {
        Error::Garbled { server, url: self.url(server).to_string(), problem: self.quote(&problem.to_string()) }
    }

    pub(crate) fn refused(&self, server: Server, action: &'static str, reason: &str) -> Error {
        Error::Refused { server, action, reason: self.quote(reason) }
    }
}

/// Reads `USER:PASSWORD` from a file. The path is left out of the messages: people do put the password itself in `ONE_AUTH`.
pub fn credentials(path: &Path) -> Result<(String, String), Error> {
    let unreadable = |cause| Error::Credentials(format!("cannot read the file of credentials: {cause}"));
    let file = std::fs::File::open(path).map_err(unreadable)?;
    let text = std::io::read_to_string(&file).map_err(unreadable)?;
    oneburst_cluster::restrict_to_owner(&file, path).map_err(Error::Credentials)?;
    let line = text.trim_start_matches('\u{feff}').lines().next().unwrap_or_default();
    let pair = line.trim_end().split_once(':').filter(|(user, password)| !user.is_empty() && !password.is_empty());
    let (user, password) = pair.ok_or_else(|| Error::Credentials("the file of credentials has another form".into()))?;
    Ok((user.to_owned(), password.to_owned()))
}

fn unreachable(server: Server, url: &Url, error: &reqwest::Error) -> Error {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    if cause.contains("UnknownIssuer") {
        return Error::UnknownAuthority { server, url: url.to_string() };
    }
    Error::Unreachable { server, url: url.to_string(), cause, was_sent: !error.is_connect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_comes_from_the_variable_then_a_file_then_the_default() {
        let folder = tempfile::tempdir().unwrap();
        let folders = [folder.path().join("missing"), folder.path().to_owned()];
        let locate = |given| Server::OneFlow.locate(given, &folders).unwrap().to_string();
        assert_eq!(locate(None), "http://localhost:2474/");
        std::fs::write(folder.path().join("oneflow_endpoint"), "https://stored.example/flow\n").unwrap();
        assert_eq!(locate(Some("")), "https://stored.example/flow");
        assert_eq!(locate(Some("http://given.example:1")), "http://given.example:1/");
    }

    #[test]
    fn a_file_of_credentials_that_others_could_read_is_left_to_its_owner() {
        use std::os::unix::fs::PermissionsExt;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "ada:hunter2\n").unwrap();
        file.as_file().set_permissions(std::fs::Permissions::from_mode(0o644)).unwrap();
        assert_eq!(credentials(file.path()).unwrap(), ("ada".to_owned(), "hunter2".to_owned()));
        assert_eq!(file.path().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn an_address_with_a_password_or_without_a_scheme_is_refused_unquoted() {
        for typed in ["http://ada:hunter2@one.example/RPC2", "one.example:2633", "file:///RPC2"] {
            let message = Server::Oned.locate(Some(typed), &[]).unwrap_err().to_string();
            assert!(message.starts_with("ONE_XMLRPC is not") && !message.contains("hunter2"), "{message}");
        }
    }
}
