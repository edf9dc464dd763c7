//! The commands for a cluster file with `[clouds.NAME]`.
//!
//! The cluster's register is made first and deleted last. Its id is in the name of every VM and token, so a command that
//! is cut off leaves nothing that the next cannot find.
//!
//! Each command logs in to take the cluster's lock, and then reads everything again, since it may have waited for
//! another command.

mod cloud_login;
mod controller;
mod deploy;
mod destroy;
pub mod enrolment;
mod look_up;
mod needs;
mod plan;
mod standby;
mod stop;
mod upgrade;

use std::time::Duration;

use oneburst_model::ServiceId;
use oneburst_opennebula::direct::Register;

pub use self::cloud_login::CloudLogin;
pub use self::deploy::deploy;
pub use self::destroy::destroy;
pub use self::look_up::look_up;
pub use self::stop::{start, stop};
pub use self::upgrade::upgrade;
use super::holdings::Holdings;

/// A cluster that has its register, as one command works on it.
#[derive(Clone, Copy)]
struct Cluster<'a> {
    id: ServiceId,
    /// The first of the `logins`, which has the controller and the register.
    home: &'a CloudLogin,
    logins: &'a [CloudLogin],
    register: &'a Register,
    /// How long each of the command's waits may take.
    limit: Duration,
}

impl<'a> Cluster<'a> {
    fn new(logins: &'a [CloudLogin], register: &'a Register, limit: Duration) -> Self {
        Self { id: register.deployment.cluster, home: &logins[0], logins, register, limit }
    }

    fn holdings(&self) -> Holdings<'a> {
        self.home.holdings(&self.register.deployment.name)
    }
}
