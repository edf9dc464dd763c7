//! Calls to oned and OneFlow, as one account.

use std::net::SocketAddrV4;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use dxr::{MethodCall, MethodResponse, Value};
use oneburst_emulator::VmInfo;
use oneburst_model::VmId;
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde_json::Value as Json;

use super::records;
use crate::daemon::front_end::{ONED, ONEFLOW};
use crate::{files, host};

/// OneFlow answers a scale when it has made every VM.
const LIMIT: Duration = Duration::from_secs(110);

pub fn text(value: impl ToString) -> Value {
    Value::String(value.to_string())
}

pub fn number(value: u32) -> Value {
    Value::Integer(value as i32)
}

/// A client for servers on loopback. It keeps no connection, since they close idle ones and may be restarted.
pub fn http_client() -> Result<reqwest::Client> {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0);
    Ok(client.redirect(reqwest::redirect::Policy::none()).timeout(LIMIT).build()?)
}

#[derive(Clone)]
pub struct Account {
    http: reqwest::Client,
    pub name: &'static str,
    pub password: String,
    pub oned: SocketAddrV4,
}

impl Account {
    /// An account with a new random password.
    pub fn new(name: &'static str) -> Result<Self> {
        Ok(Self { http: http_client()?, name, password: URL_SAFE_NO_PAD.encode(host::random::<18>()?), oned: ONED })
    }

    /// The same login, at another oned.
    pub fn at(&self, oned: SocketAddrV4) -> Self {
        Self { oned, ..self.clone() }
    }

    /// Writes a file for `ONE_AUTH` to name.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        files::write(path, 0o600, format!("{}:{}\n", self.name, self.password))
    }

    /// Calls oned. dxr's errors quote the credentials, so they are not passed on.
    pub async fn call(&self, method: &str, arguments: &[Value]) -> Result<Value> {
        let params = [&[text(format!("{}:{}", self.name, self.password))], arguments].concat();
        let xml = MethodCall { name: method.into(), params }.to_xml().map_err(|_| anyhow!("cannot write {method}"))?;
        let request = self.http.post(format!("http://{}/RPC2", self.oned)).header(CONTENT_TYPE, "text/xml").body(xml);
        let answer = request.send().await.context("oned does not answer: see `logs oned`")?.text().await?;
        let Ok(MethodResponse { value: Value::Array(fields) }) = MethodResponse::from_xml(&answer) else {
            bail!("oned does not take {method} as the lab sends it: {answer}");
        };
        match &fields[..] {
            [Value::Boolean(true), value, ..] => Ok(value.clone()),
            [_, Value::String(reason), ..] => bail!("{reason}"),
            _ => bail!("oned answers {method} with neither a result nor a reason"),
        }
    }

    /// Calls oned for a record in XML.
    pub async fn read(&self, method: &str, arguments: &[Value]) -> Result<String> {
        match self.call(method, arguments).await? {
            Value::String(xml) => Ok(xml),
            _ => bail!("oned answers {method} with no record"),
        }
    }

    pub async fn vm(&self, id: VmId) -> Result<VmInfo> {
        records::vm(&self.read("one.vm.info", &[number(id.0)]).await?)
    }

    /// Calls OneFlow. An empty answer is `null`.
    pub async fn flow(&self, method: Method, path: &str, body: &Json) -> Result<Json> {
        let request = self.http.request(method, format!("http://{ONEFLOW}/{path}"));
        let request = request.basic_auth(self.name, Some(&self.password)).header(CONTENT_TYPE, "application/json");
        let response = request.body(body.to_string()).send().await.map_err(|_| anyhow!("OneFlow is down"))?;
        let status = response.status();
        let answer = response.text().await?;
        ensure!(status.is_success(), "{answer}");
        Ok(serde_json::from_str(&answer).unwrap_or_default())
    }
}
