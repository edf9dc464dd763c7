//! Work on disks that is under way, or scheduled.

use std::collections::BTreeMap;

use oneburst_model::VmId;
use tokio::time::Instant;

use crate::Volume;

/// The fields of a vector attribute, such as `SCHED_ACTION`.
pub type Fields = BTreeMap<String, String>;

pub struct DiskCopy {
    pub task: Task,
    /// Under `slow-copy` it ends only when that fault does.
    pub ends: Instant,
}

#[derive(Clone, Copy)]
pub enum Task {
    Prolog(VmId),
    Epilog(VmId),
    /// `disk-saveas`, a clone or a restore. Only the first has a VM, which is busy meanwhile.
    FillImage {
        image: u32,
        from: Volume,
        vm: Option<VmId>,
    },
    Backup {
        vm: VmId,
        datastore: u32,
    },
}

impl Task {
    pub fn vm(self) -> Option<VmId> {
        match self {
            Self::Prolog(vm) | Self::Epilog(vm) | Self::Backup { vm, .. } => Some(vm),
            Self::FillImage { vm, .. } => vm,
        }
    }
}

pub struct ScheduledBackup {
    pub vm: VmId,
    /// As the VM's record shows it.
    pub fields: Fields,
    /// `None` once one that does not repeat has run.
    pub due: Option<Instant>,
}
