//! Chooses the datastore for the data disks: where possible, one that does not copy them to the controller's host.

use oneburst_opennebula::{Datastore, DatastoreKind};

use crate::Error;

pub struct Placement {
    pub datastore: u32,
    /// Whether the controller will write to copies on its host.
    pub is_on_the_host: bool,
    /// The driver of the system datastores that the controller must be kept to, where others would make it copy.
    pub system_driver: Option<String>,
}

impl Placement {
    /// `given` is the datastore that the file names, or that the disks are in already.
    pub fn choose(datastores: &[Datastore], of_boot_image: u32, given: Option<u32>, mib: u64) -> Self {
        let find = |id| datastores.iter().find(|datastore| datastore.id == id);
        // oned puts all of a VM's disks on one system datastore, which must therefore suit the boot image too.
        let suits_the_boot_image = |system: &&Datastore| {
            system.kind == DatastoreKind::System && find(of_boot_image).is_none_or(|it| it.copies_to(system).is_some())
        };
        let systems: Vec<_> = datastores.iter().filter(suits_the_boot_image).collect();
        let first_choice = match find(given.unwrap_or(of_boot_image)) {
            Some(datastore) => Self::in_datastore(datastore, &systems),
            // The account cannot see it, so the worse is assumed.
            None => Self { datastore: given.unwrap_or(of_boot_image), is_on_the_host: true, system_driver: None },
        };
        if given.is_some() || !first_choice.is_on_the_host {
            return first_choice;
        }
        let is_fit = |datastore: &&Datastore| {
            datastore.kind == DatastoreKind::Image
                && datastore.free_mib.is_none_or(|free| free >= mib)
                && systems.iter().any(|system| datastore.copies_to(system) == Some(false))
        };
        let roomiest = datastores.iter().filter(is_fit).max_by_key(|datastore| datastore.free_mib);
        roomiest.map_or(first_choice, |datastore| Self::in_datastore(datastore, &systems))
    }

    fn in_datastore(datastore: &Datastore, systems: &[&Datastore]) -> Self {
        let without_a_copy = systems.iter().find(|system| datastore.copies_to(system) == Some(false));
        let some_copy = systems.iter().any(|system| datastore.copies_to(system) == Some(true));
        Self {
            datastore: datastore.id,
            is_on_the_host: without_a_copy.is_none() && (some_copy || datastore.copies_by_default()),
            system_driver: without_a_copy.filter(|_| some_copy).map(|system| system.transfer_driver.clone()),
        }
    }
}

/// One that would not copy, if only the boot image were in it.
pub fn better_datastore(datastores: &[Datastore]) -> Option<&Datastore> {
    let systems = || datastores.iter().filter(|datastore| datastore.kind == DatastoreKind::System);
    let of_images = datastores.iter().filter(|datastore| datastore.kind == DatastoreKind::Image);
    of_images.into_iter().find(|datastore| systems().any(|system| datastore.copies_to(system) == Some(false)))
}

/// Where the oneburst image is best kept.
pub fn datastore_for_the_image(datastores: &[Datastore]) -> Result<&Datastore, Error> {
    let of_images = datastores.iter().filter(|datastore| datastore.kind == DatastoreKind::Image);
    let best = better_datastore(datastores).or(of_images.max_by_key(|datastore| datastore.free_mib));
    best.ok_or_else(|| Error::NoRoom("an image, since it can use no datastore for images.".to_owned()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// With the targets that a stock oned.conf gives each driver.
    fn datastore(id: u32, kind: &str, driver: &str) -> Datastore {
        let targets = match driver {
            "shared" | "ceph" => json!({ "LN_TARGET": "NONE", "LN_TARGET_SSH": "SYSTEM" }),
            _ => json!({ "LN_TARGET": "SYSTEM" }),
        };
        let (id, clusters) = (id.to_string(), json!({ "ID": "0" }));
        let record = json!({ "ID": id, "TYPE": kind, "TM_MAD": driver, "CLUSTERS": clusters, "TEMPLATE": targets });
        Datastore::read(&record).unwrap()
    }

    /// The image datastores count from 1, and the first has the boot image.
    fn chosen(images: &[&str], systems: &[&str], given: Option<u32>) -> (u32, bool, Option<String>) {
        let images = images.iter().zip(1..).map(|(driver, id)| datastore(id, "0", driver));
        let systems = systems.iter().zip(100..).map(|(driver, id)| datastore(id, "1", driver));
        let placement = Placement::choose(&images.chain(systems).collect::<Vec<_>>(), 1, given, 1024);
        (placement.datastore, placement.is_on_the_host, placement.system_driver)
    }

    #[test]
    fn a_datastore_that_does_not_copy_is_chosen_wherever_oned_would_deploy_the_controller_with_it() {
        assert_eq!(chosen(&["local"], &["local"], None), (1, true, None));
        assert_eq!(chosen(&["ceph", "local"], &["ceph", "local"], None), (1, false, None));
        assert_eq!(chosen(&["shared"], &["ssh"], None), (1, true, None));
        assert_eq!(chosen(&["shared"], &["ssh", "shared"], None), (1, false, Some("shared".to_owned())));
        assert_eq!(chosen(&["local", "shared"], &["local", "shared"], None), (1, true, None));
        assert_eq!(chosen(&["shared", "ssh"], &["shared", "ssh"], Some(2)), (2, true, None));
    }
}
