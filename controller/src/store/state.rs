//! The part of the planner's memory that outlives the agent.

use std::path::Path;

use oneburst_appliance::files::{self, PRIVATE};
use serde::{Deserialize, Serialize};

use crate::plan::Memory;

const FILE: &str = "state.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<M> {
    version: u32,
    #[serde(flatten)]
    memory: M,
}

pub fn load(dir: &Path) -> Memory {
    let path = dir.join(FILE);
    let Ok(json) = std::fs::read(&path) else { return Memory::default() };
    let problem = match serde_json::from_slice(&json) {
        Ok(Stored { version: VERSION, memory }) => return memory,
        Ok(Stored { version, .. }) => format!("it is of version {version}, from a later release"),
        Err(error) => error.to_string(),
    };
    tracing::warn!("starting without {}, so back-offs and boot times are forgotten: {problem}", path.display());
    Memory::default()
}

pub fn save(dir: &Path, memory: &Memory) -> oneburst_appliance::Result<()> {
    let json = serde_json::to_vec(&Stored { version: VERSION, memory }).expect("its maps have text for keys");
    files::write(dir.join(FILE), json, PRIVATE).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"pools":{"gpu":{"asked_at":5,"boot_millis":70000,"failure":{"rounds":2,"at":6,"retry_at":9,"cause":"VM 7 failed to boot"},"scouting":false,"nudged_at":0}},"request":{"pool":"gpu","to":3,"at":5}}"#;

    #[test]
    fn version_1_opens_whole() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(FILE), VERSION_1).unwrap();
        let memory = load(dir.path());
        std::fs::remove_file(dir.path().join(FILE)).unwrap();
        save(dir.path(), &memory).unwrap();
        assert_eq!(std::fs::read_to_string(dir.path().join(FILE)).unwrap(), VERSION_1);
    }

    #[test]
    fn a_damaged_or_later_file_is_as_good_as_none() {
        let dir = tempfile::tempdir().unwrap();
        for content in [&VERSION_1[..40], &VERSION_1.replace("\"version\":1", "\"version\":2")] {
            std::fs::write(dir.path().join(FILE), content).unwrap();
            assert_eq!(load(dir.path()), Memory::default());
        }
    }
}
