//! oned's XML-RPC API, and its calls for images, networks and VM templates.

use dxr::{FaultResponse, MethodCall, MethodResponse, Value};
use reqwest::header::CONTENT_TYPE;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::{Cloud, Error, Server, xml};

/// The last argument of an update that keeps the attributes which it does not name.
pub(crate) const MERGE: Value = Value::Integer(1);
const AUTHENTICATION: i32 = 0x100;
/// Everything that the user may use, from the first id to the last.
const WHOLE_POOL: [Value; 3] = [Value::Integer(-2), Value::Integer(-1), Value::Integer(-1)];

/// How the names of the reservations for a cluster begin.
pub fn reservation_prefix(cluster: &str) -> String {
    format!("oneburst-{cluster} (addresses of ")
}

fn is_own_reservation(name: &str) -> bool {
    name.starts_with("oneburst-") && name.contains(" (addresses of ")
}

pub struct User {
    pub id: u32,
    pub has_ssh_key: bool,
}

/// An image, a network or a VM template.
#[derive(Clone, Deserialize)]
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
    #[serde(default, rename = "DATASTORE_ID")]
    pub datastore: u32,
    #[serde(default)]
    ar_pool: AddressRanges,
    #[serde(default)]
    template: Template,
}

#[derive(Clone, Default, Deserialize)]
struct AddressRanges {
    #[serde(default, rename = "AR")]
    all: Vec<AddressRange>,
}

#[derive(Clone, Deserialize)]
struct AddressRange {
    #[serde(default, rename = "SIZE")]
    size: String,
}

impl Entry {
    /// How many addresses a network has.
    pub fn addresses(&self) -> u32 {
        self.ar_pool.all.iter().fold(0, |sum, range| sum.saturating_add(range.size.parse().unwrap_or(u32::MAX)))
    }

    /// The entry, if it is an image that any number of VMs can boot. `user` is the one who asks.
    pub fn into_bootable_image(self, user: u32) -> Result<Self, Error> {
        let (id, who) = (self.id, if self.owner == user { "run" } else { "ask its owner to run" });
        let problem = match self.state {
            _ if self.persistent => {
                format!("is persistent, so only one VM can use it; {who} `oneimage nonpersistent {id}`")
            }
            // READY, USED and CLONE, and then the two that are LOCKED: a VM waits for those.
            1 | 2 | 6 | 4 | 9 => return Ok(self),
            3 => format!("is disabled; {who} `oneimage enable {id}`"),
            _ => format!("is not ready for use; see `oneimage show {id}`"),
        };
        Err(Error::Image { name: self.name, problem })
    }

    pub fn asks_for_a_token(&self) -> bool {
        self.template
            .context
            .iter()
            .any(|context| first(&context.token).is_some_and(|it| it.eq_ignore_ascii_case("YES")))
    }
}

/// Users write templates, so any attribute may repeat or be a vector.
type Attribute = Vec<Text>;

#[derive(Clone, Deserialize)]
struct Text {
    #[serde(rename = "$text", default)]
    text: String,
}

fn first(attribute: &Attribute) -> Option<&str> {
    attribute.first().map(|value| value.text.trim()).filter(|text| !text.is_empty())
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "UPPERCASE")]
struct Template {
    context: Vec<Template>,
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

    /// Those that a person may choose among, and so not oneburst's own reservations.
    pub async fn networks(&self) -> Result<Vec<Entry>, Error> {
        Ok(self.networks_and_reservations().await?.into_iter().filter(|it| !is_own_reservation(&it.name)).collect())
    }

    pub async fn networks_and_reservations(&self) -> Result<Vec<Entry>, Error> {
        self.pool("list the networks", "one.vnpool.info").await
    }

    /// Reserves addresses of the network `parent`, or adds them to a reservation that the text names.
    pub async fn reserve_addresses(&self, parent: u32, text: String) -> Result<u32, Error> {
        self.create("reserve addresses", "one.vn.reserve", &[Value::Integer(parent as i32), Value::String(text)]).await
    }

    pub async fn delete_network(&self, id: u32) -> Result<(), Error> {
        self.call("delete a reservation", "one.vn.delete", &[Value::Integer(id as i32)]).await.map(drop)
    }

    pub async fn vm_templates(&self) -> Result<Vec<Entry>, Error> {
        self.pool("list the VM templates", "one.templatepool.info").await
    }

    pub async fn create_vm_template(&self, text: String) -> Result<u32, Error> {
        self.create("store the VM template", "one.template.allocate", &[Value::String(text)]).await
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

    /// A VM template's attributes, in which one that repeats is an array.
    pub async fn vm_template(&self, id: u32) -> Result<Json, Error> {
        let arguments = [Value::Integer(id as i32), Value::Boolean(false)];
        Ok(self.tree("show a VM template", "one.template.info", &arguments).await?["TEMPLATE"].take())
    }

    /// Sets some of a VM template's attributes, and leaves the others.
    pub async fn merge_into_vm_template(&self, id: u32, text: String) -> Result<(), Error> {
        let arguments = [Value::Integer(id as i32), Value::String(text), MERGE];
        self.call("update the VM template", "one.template.update", &arguments).await.map(drop)
    }

    pub(crate) async fn tree(&self, action: &'static str, method: &str, arguments: &[Value]) -> Result<Json, Error> {
        let xml = self.text(action, method, arguments).await?;
        xml::to_tree(&xml).ok_or_else(|| self.garbled(Server::Oned, format!("{method} gave no whole record")))
    }

    /// Makes a call that answers with the id of what it has made.
    pub(crate) async fn create(&self, action: &'static str, method: &str, arguments: &[Value]) -> Result<u32, Error> {
        match self.call(action, method, arguments).await? {
            Value::Integer(id @ 0..) => Ok(id as u32),
            _ => Err(self.garbled(Server::Oned, format!("{method} gave no id"))),
        }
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
    pub(crate) async fn call(&self, action: &'static str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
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
