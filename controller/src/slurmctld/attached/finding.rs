//! One thing that `attach check` has to say.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::config::Setup;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Obstacle,
    Warning,
    /// oneburst sees to it.
    Note,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub level: Level,
    /// A fixed word, for scripts.
    pub topic: &'static str,
    pub problem: String,
    /// What to do, as a sentence that leads up to the `line`.
    pub advice: String,
    pub file: Option<PathBuf>,
    /// The line to add to the `file`, or to put in place of the one with the same key.
    pub line: Option<String>,
}

impl Finding {
    pub fn new(level: Level, topic: &'static str, problem: impl ToString) -> Self {
        Self { level, topic, problem: problem.to_string(), advice: String::new(), file: None, line: None }
    }

    pub fn obstacle(topic: &'static str, problem: impl ToString) -> Self {
        Self::new(Level::Obstacle, topic, problem)
    }

    pub fn advising(self, advice: impl ToString) -> Self {
        Self { advice: advice.to_string(), ..self }
    }

    pub fn with_line(self, file: &Path, line: impl ToString) -> Self {
        Self { file: Some(file.to_owned()), line: Some(line.to_string()), ..self }
    }

    /// The line goes in the table `[attach]`.
    pub fn with_setting(self, line: impl ToString) -> Self {
        self.with_line(&Setup::local_file(), line)
    }

    pub fn is_obstacle(&self) -> bool {
        self.level == Level::Obstacle
    }

    fn place(&self) -> Option<String> {
        let table = if self.file.as_ref()? == &Setup::local_file() && !self.line.as_ref()?.starts_with('[') {
            ", under [attach]"
        } else {
            ""
        };
        Some(format!("In {}{table}:", self.file.as_ref()?.display()))
    }

    /// For `status` and `config check`.
    pub fn on_one_line(&self) -> String {
        let line = self.place().zip(self.line.as_ref()).map(|(place, line)| format!("{place} `{line}`"));
        let parts = [Some(format!("{}.", self.problem)), Some(self.advice.clone()), line];
        parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Obstacle => "obstacle",
            Level::Warning => "warning",
            Level::Note => "note",
        };
        writeln!(f, "{level} ({}): {}.", self.topic, self.problem)?;
        if !self.advice.is_empty() {
            writeln!(f, "  {}", self.advice)?;
        }
        self.place().zip(self.line.as_ref()).map_or(Ok(()), |(place, line)| writeln!(f, "  {place}\n    {line}"))
    }
}
