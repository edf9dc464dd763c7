//! What OneGate's client and its emulator share. Programs take these from `oneburst-onegate`, which re-exports both.

mod context;
mod message;
mod service_state;

pub use context::{Context, ContextError, is_name_char, read_at_most};
pub use message::plain_message;
pub use service_state::ServiceState;
