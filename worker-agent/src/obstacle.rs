//! What can keep a worker out of the cluster. Each message names the cause and what to do.

use std::net::SocketAddrV4;

use oneburst_model::VmId;
use oneburst_slurm::{NodeName, Version};

use crate::hardware::HardwareError;

#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("waiting for OneGate: {0}")]
    Gate(#[from] oneburst_onegate::Error),
    #[error("{}", .0.of_a_channel())]
    Channel(oneburst_onegate::Error),
    #[error("waiting for the service to have a VM in a role named `controller`")]
    NoController,
    #[error("waiting for the controller (VM {0}) to publish the Munge key and the cluster record")]
    NotPublished(VmId),
    #[error("waiting, since the cluster's budget is spent, or it is being stopped")]
    Closed,
    #[error("the software is installed, and the joining begins again")]
    Installed,
    #[error("this VM cannot be a worker: {0}")]
    NoPool(String),
    #[error(
        "wrong Munge key: the published SLURM_MUNGE_KEY is not the key that the controller uses. \
         The controller puts it right within a minute; if it does not, see whether its agent runs"
    )]
    WrongKey,
    #[error(
        "cannot reach port {} of the controller at {} ({cause}): \
         slurmctld is down, or a firewall or security group closes the port",
        address.port(),
        address.ip()
    )]
    PortClosed { address: SocketAddrV4, cause: std::io::Error },
    #[error(
        "the clock of this VM differs from the controller's: the Munge key is right, yet slurmctld and this VM \
         refuse each other's credentials. Synchronise both clocks to within five minutes"
    )]
    ClockSkew,
    #[error("this VM has been suspended, and cannot set its clock ({0}): its agent's unit needs CAP_SYS_TIME")]
    ClockStopped(nix::Error),
    #[error("this VM has Slurm {own}, which the controller's {controllers} refuses: upgrade the controller first")]
    NewerSlurm { own: Version, controllers: Version },
    #[error("this VM's Slurm cannot read the site's settings: {0}")]
    SiteSettings(String),
    #[error("the node names {0} and {1} both belong to other machines")]
    NameTaken(NodeName, NodeName),
    #[error("slurmd did not register: {0}")]
    NotRegistered(String),
    #[error("this VM takes no jobs until it has its users and mounts: {0}")]
    Site(#[from] oneburst_services::Error),
    #[error("this VM takes no jobs until the other VMs have its name and it has its firewall: {0}")]
    Names(String),
    #[error(transparent)]
    Hardware(#[from] HardwareError),
    #[error(transparent)]
    Vm(#[from] oneburst_appliance::Error),
    #[error(transparent)]
    Slurm(#[from] oneburst_slurm::Error),
}

impl Obstacle {
    /// The obstacle in the words for what this VM talks to.
    pub fn met_by(self, gate: &oneburst_onegate::Client) -> Self {
        match self {
            Self::Gate(error) if gate.is_channel() => Self::Channel(error),
            other => other,
        }
    }

    /// Whether it passes by itself in the ordinary course of a deployment.
    pub fn is_ordinary(&self) -> bool {
        use Obstacle::{Channel, Closed, Gate, Installed, NoController, NotPublished};
        matches!(self, Gate(_) | Channel(_) | NoController | NotPublished(_) | Closed | Installed)
    }
}
