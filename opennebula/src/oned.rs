//! oned's XML-RPC API, for what OneFlow does not offer: VM templates, and the records of VMs.

use std::net::IpAddr;

use dxr::{FaultResponse, MethodCall, MethodResponse, Value};
use oneburst_onegate::{VmId, VmState, plain_message};
use reqwest::header::CONTENT_TYPE;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Cloud, Error, Server};

const AUTHENTICATION: i32 = 0x100;
/// Everything that the user may use, from the first id to the last.
const WHOLE_POOL: [Value; 3] = [Value::Integer(-2), Value::Integer(-1), Value::Integer(-1)];

pub struct User {
    pub id: u32,
    pub has_ssh_key: bool,
}

/// An image, a network or a VM template.
#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub struct Entry {
    pub id: u32,
    #[serde(rename = "UID")]
    pub owner: u32,
    #[serde(default, rename = "UNAME")]
    pub owner_name: String,
    pub name: String,
    #[serde(default, rename = "SIZE")]
    pub size_mib: u64,
    #[serde(default)]
    pub persistent: bool,
    #[serde(default)]
    pub state: u8,
    #[serde(default)]
    template: Template,
}

impl Entry {
    pub fn asks_for_a_token(&self) -> bool {
        self.template
            .context
            .iter()
            .any(|context| first(&context.token).is_some_and(|it| it.eq_ignore_ascii_case("YES")))
    }
}

pub struct Vm {
    pub id: VmId,
    pub name: String,
    pub state: VmState,
    pub address: Option<IpAddr>,
    pub ready: bool,
    /// The scheduler's reason for not placing it, or its last error.
    pub trouble: Option<String>,
}

/// Users write templates, so any attribute may repeat or be a vector.
type Attribute = Vec<Text>;

#[derive(Deserialize)]
struct Text {
    #[serde(rename = "$text", default)]
    text: String,
}

fn first(attribute: &Attribute) -> Option<&str> {
    attribute.first().map(|value| value.text.trim()).filter(|text| !text.is_empty())
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "UPPERCASE")]
struct Template {
    context: Vec<Template>,
    nic: Vec<Template>,
    error: Attribute,
    ip: Attribute,
    ip6: Attribute,
    ip6_global: Attribute,
    method: Attribute,
    oneburst_addresses: Attribute,
    ready: Attribute,
    sched_message: Attribute,
    ssh_public_key: Attribute,
    token: Attribute,
}

#[derive(Deserialize)]
struct Pool {
    #[serde(rename = "IMAGE", alias = "VNET", alias = "VMTEMPLATE", default)]
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct UserRecord {
    id: u32,
    #[serde(default)]
    template: Template,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct VmRecord {
    name: String,
    state: i64,
    lcm_state: i64,
    template: Template,
    user_template: Template,
}

impl VmRecord {
    /// The address of the VM's first NIC. oned does not know one that DHCP gave, so the controller publishes its own.
    fn first_address(&self) -> Option<IpAddr> {
        let leased = |nic: &Template| {
            let by_dhcp = first(&nic.method).is_some_and(|method| method.eq_ignore_ascii_case("dhcp"));
            let mut addresses = [&nic.ip, &nic.ip6_global, &nic.ip6].into_iter().skip(usize::from(by_dhcp));
            addresses.find_map(|address| first(address)?.parse().ok())
        };
        let published = || first(&self.user_template.oneburst_addresses)?.split(' ').next()?.parse().ok();
        let nics = &self.template.nic;
        nics.first().and_then(leased).or_else(published).or_else(|| nics.iter().find_map(leased))
    }
}

impl Cloud {
    pub async fn version(&self) -> Result<String, Error> {
        Ok(self.quote(&self.text("tell its version", "one.system.version", &[]).await?))
    }

    pub async fn user(&self) -> Result<User, Error> {
        let user: UserRecord = self.record("show your account", "one.user.info", &[Value::Integer(-1)]).await?;
        Ok(User { id: user.id, has_ssh_key: first(&user.template.ssh_public_key).is_some() })
    }

    pub async fn images(&self) -> Result<Vec<Entry>, Error> {
        self.pool("list the images", "one.imagepool.info").await
    }

    pub async fn networks(&self) -> Result<Vec<Entry>, Error> {
        self.pool("list the networks", "one.vnpool.info").await
    }

    pub async fn vm_templates(&self) -> Result<Vec<Entry>, Error> {
        self.pool("list the VM templates", "one.templatepool.info").await
    }

    pub async fn create_vm_template(&self, text: String) -> Result<u32, Error> {
        match self.call("store the VM template", "one.template.allocate", &[Value::String(text)]).await? {
            Value::Integer(id @ 0..) => Ok(id as u32),
            _ => Err(self.garbled(Server::Oned, "a new template has no id")),
        }
    }

    pub async fn replace_vm_template(&self, id: u32, text: String) -> Result<(), Error> {
        let arguments = [Value::Integer(id as i32), Value::String(text), Value::Integer(0)];
        self.call("update the VM template", "one.template.update", &arguments).await.map(drop)
    }

    pub async fn delete_vm_template(&self, id: u32) -> Result<(), Error> {
        // `true` would delete its image too.
        let arguments = [Value::Integer(id as i32), Value::Boolean(false)];
        self.call("delete the VM template", "one.template.delete", &arguments).await.map(drop)
    }

    pub async fn vm(&self, id: VmId) -> Result<Vm, Error> {
        let record: VmRecord = self.record("show a VM", "one.vm.info", &[Value::Integer(id.0 as i32)]).await?;
        let state = VmState::from_codes(record.state, record.lcm_state);
        // Both messages outlast their cause.
        let trouble = match state {
            VmState::Pending => first(&record.user_template.sched_message),
            VmState::BootFailure => first(&record.user_template.error),
            _ => None,
        };
        Ok(Vm {
            id,
            name: self.quote(&record.name),
            state,
            address: record.first_address(),
            ready: first(&record.user_template.ready) == Some("YES"),
            trouble: trouble.map(|message| self.quote(&plain_message(message))),
        })
    }

    pub async fn terminate_hard(&self, id: VmId) -> Result<(), Error> {
        let arguments = [Value::String("terminate-hard".to_owned()), Value::Integer(id.0 as i32)];
        self.call("terminate a VM", "one.vm.action", &arguments).await.map(drop)
    }

    async fn pool(&self, action: &'static str, method: &str) -> Result<Vec<Entry>, Error> {
        Ok(self.record::<Pool>(action, method, &WHOLE_POOL).await?.entries)
    }

    async fn record<T: DeserializeOwned>(
        &self,
        action: &'static str,
        method: &str,
        arguments: &[Value],
    ) -> Result<T, Error> {
        let xml = self.text(action, method, arguments).await?;
        quick_xml::de::from_str(&xml).map_err(|error| self.garbled(Server::Oned, format!("{method}: {error}")))
    }

    async fn text(&self, action: &'static str, method: &str, arguments: &[Value]) -> Result<String, Error> {
        match self.call(action, method, arguments).await? {
            Value::String(text) => Ok(text),
            _ => Err(self.garbled(Server::Oned, format!("{method} gave no text"))),
        }
    }

    /// dxr's errors quote the whole message, credentials and all, so they are never passed on.
    async fn call(&self, action: &'static str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
        let credentials = Value::String(format!("{}:{}", self.user, self.password.expose_secret()));
        let call = MethodCall { name: method.into(), params: [&[credentials], arguments].concat() };
        let xml = call.to_xml().map_err(|_| Error::Credentials("the credentials cannot be written as XML".into()))?;
        let request = self.http.post(self.oned.clone()).header(CONTENT_TYPE, "text/xml").body(xml);
        let (status, text) = self.send(Server::Oned, request).await?;
        if let Ok(FaultResponse { fault }) = FaultResponse::from_xml(&text) {
            return Err(self.refused(Server::Oned, action, fault.string()));
        }
        let Ok(MethodResponse { value: Value::Array(answer) }) = MethodResponse::from_xml(&text) else {
            return Err(self.garbled(Server::Oned, format!("{status}, but no XML-RPC")));
        };
        match &answer[..] {
            [Value::Boolean(true), value, ..] => Ok(value.clone()),
            [_, _, Value::Integer(AUTHENTICATION), ..] => Err(Error::Unauthenticated(Server::Oned)),
            [_, Value::String(reason), ..] => Err(self.refused(Server::Oned, action, reason)),
            _ => Err(self.garbled(Server::Oned, format!("{method} gave neither a result nor a reason"))),
        }
    }
}
