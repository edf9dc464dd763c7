//! What the controller and its workers say to each other.
//!
//! Each worker and login node keeps one WebSocket open to the controller, over TLS. It sends a [`Report`] as it connects
//! and whenever that changes, and the controller sends an [`Assignment`] whenever the VM's part in the cluster changes.
//! Both are JSON, in text messages. At rest only the worker's pings and their pongs travel.
//!
//! A VM names itself in [`VM_HEADER`], and proves that with a bearer token from its context: its join token with the
//! direct provider, and its OneGate token with OneFlow. A refusal is HTTP 401 or 503, with a sentence as its body.
//!
//! A release that changes the meaning of a message takes another [`PATH`]. Unknown fields are skipped.

mod assignment;
mod changes;
mod record;
mod report;
pub mod usage;

use std::time::Duration;

pub use assignment::{Assignment, Role, Settings};
pub use changes::Changes;
pub use oneburst_model::worker::WorkerState;
pub use record::{ClusterRecord, RecordError};
pub use report::Report;

/// The route that is upgraded to the WebSocket. A new connection of a VM replaces its last.
pub const PATH: &str = "/v1/assignments";
/// Answers 204 to a good credential, and leaves the VM's connection alone.
pub const CHECK_PATH: &str = "/v1/check";
pub const VM_HEADER: &str = "x-oneburst-vm";

/// How often a worker sends a ping.
pub const HEARTBEAT: Duration = Duration::from_millis(500);
/// Either side gives the connection up after this long without a frame.
pub const CONNECTION_TIMEOUT: Duration = Duration::from_secs(15);

pub const MAX_REPORT_BYTES: usize = 64 << 10;
pub const MAX_ASSIGNMENT_BYTES: usize = 64 << 20;
/// Limit on the [addresses](Report::addresses) of one VM.
pub const MAX_ADDRESSES: usize = 32;
