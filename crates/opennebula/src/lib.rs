//! Clients of oned's XML-RPC and of OneFlow's REST API, for those who have an OpenNebula account.

mod account;
mod authority;
mod client;
pub mod direct;
mod error;
mod oned;
mod oneflow;
mod quota;
mod reference;
mod server;
mod storage;
pub mod template_text;
mod vms;
pub mod xml;

pub use account::{Account, Token};
pub use authority::Authority;
pub use client::{Access, Cloud, credentials};
pub use error::{Error, listed};
pub use oned::{Entry, User, reservation_prefix};
pub use oneflow::{Role, Service};
pub use quota::{Cost, Quotas};
pub use reference::{Reference, choose, plain_value};
pub use server::Server;
pub use storage::{BackupSchedule, Datastore, DatastoreKind, Disk, Image, ImageState, Phase, VmDisks};
pub use vms::{Vm, VmRecord};
