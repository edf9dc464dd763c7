//! Datastores, and the contents of disks. The emulator decides what is copied where, and a [`Storage`] holds the data.

use std::collections::BTreeMap;
use std::sync::Mutex;

use oneburst_model::VmId;

use super::lock;

#[derive(Clone, Debug)]
pub struct Datastore {
    pub id: u32,
    pub name: String,
    pub kind: DatastoreKind,
    /// An image that is larger is refused. Nothing uses this space up.
    pub free_mib: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DatastoreKind {
    /// Holds the disks of VMs, each on its host.
    System,
    /// Holds the disks of VMs, for a cloud whose images are in a `Shared` one.
    SharedSystem,
    /// `TM_MAD=local`: a persistent image is copied to the host at boot, and back in an EPILOG that succeeds.
    Copying,
    /// `TM_MAD=shared`: a guest writes to the persistent image itself.
    Shared,
    Backup,
}

impl Datastore {
    pub fn system(id: u32) -> Self {
        Self::new(id, "system", DatastoreKind::System)
    }

    pub fn shared_system(id: u32) -> Self {
        Self::new(id, "shared-system", DatastoreKind::SharedSystem)
    }

    pub fn copying(id: u32) -> Self {
        Self::new(id, "default", DatastoreKind::Copying)
    }

    pub fn shared(id: u32) -> Self {
        Self::new(id, "shared", DatastoreKind::Shared)
    }

    pub fn backup(id: u32) -> Self {
        Self::new(id, "backups", DatastoreKind::Backup)
    }

    fn new(id: u32, name: &str, kind: DatastoreKind) -> Self {
        Self { id, name: name.into(), kind, free_mib: 16 << 20 }
    }
}

/// A place that holds the contents of one disk. One that nothing was written to is blank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Volume {
    Image(u32),
    /// The copy of an image that a VM's guest works on.
    OnHost {
        vm: VmId,
        image: u32,
    },
    /// One disk of a backup, by the backup's image id and the disk's index in its VM.
    InBackup {
        backup: u32,
        disk: usize,
    },
}

/// Keeps the contents of volumes. The emulator calls it at the moment that a copy ends, and holds its own lock
/// meanwhile, so no method may call the emulator.
pub trait Storage: Send + Sync {
    /// Replaces the contents of `to`. An error makes the emulated copy fail.
    fn copy(&self, from: Volume, to: Volume) -> Result<(), String>;

    fn discard(&self, volume: Volume);

    /// Like `copy`, for contents that are no longer needed at `from`.
    fn transfer(&self, from: Volume, to: Volume) -> Result<(), String> {
        self.copy(from, to).map(|()| self.discard(from))
    }
}

/// Stands a text for the contents of each volume, so that a test can follow its data.
#[derive(Default)]
pub struct MemoryStorage(Mutex<BTreeMap<Volume, String>>);

impl MemoryStorage {
    pub fn write(&self, volume: Volume, contents: &str) {
        lock(&self.0).insert(volume, contents.into());
    }

    /// `None` for a blank volume, or one that is gone.
    pub fn read(&self, volume: Volume) -> Option<String> {
        lock(&self.0).get(&volume).cloned()
    }

    /// Every volume that is not blank.
    pub fn all(&self) -> BTreeMap<Volume, String> {
        lock(&self.0).clone()
    }
}

impl Storage for MemoryStorage {
    fn copy(&self, from: Volume, to: Volume) -> Result<(), String> {
        match self.read(from) {
            Some(contents) => self.write(to, &contents),
            None => self.discard(to),
        }
        Ok(())
    }

    fn discard(&self, volume: Volume) {
        lock(&self.0).remove(&volume);
    }
}
