//! OpenNebula as a VM sees it: the context that it boots with, a typed client for OneGate, and OneFlow's rules.
//!
//! ```no_run
//! # async fn list() -> Result<(), Box<dyn std::error::Error>> {
//! use oneburst_onegate::{Client, Context};
//!
//! let dir = std::path::Path::new("/run/context");
//! let client = Client::from_context(&Context::load(dir)?, dir)?;
//! for role in client.service().await?.roles {
//!     println!("{}: {} VMs", role.name, role.members.len());
//! }
//! # Ok(()) }
//! ```

mod client;
mod context;
mod error;
mod message;
pub mod oneflow;
mod reply;
mod service;
mod service_state;
mod value;

pub use client::{AUTHORITY_VARIABLE, Action, Client};
pub use context::{Context, ContextError, is_name_char, read_at_most};
pub use error::{Error, Result};
pub use message::plain_message;
pub use service::{Member, Role, Service, Vm};
pub use service_state::ServiceState;
pub use value::{Value, ValueError};
