//! The options that shape the VMs.

use std::path::PathBuf;

use clap::{Args, value_parser};
use oneburst_cluster::Size;

use super::values::{GpuModel, Reference, plain_value};

/// What differs from one cloud to the next, and so is not in the cluster file.
#[derive(Args)]
#[command(next_help_heading = "The VMs")]
pub struct Vms {
    /// The oneburst image, by name or id
    #[arg(long, default_value = "oneburst")]
    pub image: Reference,
    /// The virtual network, by name or id; it must reach OneGate [default: the only one]
    #[arg(long)]
    pub network: Option<Reference>,
    /// A second network, for the controller alone, on which people log in; it becomes the controller's first NIC
    #[arg(long, value_name = "NETWORK")]
    pub login_network: Option<Reference>,
    /// A public key that lets you in as root [default: the SSH key of your OpenNebula account]
    #[arg(long, value_name = "FILE")]
    pub ssh_key: Option<PathBuf>,
    /// The size of each VM's disk
    #[arg(long, default_value = "20GiB", value_name = "SIZE")]
    pub disk: Size,
    /// The controller's CPUs
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub controller_cpus: u32,
    /// The controller's memory
    #[arg(long, default_value = "4GiB", value_name = "SIZE")]
    pub controller_memory: Size,
    /// Which PCI devices are the GPUs, as `lspci -d` takes it; the default is any NVIDIA 3D controller
    #[arg(long, default_value = "10de::0302", value_name = "VENDOR:DEVICE:CLASS")]
    pub gpu: GpuModel,
    /// The CPU that VMs see; hosts without KVM, or of several kinds, need a named model
    #[arg(long, default_value = "host-passthrough", value_name = "MODEL", value_parser = plain_value)]
    pub cpu_model: String,
    /// Boot this pool, or `controller`, by UEFI on a q35 machine, as pools with GPUs always do
    #[arg(long, value_name = "ROLE")]
    pub uefi: Vec<String>,
    /// The hosts' UEFI firmware [default: libvirt's choice; on 6.10 /usr/share/OVMF/OVMF_CODE.fd]
    #[arg(long, value_name = "PATH", value_parser = plain_value)]
    pub uefi_firmware: Option<String>,
}
