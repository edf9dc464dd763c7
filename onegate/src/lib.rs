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
mod error;
mod pinning;
mod reply;
mod service;
mod value;

pub use client::{AUTHORITY_VARIABLE, Action, Client};
pub use error::{Error, Result};
#[cfg(feature = "emulator")]
pub use oneburst_emulator as emulator;
pub use oneburst_model::{ServiceId, VmId, VmState};
pub use oneburst_onegate_types::{Context, ContextError, ServiceState, plain_message};
pub use service::{Member, Role, Service, Vm};
pub use value::{Value, ValueError};
