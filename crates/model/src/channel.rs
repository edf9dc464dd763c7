//! The port of the controller's listener, and the variables by which the direct provider names it in a VM's context.

use crate::VmId;

pub const PORT: u16 = 6815;
/// The id under which the channel lists the controller. Workers count from 1.
pub const CONTROLLER: VmId = VmId(0);

/// The controller's address.
pub const ADDRESS: &str = "CHANNEL_ADDRESS";
/// The channel's port, where it is not [`PORT`].
pub const OTHER_PORT: &str = "CHANNEL_PORT";
/// The certificate of the cluster's authority: DER, in unpadded base64url.
pub const AUTHORITY: &str = "CHANNEL_AUTHORITY";
/// The join token of this one VM.
pub const TOKEN: &str = "CHANNEL_TOKEN";
/// The VM's number in the cluster.
pub const VM: &str = "CHANNEL_VM";
/// The cloud that the VM is in.
pub const CLOUD: &str = "CHANNEL_CLOUD";
