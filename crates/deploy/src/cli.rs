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
    /// The new oneburst image, by name or id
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
