//! What passes between the emulator and whoever runs the guests.

use std::fmt;
use std::net::Ipv4Addr;

use oneburst_model::VmId;
use oneburst_onegate::Context;

use super::{Size, Volume};

/// Commands for one VM must be carried out in order.
///
/// A VM's disk outlives its guest, for a later `Boot` to use. It can go once the host has reported `Stopped` and the
/// emulator then shows the VM as [`Done`](oneburst_model::VmState::Done); every VM that was ever booted ends that way.
#[derive(Clone, Debug)]
pub enum HostCommand {
    /// Start the guest, or let a suspended one go on, and answer `Running` or `BootFailed`.
    Boot(VmSpec),
    /// Halt the guest where it is, keep its memory, and answer `Stopped`.
    Suspend(VmId),
    /// Ask the guest to shut down, and answer `Stopped` when it has.
    Shutdown(VmId),
    /// Pull the plug, and answer `Stopped`, also if no guest was running. The address is not leased again before that.
    Destroy(VmId),
    /// Give the running guest this context, and these sizes of its disks, in place of its own. It needs no answer.
    Reconfigure(VmSpec),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostEvent {
    /// The hypervisor runs the guest, which says nothing of how far it has booted. Also brings back a lost VM.
    Running,
    BootFailed,
    /// The guest is gone. If nobody asked for that, the VM is powered off.
    Stopped,
    /// The host does not answer. The VM becomes UNKNOWN, and a shutdown or terminate that is under way fails.
    Lost,
}

/// All that a host needs to boot a VM.
#[derive(Clone)]
pub struct VmSpec {
    pub id: VmId,
    /// For a VM outside any service, its `ROLE_NAME` if it has one.
    pub role: String,
    pub name: String,
    pub address: Ipv4Addr,
    /// For `context.sh`.
    pub context: Context,
    /// For `token.txt`. There is none without `TOKEN=YES`.
    pub token: Option<String>,
    pub size: Size,
    /// The boot disk first.
    pub disks: Vec<Disk>,
    /// The size of each further disk that is blank, and ends with the VM.
    pub volatile_mib: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disk {
    pub image: u32,
    /// Set for a persistent image, whose contents outlive the VM.
    pub persistent_mib: Option<u64>,
    /// Whether the guest works on a copy of an image that a user has made. Only a persistent one is copied back.
    pub is_copied: bool,
}

impl Disk {
    /// What the guest of that VM reads and writes.
    pub fn volume(&self, vm: VmId) -> Volume {
        if self.is_copied { Volume::OnHost { vm, image: self.image } } else { Volume::Image(self.image) }
    }
}

impl fmt::Debug for VmSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VmSpec")
            .field("id", &self.id)
            .field("name", &self.name)
            .field("address", &self.address)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
