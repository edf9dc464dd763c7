//! Datastores, and how each gets an image to a host.

use serde_json::Value as Json;

use crate::xml::{each, number, text};
use crate::{Cloud, Error};

/// These only register devices or folders that exist already.
const DRIVERS_THAT_MAKE_NO_DISK: [&str; 3] = ["dev", "iscsi_libvirt", "virtiofs"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DatastoreKind {
    Image,
    /// Holds the disks of VMs that are on hosts.
    System,
    Backup,
    Other,
}

#[derive(Clone, Debug)]
pub struct Datastore {
    pub id: u32,
    pub name: String,
    pub kind: DatastoreKind,
    /// Its `TM_MAD`, such as `local` or `ceph`.
    pub transfer_driver: String,
    /// `None` until oned has measured it.
    pub free_mib: Option<u64>,
    clusters: Vec<u32>,
    template: Json,
}

impl Datastore {
    /// `None` for one that is disabled.
    pub fn read(record: &Json) -> Option<Self> {
        let makes_disks = !DRIVERS_THAT_MAKE_NO_DISK.contains(&text(&record["DS_MAD"]).unwrap_or_default());
        let kind = match number(&record["TYPE"])? {
            0 if makes_disks => DatastoreKind::Image,
            1 => DatastoreKind::System,
            3 => DatastoreKind::Backup,
            _ => DatastoreKind::Other,
        };
        if number(&record["STATE"]) == Some(1) {
            return None;
        }
        let is_measured = number::<u64>(&record["TOTAL_MB"]) > Some(0);
        Some(Self {
            id: number(&record["ID"])?,
            name: text(&record["NAME"]).unwrap_or_default().to_owned(),
            kind,
            transfer_driver: text(&record["TM_MAD"]).unwrap_or_default().to_owned(),
            free_mib: if is_measured { number(&record["FREE_MB"]) } else { None },
            clusters: each(&record["CLUSTERS"]["ID"]).iter().filter_map(number).collect(),
            template: record["TEMPLATE"].clone(),
        })
    }

    /// Whether some host can reach both.
    pub fn shares_a_cluster_with(&self, other: &Self) -> bool {
        self.clusters.iter().any(|cluster| other.clusters.contains(cluster))
    }

    /// Whether a persistent image of this datastore is copied to the host of a VM that is on the datastore `system`.
    /// `None` if oned would not deploy such a VM there.
    pub fn copies_to(&self, system: &Self) -> Option<bool> {
        if !self.shares_a_cluster_with(system) {
            return None;
        }
        let key = if system.transfer_driver.eq_ignore_ascii_case(&self.transfer_driver) {
            "LN_TARGET".to_owned()
        } else {
            format!("LN_TARGET_{}", system.transfer_driver.to_ascii_uppercase())
        };
        text(&self.template[key]).map(|target| target.eq_ignore_ascii_case("SYSTEM"))
    }

    /// As [`Self::copies_to`], with a system datastore of the same driver.
    pub fn copies_by_default(&self) -> bool {
        text(&self.template["LN_TARGET"]).is_some_and(|target| target.eq_ignore_ascii_case("SYSTEM"))
    }
}

impl Cloud {
    /// The enabled datastores that the user may use.
    pub async fn datastores(&self) -> Result<Vec<Datastore>, Error> {
        let pool = self.tree("list the datastores", "one.datastorepool.info", ()).await?;
        Ok(each(&pool["DATASTORE"]).iter().filter_map(Datastore::read).collect())
    }
}
