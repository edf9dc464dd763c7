//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, value_parser};
use oneburst_cluster::Size;

use crate::Error;
use crate::authority::Authority;
use crate::template::{GpuModel, Reference, Release, plain_value};

#[derive(Subcommand)]
pub enum Command {
    /// Write the VM template and the OneFlow service template for a cluster file
    #[command(after_help = "Example:\n  oneburst template cluster.toml --output templates --vm-template 12")]
    Template(Box<Template>),
    /// Start a cluster on OpenNebula, and print how to log in
    #[command(after_help = "Example:\n  oneburst deploy cluster.toml --network private --ssh-key id_ed25519.pub")]
    Deploy(Box<Deploy>),
    /// End a cluster, with its VMs and their disks
    #[command(after_help = "Example:\n  oneburst destroy cluster.toml --yes")]
    Destroy(Box<Destroy>),
}

#[derive(Args)]
pub struct Template {
    /// The cluster file
    pub(crate) file: PathBuf,
    /// Where to write NAME.vm.tmpl and NAME.service.json, NAME being the cluster file's
    #[arg(long, short, default_value = ".", value_name = "DIR")]
    pub(crate) output: PathBuf,
    /// Which OpenNebula is to read them
    #[arg(long, default_value = "7", value_name = "VERSION")]
    pub(crate) opennebula: Release,
    /// The id that `onetemplate create` gave the VM template, for the service template to name
    #[arg(long, value_name = "ID")]
    pub(crate) vm_template: Option<u32>,
    /// Whose image it is, where --image is a name [default: oned is asked, if you have credentials]
    #[arg(long, value_name = "USER", value_parser = plain_value)]
    pub(crate) image_owner: Option<String>,
    #[command(flatten)]
    pub(crate) vms: Vms,
    #[command(flatten)]
    pub(crate) access: Access,
}

#[derive(Args)]
pub struct Deploy {
    /// The cluster file
    pub(crate) file: PathBuf,
    /// Check everything and show what would be made, but change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// How long to wait for the cluster, which goes on starting afterwards
    #[arg(long, default_value = "20m", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) timeout: Duration,
    #[command(flatten)]
    pub(crate) vms: Vms,
    #[command(flatten)]
    pub(crate) access: Access,
}

#[derive(Args)]
pub struct Destroy {
    /// The cluster file
    pub(crate) file: PathBuf,
    /// Do not ask
    #[arg(long, short)]
    pub(crate) yes: bool,
    /// Pull the plug at once, where VMs otherwise get a minute to shut down
    #[arg(long)]
    pub(crate) hard: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// How long to wait for the VMs to end
    #[arg(long, default_value = "10m", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) timeout: Duration,
    #[command(flatten)]
    pub(crate) access: Access,
}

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

#[derive(Args)]
#[command(next_help_heading = "OpenNebula")]
pub struct Access {
    /// A file that holds USER:PASSWORD [default: ~/.one/one_auth]
    #[arg(long, env = "ONE_AUTH", hide_env_values = true, value_name = "FILE")]
    pub auth: Option<std::ffi::OsString>,
    /// oned's address [default: that in ~/.one/one_endpoint, or http://localhost:2633/RPC2]
    #[arg(long, env = "ONE_XMLRPC", hide_env_values = true, value_name = "URL")]
    pub endpoint: Option<String>,
    /// OneFlow's address [default: that in ~/.one/oneflow_endpoint, or http://localhost:2474]
    #[arg(long, env = "ONEFLOW_URL", hide_env_values = true, value_name = "URL")]
    pub oneflow: Option<String>,
    /// A PEM file with the private authority of the front-end's certificates; the VMs trust it for OneGate too
    #[arg(long, value_name = "FILE")]
    pub ca: Option<PathBuf>,
}

impl Access {
    pub(crate) fn authority(&self) -> Result<Option<Authority>, Error> {
        self.ca.as_deref().map(Authority::read).transpose()
    }
}
