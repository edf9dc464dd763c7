//! The part of the planner's memory that outlives the agent.

use std::path::Path;

use oneburst_appliance::files::{self, PRIVATE};
use oneburst_model::Now;
use oneburst_planner::{Memory, StoredMemory};
use serde::{Deserialize, Serialize};

pub const FILE: &str = "state.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(flatten)]
    memory: StoredMemory,
}

pub fn is_whole(json: &[u8]) -> bool {
    serde_json::from_slice::<Stored>(json).is_ok()
}

pub fn load(dir: &Path, now: Now) -> Memory {
    let path = dir.join(FILE);
    let Ok(json) = std::fs::read(&path) else { return Memory::default() };
    let problem = match serde_json::from_slice(&json) {
        Ok(Stored { version: VERSION, memory }) => return Memory::from_stored(memory, now),
        Ok(Stored { version, .. }) => format!("it is of version {version}, from a later release"),
        Err(error) => error.to_string(),
    };
    tracing::warn!("starting without {}, so back-offs and boot times are forgotten: {problem}", path.display());
    Memory::default()
}

pub fn save(dir: &Path, memory: &Memory, now: Now) -> oneburst_appliance::Result<()> {
    let json = serde_json::to_vec(&Stored { version: VERSION, memory: memory.to_stored(now) })
        .expect("its maps have text for keys");
    files::write(dir.join(FILE), json, PRIVATE).map(drop)
}

#[cfg(test)]
mod tests {
    use oneburst_model::{Moment, Time};

    use super::*;

    const NOW: Now = Now { wall: Time(7), steady: Moment(7) };

    const VERSION_1: &str = r#"{"version":1,"pools":{"gpu":{"asked_at":5,"boot_millis":70000,"failure":{"rounds":2,"at":6,"retry_at":9,"cause":"VM 7 failed to boot"},"scouting":false,"nudged_at":0}},"request":{"pool":"gpu","to":3,"at":5}}"#;

    #[test]
    fn version_1_opens_whole() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(FILE), VERSION_1).unwrap();
        let memory = load(dir.path(), NOW);
        std::fs::remove_file(dir.path().join(FILE)).unwrap();
        save(dir.path(), &memory, NOW).unwrap();
        assert_eq!(std::fs::read_to_string(dir.path().join(FILE)).unwrap(), VERSION_1);
    }

    #[test]
    fn a_back_off_keeps_its_length_when_the_clock_has_been_set_back_since_it_was_stored() {
        let dir = tempfile::tempdir().unwrap();
        let ahead = VERSION_1.replace(r#""at":6,"retry_at":9"#, r#""at":3600006,"retry_at":3600009"#);
        std::fs::write(dir.path().join(FILE), ahead).unwrap();
        save(dir.path(), &load(dir.path(), NOW), NOW).unwrap();
        assert!(std::fs::read_to_string(dir.path().join(FILE)).unwrap().contains(r#""at":7,"retry_at":10"#));
    }

    #[test]
    fn a_damaged_or_later_file_is_as_good_as_none() {
        let dir = tempfile::tempdir().unwrap();
        for content in [&VERSION_1[..40], &VERSION_1.replace("\"version\":1", "\"version\":2")] {
            std::fs::write(dir.path().join(FILE), content).unwrap();
            assert_eq!(load(dir.path(), NOW), Memory::default());
        }
    }
}
