//! Where a command talks to its user.

use std::fmt::Display;
use std::io::{self, BufRead, Write};

use serde_json::Value as Json;

use crate::Error;

pub struct Console<'a> {
    /// Results, which a script may read.
    pub output: &'a mut (dyn Write + Send),
    /// Progress, remarks and questions.
    pub messages: &'a mut (dyn Write + Send),
    pub answers: &'a mut (dyn BufRead + Send),
}

impl Console<'_> {
    pub(crate) fn print(&mut self, result: impl Display) -> Result<(), Error> {
        match writeln!(self.output, "{result}") {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::Output(cause)),
            _ => Ok(()),
        }
    }

    /// Prints a result in the form that `--json` has chosen.
    pub(crate) fn print_either(&mut self, as_json: bool, json: Json, text: impl Display) -> Result<(), Error> {
        if as_json { self.print(format!("{json:#}")) } else { self.print(text) }
    }

    /// A closed terminal is no reason to leave a deployment half done.
    pub(crate) fn say(&mut self, message: impl Display) {
        let _ = writeln!(self.messages, "{message}");
    }

    /// Asks a question. Only a plain yes counts, and no input at all is a no.
    pub fn confirm(&mut self, question: impl Display) -> bool {
        let answer = self.ask(format!("{question} [y/N]")).unwrap_or_default();
        matches!(answer.to_ascii_lowercase().as_str(), "y" | "yes")
    }

    /// `None` for an empty answer.
    pub(crate) fn ask(&mut self, question: impl Display) -> Option<String> {
        let _ = write!(self.messages, "{question} ").and_then(|()| self.messages.flush());
        let mut answer = String::new();
        if self.answers.read_line(&mut answer).unwrap_or(0) == 0 {
            self.say("");
        }
        Some(answer.trim().to_owned()).filter(|answer| !answer.is_empty())
    }
}
