//! What can keep a worker out of the cluster. Each message names the cause and what to do.

use std::net::SocketAddrV4;

use oneburst_model::VmId;
use oneburst_slurm::Version;

use crate::hardware::HardwareError;

#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("waiting for OneGate: {0}")]
    OneGate(#[from] oneburst_onegate::Error),
    #[error("waiting for the service to have a VM in a role named `controller`")]
    NoController,
    #[error("waiting for the controller (VM {0}) to publish the Munge key and the cluster record")]
    NotPublished(VmId),
    #[error("this VM is the controller: run `oneburst doctor` here")]
    IsController,
    #[error(
        "the context has no valid {0}, so this VM cannot call the controller. If an earlier release made this VM, it \
         keeps its jobs, and an upgraded controller replaces it when they have ended"
    )]
    MissingVariable(&'static str),
    #[error(
        "no usable answer from the controller's agent at {address} ({cause}): it is down, or a firewall or security \
         group closes port {}",
        address.port()
    )]
    Unreachable { address: SocketAddrV4, cause: String },
    #[error("the controller refuses this VM: {0}")]
    Refused(String),
    #[error("waiting for the controller: {0}")]
    NotAdmittedYet(String),
    #[error("waiting, since the cluster's budget is spent, or it is being stopped")]
    PoolClosed,
    #[error(
        "cannot reach port {} of the controller at {} ({cause}): \
         slurmctld is down, or a firewall or security group closes the port",
        address.port(),
        address.ip()
    )]
    PortClosed { address: SocketAddrV4, cause: std::io::Error },
    #[error(
        "the clock of this VM differs from the controller's, so Munge would refuse its credentials. Synchronise both \
         clocks to within five minutes"
    )]
    ClockSkew,
    #[error("this VM has been suspended, and cannot set its clock ({0}): its agent's unit needs CAP_SYS_TIME")]
    ClockStopped(nix::Error),
    #[error("this VM has Slurm {own}, which the controller's {controllers} refuses: upgrade the controller first")]
    NewerSlurm { own: Version, controllers: Version },
    #[error("this VM's Slurm cannot read the site's settings: {0}")]
    SiteSettings(String),
    #[error("slurmd did not register: {0}")]
    NotRegistered(String),
    #[error("this VM takes no jobs until it has its users and mounts: {0}")]
    UsersAndMounts(String),
    #[error(transparent)]
    Record(#[from] oneburst_protocol::RecordError),
    #[error(transparent)]
    Hardware(#[from] HardwareError),
    #[error(transparent)]
    Vm(#[from] oneburst_appliance::Error),
    #[error(transparent)]
    Guest(#[from] oneburst_appliance::guest::Error),
    #[error(transparent)]
    Slurm(#[from] oneburst_slurm::Error),
}

impl Obstacle {
    /// Whether it passes by itself in the ordinary course of a deployment, and so is no problem to report.
    pub fn is_ordinary(&self) -> bool {
        use Obstacle::{NoController, NotAdmittedYet, NotPublished, OneGate, PoolClosed};
        matches!(self, OneGate(_) | NoController | NotPublished(_) | NotAdmittedYet(_) | PoolClosed)
    }
}

/// Logs the failure of something that is tried again and again, each time that its message changes.
#[derive(Default)]
pub struct ErrorLog {
    last: Option<String>,
}

impl ErrorLog {
    pub fn error(&mut self, message: String) {
        if self.is_new(&message) {
            tracing::error!("{message}");
        }
    }

    /// Returns the obstacle's message if it is a problem to report.
    pub fn obstacle(&mut self, obstacle: &Obstacle) -> Option<String> {
        let message = obstacle.to_string();
        if !obstacle.is_ordinary() {
            self.error(message.clone());
            return Some(message);
        }
        if self.is_new(&message) {
            tracing::info!("{message}");
        }
        None
    }

    pub fn last(&self) -> Option<&str> {
        self.last.as_deref()
    }

    pub fn clear(&mut self) {
        self.last = None;
    }

    fn is_new(&mut self, message: &str) -> bool {
        self.last.replace(message.to_owned()).as_deref() != Some(message)
    }
}
