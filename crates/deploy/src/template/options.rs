//! The options that shape the VMs.

use std::path::PathBuf;

use clap::{Args, value_parser};
use oneburst_cluster::Size;
use oneburst_opennebula::direct::{ControllerVm, VmOptions};
use oneburst_opennebula::{Reference, plain_value};
use serde_json::{Value as Json, json};

use super::values::{parse_gpu, read_ssh_key};
use crate::Error;

pub const USUAL_IMAGE: &str = "oneburst";

/// What differs from one cloud to the next, and so is not in the cluster file.
#[derive(Args, Default)]
#[command(next_help_heading = "The VMs")]
pub struct Vms {
    #[command(flatten)]
    pub every: EveryVm,
    /// A second network, on which people log in; it becomes the first NIC of the controller and of login nodes
    #[arg(long, value_name = "NETWORK")]
    pub login_network: Option<Reference>,
    /// The controller's CPUs [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub controller_cpus: Option<u32>,
    /// The controller's memory [default: 4GiB]
    #[arg(long, value_name = "SIZE")]
    pub controller_memory: Option<Size>,
}

impl Vms {
    /// An option that is not given stays as it was in an `earlier` deploy, or else has its default.
    pub fn controller(&self, earlier: Option<&ControllerVm>) -> ControllerVm {
        let usual =
            earlier.cloned().unwrap_or(ControllerVm { cpus: 2, memory_mib: 4 << 10, login_network: None, image: None });
        ControllerVm {
            cpus: self.controller_cpus.unwrap_or(usual.cpus),
            memory_mib: self.controller_memory.map_or(usual.memory_mib, Size::mib),
            login_network: self.login_network.as_ref().map(Reference::as_typed).or(usual.login_network),
            image: usual.image,
        }
    }
}

/// The options that are not about the controller's VM alone.
#[derive(Args, Default)]
#[command(next_help_heading = "The VMs")]
pub struct EveryVm {
    /// The oneburst image, by name or id; `deploy` also takes an https URL [default: oneburst]
    #[arg(long)]
    pub image: Option<Reference>,
    /// The virtual network, by name or id; with OneFlow it must reach OneGate [default: the only one]
    #[arg(long)]
    pub network: Option<Reference>,
    /// A public key that lets you in as root [default: the SSH key of your OpenNebula account]
    #[arg(long, value_name = "FILE")]
    pub ssh_key: Option<PathBuf>,
    /// The size of each VM's disk [default: 20GiB]
    #[arg(long, value_name = "SIZE")]
    pub disk: Option<Size>,
    /// The memory of a worker whose pool sets none [default: 4GiB]
    #[arg(long, value_name = "SIZE")]
    pub worker_memory: Option<Size>,
    /// Which PCI devices are the GPUs, as `lspci -d` takes it [default: 10de::0302, any NVIDIA 3D controller]
    #[arg(long, value_name = "VENDOR:DEVICE:CLASS", value_parser = parse_gpu)]
    pub gpu: Option<Json>,
    /// The CPU that VMs see; hosts without KVM, or of several kinds, need a named model [default: host-passthrough]
    #[arg(long, value_name = "MODEL", value_parser = plain_value)]
    pub cpu_model: Option<String>,
    /// Boot this pool, or `controller`, by UEFI on a q35 machine, as pools with GPUs always do
    #[arg(long, value_name = "ROLE")]
    pub uefi: Vec<String>,
    /// The hosts' UEFI firmware [default: libvirt's choice; on 6.10 /usr/share/OVMF/OVMF_CODE.fd]
    #[arg(long, value_name = "PATH", value_parser = plain_value)]
    pub uefi_firmware: Option<String>,
}

impl EveryVm {
    pub fn image(&self) -> Reference {
        self.image.clone().unwrap_or_else(|| Reference::Name(USUAL_IMAGE.to_owned()))
    }

    /// An option that is not given stays as it was in an `earlier` deploy, or else has its default.
    pub fn settle(&self, earlier: Option<&VmOptions>) -> Result<VmOptions, Error> {
        let usual = earlier.cloned().unwrap_or_else(|| VmOptions {
            image: self.image().as_typed(),
            disk_mib: 20 << 10,
            worker_memory_mib: 4 << 10,
            cpu_model: "host-passthrough".to_owned(),
            gpu: json!({ "VENDOR": "10de", "CLASS": "0302" }),
            uefi: Vec::new(),
            uefi_firmware: None,
            ssh_key: None,
        });
        Ok(VmOptions {
            image: self.image.as_ref().map_or(usual.image, Reference::as_typed),
            disk_mib: self.disk.map_or(usual.disk_mib, Size::mib),
            worker_memory_mib: self.worker_memory.map_or(usual.worker_memory_mib, Size::mib),
            cpu_model: self.cpu_model.clone().unwrap_or(usual.cpu_model),
            gpu: self.gpu.clone().unwrap_or(usual.gpu),
            uefi: if self.uefi.is_empty() { usual.uefi } else { self.uefi.clone() },
            uefi_firmware: self.uefi_firmware.clone().or(usual.uefi_firmware),
            ssh_key: self
                .ssh_key
                .as_deref()
                .map(read_ssh_key)
                .transpose()?
                .map(|key| key.to_string())
                .or(usual.ssh_key),
        })
    }
}
