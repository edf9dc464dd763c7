//! Exchanges recorded from OpenNebula 7.4.0, one a line in `tests/recordings/`.
//!
//! Tokens are replaced by `<TOKEN:vm id>`. The extended view is cut down to the fields that the emulator shows, and
//! keeps its `TEMPLATE` only where that is the point.

use std::{fs, path::PathBuf};

use serde::Deserialize;
use serde_json::Value as Json;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    /// Seconds since the recording began.
    pub time: f64,
    pub note: String,
    /// Sent by an administrator to OneFlow, not by a VM to OneGate.
    #[serde(default)]
    pub oneflow: bool,
    pub method: String,
    pub path: String,
    pub vmid: Option<String>,
    pub token: Option<String>,
    /// The request's `Content-Type`.
    pub label: Option<String>,
    #[serde(default)]
    pub body: String,
    pub status: u16,
    /// An object, or a string where the body was not JSON.
    pub reply: Json,
}

pub fn folder() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/recordings")
}

pub fn load(name: &str) -> Vec<Exchange> {
    let text = fs::read_to_string(folder().join(format!("{name}.jsonl"))).unwrap();
    let exchanges: Vec<_> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!exchanges.is_empty(), "the recording {name} is empty");
    exchanges
}
