//! Something that `status` reports and the log names once.

use crate::Subpool;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub subject: Subject,
    /// A sentence that names the cause and what to do.
    pub text: String,
}

/// What a problem is about. It stays the same while a countdown changes the problem's text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    BackOff {
        subpool: Subpool,
        failed_requests: u32,
    },
    Booking {
        name: String,
        missing_nodes: u32,
    },
    FailingStep {
        step: String,
    },
    /// Any other problem, which its message identifies.
    Message(String),
}

impl Problem {
    pub fn new(text: impl Into<String>) -> Self {
        let text = text.into();
        Self { subject: Subject::Message(text.clone()), text }
    }

    /// For an error that may quote a daemon's log, where the time and the process id differ at each attempt.
    pub fn from_error(error: impl ToString) -> Self {
        let text = error.to_string();
        Self { subject: Subject::Message(text.replace(|c: char| c.is_ascii_digit(), "")), text }
    }
}
