//! Lines of slurm.conf.

use std::fmt;

/// `Key=value` pairs on one line. Keys match in any letter case, as they do in Slurm.
#[derive(Clone, Debug, Default)]
pub struct ConfLine(Vec<(String, String)>);

impl ConfLine {
    pub fn new(key: &str, value: impl ToString) -> Self {
        Self::default().with(key, value)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known.eq_ignore_ascii_case(key)).map(|(_, value)| value.as_str())
    }

    /// Adds a pair, or replaces the value of one that is there.
    pub fn with(mut self, key: &str, value: impl ToString) -> Self {
        match self.0.iter_mut().find(|(known, _)| known.eq_ignore_ascii_case(key)) {
            Some((_, old)) => *old = value.to_string(),
            None => self.0.push((key.to_owned(), value.to_string())),
        }
        self
    }
}

impl fmt::Display for ConfLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (key, value)) in self.0.iter().enumerate() {
            // Slurm has no escape for a quote or a line break, and would read what follows as another setting.
            let value = value.replace(|c: char| c.is_control() || c == '"' || c == '\\', "").replace('#', r"\#");
            let quote = if value.is_empty() || value.contains(char::is_whitespace) { "\"" } else { "" };
            write!(f, "{}{key}={quote}{value}{quote}", if index == 0 { "" } else { " " })?;
        }
        Ok(())
    }
}
