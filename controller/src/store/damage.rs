//! Finds the agent's own files that are damaged, moves them aside, and names them until they are deleted.

use std::path::{Path, PathBuf};

/// What a damaged file's name is given in front.
pub const PREFIX: &str = "damaged.";

pub struct StateFile {
    pub name: String,
    /// Whether this is what version 1 of the file looks like.
    pub is_whole: fn(&[u8]) -> bool,
    /// What it means that the file is lost.
    pub loss: &'static str,
    /// Whether the administrator may have something to mend.
    pub is_a_problem: bool,
}

impl StateFile {
    fn aside(&self, dir: &Path) -> PathBuf {
        dir.join(format!("{PREFIX}{}", self.name))
    }

    /// To be called before the file is loaded. One from a later release is not damaged.
    pub fn move_aside_if_damaged(&self, dir: &Path) {
        let path = dir.join(&self.name);
        let Ok(json) = std::fs::read(&path) else { return };
        let version = || serde_json::from_slice::<serde_json::Value>(&json).ok()?["version"].as_u64();
        if !(self.is_whole)(&json) && version().is_none_or(|version| version <= 1) {
            tracing::warn!("{} is damaged: {}", path.display(), self.loss);
            // If this fails, the file is still taken for a missing one.
            std::fs::rename(&path, self.aside(dir)).ok();
        }
    }

    pub fn report(&self, dir: &Path) -> Option<String> {
        let (path, aside) = (dir.join(&self.name), Some(self.aside(dir)).filter(|aside| aside.exists())?);
        Some(format!(
            "{} was damaged: {}. Delete {} when you have seen this",
            path.display(),
            self.loss,
            aside.display()
        ))
    }
}
