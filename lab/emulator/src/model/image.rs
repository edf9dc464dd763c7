//! oned's record of one image.

use oneburst_model::VmId;

use super::Attributes;

/// An image that a user has made, or a backup.
#[derive(Clone)]
pub struct StoredImage {
    pub name: String,
    pub owner: u32,
    pub datastore: u32,
    pub size_mib: u64,
    pub is_persistent: bool,
    pub condition: Condition,
    /// Set when the `disk-saveas` that was to write it has failed.
    pub lacks_its_file: bool,
    pub attributes: Attributes,
    /// In Unix time.
    pub registered: u64,
    pub backup: Option<Backup>,
}

/// An image's state, apart from who uses it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Ready,
    Disabled,
    /// Its contents are still being copied in.
    Locked,
    /// A copy to it has failed, or the VM that held it was deleted.
    Error,
}

#[derive(Clone)]
pub struct Backup {
    pub vm: VmId,
    /// The index and the size in MiB of each disk that it holds.
    pub disks: Vec<(usize, u64)>,
    /// Whether `DISK_IDS` chose the disks, in which case they can only be restored one by one.
    pub is_partial: bool,
}
