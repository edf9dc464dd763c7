//! The command line.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand};
use oneburst_model::CloudName;
use oneburst_opennebula::{Authority, Cloud, Reference, plain_value};

use crate::Error;
use crate::template::{Release, Vms};

#[derive(Subcommand)]
pub enum Command {
    /// Write a cluster file that fits your OpenNebula account
    #[command(after_help = "Example:\n  oneburst init")]
    Init(Box<Init>),
    /// Make the image that a cluster's VMs boot
    #[command(subcommand, after_help = "Example:\n  oneburst image build cluster.toml")]
    Image(Image),
    /// Write the templates of the VMs, the OneFlow service and the data disks for a cluster file
    #[command(after_help = "Example:\n  oneburst template cluster.toml --output templates --vm-template 12")]
    Template(Box<Template>),
    /// Start a cluster on OpenNebula or change a running one, and print how to log in
    #[command(after_help = "Example:\n  oneburst deploy cluster.toml --network private --ssh-key id_ed25519.pub")]
    Deploy(Box<Deploy>),
    /// Replace the controller with one from a new image while jobs run on, and then refresh the pools
    #[command(after_help = "Example:\n  oneburst upgrade cluster.toml --image oneburst-2")]
    Upgrade(Box<Upgrade>),
    /// Let the running jobs end, release every VM, and keep the data and the waiting jobs
    #[command(after_help = "Example:\n  oneburst stop cluster.toml")]
    Stop(Box<Stop>),
    /// Bring a stopped cluster back
    #[command(after_help = "Example:\n  oneburst start cluster.toml")]
    Start(Box<Start>),
    /// End a cluster's VMs. Its data disks are kept for the next deploy
    #[command(after_help = "Example:\n  oneburst destroy cluster.toml --yes")]
    Destroy(Box<Destroy>),
}

#[derive(Args)]
pub struct Init {
    /// The cluster file. One that exists is never overwritten
    #[arg(default_value = "cluster.toml")]
    pub(crate) file: PathBuf,
    /// Ask nothing, and fail where there is no default
    #[arg(long, short)]
    pub(crate) yes: bool,
    /// The virtual network, by name or id [default: the only one]
    #[arg(long)]
    pub(crate) network: Option<Reference>,
    /// Your name on the cluster [default: as on this machine]
    #[arg(long, value_name = "NAME")]
    pub(crate) user: Option<String>,
    /// Your public key [default: the usual one in ~/.ssh, or else that of your OpenNebula account]
    #[arg(long, value_name = "FILE")]
    pub(crate) ssh_key: Option<PathBuf>,
    /// oned's address as VMs reach it [default: as this machine does]
    #[arg(long, value_name = "URL")]
    pub(crate) controller_endpoint: Option<String>,
    #[command(flatten)]
    pub(crate) access: Access,
}

#[derive(Subcommand)]
pub enum Image {
    /// Build it in the cloud, from this machine's programs and the file's packages and setup
    #[command(after_help = "Example:\n  oneburst image build cluster.toml")]
    Build(Box<BuildImage>),
}

const BUILD_TIMEOUT: &str = "2h";

#[derive(Args, Default)]
pub struct BuildImage {
    /// The cluster file
    pub(crate) file: PathBuf,
    /// The Debian 13 with one-context that does the work, by name, id or https URL [default: the marketplace's]
    #[arg(long, value_name = "IMAGE")]
    pub(crate) from: Option<Reference>,
    /// The new image's name [default: oneburst, with the date if that is taken]
    #[arg(long, value_parser = plain_value)]
    pub(crate) name: Option<String>,
    /// The virtual network, by name or id [default: the file's, or the only one]
    #[arg(long)]
    pub(crate) network: Option<Reference>,
    /// The CPU that the VMs see; hosts without KVM need a named model [default: host-passthrough]
    #[arg(long, value_name = "MODEL", value_parser = plain_value)]
    pub(crate) cpu_model: Option<String>,
    /// The Debian mirror to install from, which becomes the image's only source of packages
    #[arg(long, value_name = "URL")]
    pub(crate) mirror: Option<String>,
    /// Accept a mirror whose Release file has expired
    #[arg(long)]
    pub(crate) snapshot: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// How long it may take in each cloud
    #[arg(long, default_value = BUILD_TIMEOUT, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) timeout: Duration,
    #[command(flatten)]
    pub(crate) access: Access,
}

impl BuildImage {
    /// For the cluster that these `options` are to start.
    pub(crate) fn for_deploy(options: &Deploy) -> Self {
        Self {
            file: options.file.clone(),
            network: options.vms.every.network.clone(),
            cpu_model: options.vms.every.cpu_model.clone(),
            timeout: humantime::parse_duration(BUILD_TIMEOUT).expect("the default is a duration"),
            access: options.access.clone(),
            ..Self::default()
        }
    }
}

#[derive(Args)]
pub struct Ssh {
    /// The cluster file
    pub(crate) file: PathBuf,
    /// Anyone but root logs in to a login node, if there is one
    #[arg(long, short = 'l', default_value = "root", value_name = "NAME")]
    pub(crate) user: String,
    /// What to run. As with ssh, the cluster's shell reads it
    #[arg(last = true)]
    pub(crate) command: Vec<std::ffi::OsString>,
    #[command(flatten)]
    pub(crate) reach: Reach,
}

#[derive(Args)]
pub struct Reach {
    /// The private SSH key [default: ssh's own choice]
    #[arg(long, short, value_name = "FILE")]
    pub(crate) identity: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) access: Access,
}

#[derive(Args)]
pub struct Template {
    /// The cluster file
    pub(crate) file: PathBuf,
    /// Where to write NAME.vm.tmpl, NAME.service.json and the disks' NAME.*.image.tmpl, NAME being the cluster file's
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

#[derive(Args, Default)]
pub struct Deploy {
    /// The cluster file
    pub(crate) file: PathBuf,
    /// Agree to a change, to an endpoint without TLS, and to disks of which no copy can be made
    #[arg(long, short)]
    pub(crate) yes: bool,
    /// Start from the newest copy of the data disks, and set the disks themselves aside
    #[arg(long)]
    pub(crate) from_copy: bool,
    /// Start from data disks that may lack what the last controller wrote
    #[arg(long, conflicts_with = "from_copy")]
    pub(crate) accept_stale_disks: bool,
    /// Return as soon as a new cluster has been asked for
    #[arg(long)]
    pub(crate) no_wait: bool,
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
    /// Delete the data disks and their copies too, and so /home, the users and the job history
    #[arg(long)]
    pub(crate) delete_data: bool,
    /// Leave whatever the cluster has in this cloud, which cannot be reached
    #[arg(long, value_name = "NAME")]
    pub(crate) skip_cloud: Vec<CloudName>,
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

#[derive(Args)]
pub struct Upgrade {
    /// The cluster file
    pub(crate) file: PathBuf,
    /// The new oneburst image, by name, id or https URL
    #[arg(long)]
    pub(crate) image: Reference,
    /// Print the result as JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// How long the new controller may take, before the old image is brought back
    #[arg(long, default_value = "20m", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) timeout: Duration,
    #[command(flatten)]
    pub(crate) access: Access,
}

#[derive(Args)]
pub struct Stop {
    /// The cluster file
    pub(crate) file: PathBuf,
    /// Leave whatever the cluster has in this cloud, which cannot be reached
    #[arg(long, value_name = "NAME")]
    pub(crate) skip_cloud: Vec<CloudName>,
    /// How long to wait for the running jobs
    #[arg(long, default_value = "30days", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) timeout: Duration,
    #[command(flatten)]
    pub(crate) access: Access,
}

#[derive(Args)]
pub struct Start {
    /// The cluster file
    pub(crate) file: PathBuf,
    /// Agree to a change, to an endpoint without TLS, and to disks of which no copy can be made
    #[arg(long, short)]
    pub(crate) yes: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// How long to wait for the cluster, which goes on starting afterwards
    #[arg(long, default_value = "20m", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) timeout: Duration,
    #[command(flatten)]
    pub(crate) access: Access,
}

impl Deploy {
    /// With every option as it was at the last deploy.
    pub(crate) fn as_before(file: &Path, access: &Access, timeout: Duration, json: bool) -> Self {
        Self { file: file.to_owned(), access: access.clone(), timeout, json, ..Self::default() }
    }
}

#[derive(Args, Clone, Default)]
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
        Ok(self.ca.as_deref().map(Authority::read).transpose()?)
    }

    pub(crate) fn cloud(&self) -> Result<Cloud, Error> {
        Ok(Cloud::new(&oneburst_opennebula::Access {
            auth: self.auth.as_deref().map(Path::new),
            oned: self.endpoint.as_deref(),
            oneflow: self.oneflow.as_deref(),
            authority: self.authority()?,
        })?)
    }
}
