//! What `deploy`, `destroy` and the controller agree on, in a cluster whose controller talks to oned itself.
//!
//! Such a cluster has a random id, which is in the [`names`] of its VMs and its tokens. `deploy` describes it in a
//! [`Deployment`], which the controller's context carries and the cluster's [`Register`] keeps. Every VM is made from a
//! [`Recipe`], and found again by a [`Roster`].

pub mod copies;
pub mod data_disks;
mod deployment;
pub mod names;
mod recipe;
mod register;
mod reservations;
mod roster;
mod spare_disks;
mod witness;

pub use deployment::{CloudAccess, ControllerVm, Deployment, TOKENS_VARIABLE, Tokens, VmOptions};
pub use recipe::{Catalogue, MOST_GPUS, Recipe, SSH_KEY_VARIABLE, VmChoices, WORKER_CPUS, check_input};
pub use register::Register;
pub use reservations::Reservations;
pub use roster::{MADE_AS, Member, Roster};
pub use witness::Witness;
