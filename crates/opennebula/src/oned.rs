//! oned's XML-RPC API, and its calls for images, networks and VM templates.

use dxr::{FaultResponse, MethodCall, MethodResponse, TryToParams, Value};
use oneburst_cluster::SshKey;
use reqwest::header::CONTENT_TYPE;
use secrecy::ExposeSecret;
use serde_json::Value as Json;

use crate::error::Action;
use crate::xml::{self, each, number, text};
use crate::{Cloud, Error, Server};

/// The last argument of an update that keeps the attributes which it does not name.
pub(crate) const MERGE: i32 = 1;
/// The last argument of an update that drops them.
const REPLACE: i32 = 0;
/// The id that stands for the calling user, or for that user's group.
pub(crate) const CALLER: i32 = -1;
/// The arguments of a listing of what the user owns, from the first id to the last.
pub(crate) const OWNED: (i32, i32, i32) = (-3, -1, -1);
/// The same for everything that the user may use.
const USABLE: (i32, i32, i32) = (-2, -1, -1);
/// oned's error code for credentials that it does not accept.
const AUTHENTICATION: i32 = 0x100;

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
    ssh_keys: String,
}

impl User {
    pub fn ssh_keys(&self) -> impl Iterator<Item = SshKey> {
        self.ssh_keys.lines().filter_map(|line| line.parse().ok())
    }
}

/// An image, a network or a VM template.
#[derive(Clone)]
pub struct Entry {
    pub id: u32,
    pub owner: u32,
    pub owner_name: String,
    pub name: String,
    pub size_mib: u64,
    pub datastore: u32,
    record: Json,
}

impl Entry {
    fn read(record: &Json) -> Option<Self> {
        Some(Self {
            id: number(&record["ID"])?,
            owner: number(&record["UID"])?,
            owner_name: text(&record["UNAME"]).unwrap_or_default().to_owned(),
            name: text(&record["NAME"]).unwrap_or_default().to_owned(),
            size_mib: number(&record["SIZE"]).unwrap_or(0),
            datastore: number(&record["DATASTORE_ID"]).unwrap_or(0),
            record: record.clone(),
        })
    }

    /// The attributes of its template, in which one that repeats is an array.
    pub fn attributes(&self) -> &Json {
        &self.record["TEMPLATE"]
    }

    /// How many addresses a network has.
    pub fn addresses(&self) -> u32 {
        let ranges = each(&self.record["AR_POOL"]["AR"]);
        ranges.iter().map(|range| number(&range["SIZE"]).unwrap_or(u32::MAX)).fold(0, u32::saturating_add)
    }

    /// `None` if the record does not say how many are taken.
    pub fn free_addresses(&self) -> Option<u32> {
        Some(self.addresses().saturating_sub(number(&self.record["USED_LEASES"])?))
    }

    /// The entry, if it is an image that any number of VMs can boot. `user` is the one who asks.
    pub fn into_bootable_image(self, user: u32) -> Result<Self, Error> {
        let (id, who) = (self.id, if self.owner == user { "run" } else { "ask its owner to run" });
        let problem = match number(&self.record["STATE"]).unwrap_or(0) {
            _ if text(&self.record["PERSISTENT"]) == Some("1") => {
                format!("is persistent, so only one VM can use it; {who} `oneimage nonpersistent {id}`")
            }
            // READY, USED and CLONE, and then the two that are LOCKED: a VM waits for those.
            1 | 2 | 6 | 4 | 9 => return Ok(self),
            3 => format!("is disabled; {who} `oneimage enable {id}`"),
            _ => format!("is not ready for use; see `oneimage show {id}`"),
        };
        Err(Error::Image { name: self.name, problem })
    }

    /// Whether a VM template gives its VMs a OneGate token.
    pub fn asks_for_a_token(&self) -> bool {
        let contexts = each(&self.attributes()["CONTEXT"]);
        contexts.iter().filter_map(|context| text(&context["TOKEN"])).any(|token| token.eq_ignore_ascii_case("YES"))
    }
}

impl Cloud {
    pub async fn version(&self) -> Result<String, Error> {
        Ok(self.quote(&self.text("tell its version", "one.system.version", ()).await?))
    }

    pub async fn user(&self) -> Result<User, Error> {
        let user = self.tree("show your account", "one.user.info", CALLER).await?;
        let id = number(&user["ID"]).ok_or_else(|| self.garbled(Server::Oned, "your account has no id"))?;
        let ssh_keys = text(&user["TEMPLATE"]["SSH_PUBLIC_KEY"]).unwrap_or_default().to_owned();
        Ok(User { id, has_ssh_key: !ssh_keys.is_empty(), ssh_keys })
    }

    pub async fn images(&self) -> Result<Vec<Entry>, Error> {
        self.pool("list the images", "one.imagepool.info", "IMAGE", USABLE).await
    }

    /// The images for x86-64 that the marketplaces offer.
    pub async fn marketplace_images(&self) -> Result<Vec<Entry>, Error> {
        const IMAGE: u8 = 1;
        let mut apps = self.pool("list the marketplace", "one.marketapppool.info", "MARKETPLACEAPP", USABLE).await?;
        apps.retain(|app| {
            number(&app.record["TYPE"]) == Some(IMAGE)
                && text(&app.attributes()["ARCHITECTURE"]).is_none_or(|it| it == "x86_64")
        });
        Ok(apps)
    }

    /// Those that a person may choose among, and so not oneburst's own reservations.
    pub async fn networks(&self) -> Result<Vec<Entry>, Error> {
        Ok(self.networks_and_reservations().await?.into_iter().filter(|it| !is_own_reservation(&it.name)).collect())
    }

    pub async fn networks_and_reservations(&self) -> Result<Vec<Entry>, Error> {
        self.pool("list the networks", "one.vnpool.info", "VNET", USABLE).await
    }

    /// Reserves addresses of the network `parent`, or adds them to a reservation that the text names.
    pub async fn reserve_addresses(&self, parent: u32, text: String) -> Result<u32, Error> {
        self.create("reserve addresses", "one.vn.reserve", (parent as i32, text)).await
    }

    pub async fn delete_network(&self, id: u32) -> Result<(), Error> {
        self.command("delete a reservation", "one.vn.delete", id as i32).await
    }

    pub async fn vm_templates(&self) -> Result<Vec<Entry>, Error> {
        self.pool("list the VM templates", "one.templatepool.info", "VMTEMPLATE", USABLE).await
    }

    /// The VM templates of `user`, who is the caller.
    pub async fn own_vm_templates(&self, user: u32) -> Result<Vec<Entry>, Error> {
        let templates = self.pool("list the VM templates", "one.templatepool.info", "VMTEMPLATE", OWNED).await?;
        Ok(templates.into_iter().filter(|template| template.owner == user).collect())
    }

    pub async fn create_vm_template(&self, text: String) -> Result<u32, Error> {
        self.create("store the VM template", "one.template.allocate", text).await
    }

    pub async fn replace_vm_template(&self, id: u32, text: String) -> Result<(), Error> {
        self.command("update the VM template", "one.template.update", (id as i32, text, REPLACE)).await
    }

    pub async fn delete_vm_template(&self, id: u32) -> Result<(), Error> {
        // `true` would delete its image too.
        self.command("delete the VM template", "one.template.delete", (id as i32, false)).await
    }

    /// A VM template's attributes, in which one that repeats is an array.
    pub async fn vm_template(&self, id: u32) -> Result<Json, Error> {
        Ok(self.tree("show a VM template", "one.template.info", (id as i32, false)).await?["TEMPLATE"].take())
    }

    /// Sets some of a VM template's attributes, and leaves the others.
    pub async fn merge_into_vm_template(&self, id: u32, text: String) -> Result<(), Error> {
        self.command("update the VM template", "one.template.update", (id as i32, text, MERGE)).await
    }

    /// Makes a listing, whose entries are the elements called `tag`.
    async fn pool(
        &self,
        action: Action,
        method: &str,
        tag: &str,
        filter: impl TryToParams,
    ) -> Result<Vec<Entry>, Error> {
        let pool = self.tree(action, method, filter).await?;
        let entries: Option<_> = each(&pool[tag]).iter().map(Entry::read).collect();
        entries.ok_or_else(|| self.garbled(Server::Oned, format!("{method} gave an entry with no id or no owner")))
    }

    /// Makes a call that answers with a record.
    pub(crate) async fn tree(&self, action: Action, method: &str, params: impl TryToParams) -> Result<Json, Error> {
        let xml = self.text(action, method, params).await?;
        xml::to_tree(&xml).ok_or_else(|| self.garbled(Server::Oned, format!("{method} gave no whole record")))
    }

    /// Makes a call that answers with the id of what it has made.
    pub(crate) async fn create(&self, action: Action, method: &str, params: impl TryToParams) -> Result<u32, Error> {
        match self.call(action, method, params).await? {
            Value::Integer(id @ 0..) => Ok(id as u32),
            _ => Err(self.garbled(Server::Oned, format!("{method} gave no id"))),
        }
    }

    /// Makes a call whose answer says only whether oned has taken it.
    pub(crate) async fn command(&self, action: Action, method: &str, params: impl TryToParams) -> Result<(), Error> {
        self.call(action, method, params).await.map(drop)
    }

    async fn text(&self, action: Action, method: &str, params: impl TryToParams) -> Result<String, Error> {
        match self.call(action, method, params).await? {
            Value::String(text) => Ok(text),
            _ => Err(self.garbled(Server::Oned, format!("{method} gave no text"))),
        }
    }

    /// dxr's errors quote the whole message, credentials and all, so they are never passed on.
    pub(crate) async fn call(&self, action: Action, method: &str, params: impl TryToParams) -> Result<Value, Error> {
        let credentials = Value::String(format!("{}:{}", self.user, self.password.expose_secret()));
        let params = params.try_to_params().expect("numbers, flags and text are XML-RPC values");
        let call = MethodCall { name: method.into(), params: [vec![credentials], params].concat() };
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
