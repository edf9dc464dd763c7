//! The channel by which the controller itself serves its workers what OneGate otherwise does, and the variables by
//! which a worker's context names it.

use crate::VmId;

pub const PORT: u16 = 6815;
/// The id under which the channel lists the controller. Workers count from 1.
pub const CONTROLLER: VmId = VmId(0);

/// The controller's address.
pub const ADDRESS: &str = "CHANNEL_ADDRESS";
/// The channel's port, where it is not [`PORT`].
pub const OTHER_PORT: &str = "CHANNEL_PORT";
/// The SHA-256 of the controller's certificate, in unpadded base64url.
pub const FINGERPRINT: &str = "CHANNEL_FINGERPRINT";
/// The certificate of the cluster's authority: DER, in unpadded base64url.
pub const AUTHORITY: &str = "CHANNEL_AUTHORITY";
/// The join token of this one VM.
pub const TOKEN: &str = "CHANNEL_TOKEN";
/// The VM's number in the cluster.
pub const VM: &str = "CHANNEL_VM";
/// The cloud that the VM is in.
pub const CLOUD: &str = "CHANNEL_CLOUD";
