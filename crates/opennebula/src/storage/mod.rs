//! Where a VM's data is: datastores, images, a VM's disks, and OpenNebula's backups.

mod datastores;
mod images;
mod vm_disks;

pub use datastores::{Datastore, DatastoreKind};
pub use images::{Image, ImageState};
pub use vm_disks::{BackupSchedule, Disk, Phase, VmDisks};
