//! What a cloud has before anyone deploys on it.

use crate::Datastore;

/// Every account may use every datastore, image, network and VM template.
#[derive(Clone)]
pub struct Inventory {
    /// What oned says that it is. It behaves as 7.4 whatever this is.
    pub version: String,
    pub accounts: Vec<Account>,
    pub datastores: Vec<Datastore>,
    /// They are in the first datastore for images.
    pub images: Vec<Image>,
    /// All lease from the one range in [`Settings`](crate::Settings).
    pub networks: Vec<Network>,
}

impl Inventory {
    /// A cloud with one account, the stock datastores, the image `oneburst` and the network `private`.
    pub fn new(account: Account) -> Self {
        Self {
            version: "7.4.0".into(),
            datastores: vec![Datastore::system(0), Datastore::copying(1)],
            images: vec![Image::new(0, "oneburst", account.id)],
            accounts: vec![account],
            networks: vec![Network { id: 0, name: "private".into() }],
        }
    }
}

#[derive(Clone)]
pub struct Account {
    /// 0 is the administrator.
    pub id: u32,
    pub name: String,
    pub password: String,
    pub ssh_key: Option<String>,
}

impl Account {
    pub fn new(id: u32, name: &str, password: &str) -> Self {
        Self { id, name: name.into(), password: password.into(), ssh_key: None }
    }

    pub(super) fn is_administrator(&self) -> bool {
        self.id == 0
    }

    pub(super) fn manages(&self, owner: &Self) -> bool {
        self.is_administrator() || self.id == owner.id
    }

    pub(super) fn group(&self) -> (u32, &'static str) {
        if self.is_administrator() { (0, "oneadmin") } else { (1, "users") }
    }
}

#[derive(Clone, Debug)]
pub struct Image {
    pub id: u32,
    pub name: String,
    pub owner: u32,
    pub size_mib: u64,
    pub persistent: bool,
    /// OpenNebula's number for it: 1 is READY, 4 LOCKED and 5 ERROR.
    pub state: u8,
}

impl Image {
    pub fn new(id: u32, name: &str, owner: u32) -> Self {
        Self { id, name: name.into(), owner, size_mib: 4096, persistent: false, state: 1 }
    }
}

#[derive(Clone, Debug)]
pub struct Network {
    pub id: u32,
    pub name: String,
}
