//! Clients of oned's XML-RPC and of OneFlow's REST API, for those who have an OpenNebula account.

mod authority;
mod client;
mod error;
mod oned;
mod oneflow;
mod server;

pub use authority::Authority;
pub use client::{Access, Cloud};
pub use error::Error;
pub use oned::{Entry, User, Vm};
pub use oneflow::{Role, Service};
pub use server::Server;
