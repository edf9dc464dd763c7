//! How `oneburst usage` on a login node reaches the record, which is on the controller and too large to copy.
//!
//! The command writes its query as one line to the agent's [socket](socket_path). The agent opens a WebSocket to
//! [`PATH`], sends a [`Question`], and hands the one message that comes back to the command. That is the JSON of a
//! `Result` whose error is a sentence. The agent reads neither the query nor the answer.

use std::path::{Path, PathBuf};
use std::time::Duration;

use oneburst_appliance::RUN_DIR;
use serde::{Deserialize, Serialize};

pub const PATH: &str = "/v1/usage";
pub const MAX_QUERY_BYTES: usize = 4 << 10;
/// The controller may have years of rows to add up, and a slow directory to ask.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// Only a login node has it, and every user can call there.
pub fn socket_path() -> PathBuf {
    Path::new(RUN_DIR).join("usage.sock")
}

#[derive(Serialize, Deserialize)]
pub struct Question {
    /// Who asks, as the login node's kernel has told its agent.
    pub uid: u32,
    pub query: String,
}
