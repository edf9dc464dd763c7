//! OpenNebula as a VM sees it: the context that it boots with, and a typed client for OneGate.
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
#[cfg(feature = "emulator")]
pub mod emulator;
mod error;
mod id;
mod message;
mod reply;
mod service;
mod state;
mod value;

pub use client::{AUTHORITY_VARIABLE, Action, Client};
pub use context::{Context, ContextError};
pub use error::{Error, Result};
pub use id::{ServiceId, VmId};
pub use message::plain_message;
pub use service::{Member, Role, Service, Vm};
pub use state::{ServiceState, VmState};
pub use value::{Value, ValueError};
