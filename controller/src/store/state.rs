//! The part of the planner's memory that outlives the agent.

use std::path::Path;

use oneburst_appliance::files::PRIVATE;
use oneburst_appliance::store::Store;
use oneburst_model::Now;
use oneburst_planner::{Memory, StoredMemory};

pub const FILE: &str = "state.json";
const VERSION: u32 = 1;

fn store(dir: &Path) -> Store<StoredMemory> {
    Store::new(dir.join(FILE), VERSION, PRIVATE)
}

/// The planner can do without a file that cannot be read. [`save`] then sets a damaged one aside, and fails for one from
/// a later release, so `status` reports both.
pub fn load(dir: &Path, now: Now) -> Memory {
    match store(dir).load() {
        Ok(stored) => stored.map(|memory| Memory::from_stored(memory, now)).unwrap_or_default(),
        Err(error) => {
            tracing::warn!("back-offs and boot times are forgotten: {error}");
            Memory::default()
        }
    }
}

pub fn save(dir: &Path, memory: &Memory, now: Now) -> anyhow::Result<()> {
    Ok(store(dir).save(&memory.to_stored(now))?)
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
    fn a_damaged_or_later_file_is_done_without_and_is_reported_and_kept() {
        let dir = tempfile::tempdir().unwrap();
        let load_and_save = |content: &str| {
            std::fs::write(dir.path().join(FILE), content).unwrap();
            assert_eq!(load(dir.path(), NOW), Memory::default());
            save(dir.path(), &Memory::default(), NOW)
        };
        load_and_save(&VERSION_1[..40]).unwrap();
        assert!(crate::store::damage::find_in([dir.path()]).warnings[0].contains("state.json was damaged"));

        let later = VERSION_1.replace("\"version\":1", "\"version\":2");
        assert!(load_and_save(&later).unwrap_err().to_string().contains("later release"));
        assert_eq!(std::fs::read_to_string(dir.path().join(FILE)).unwrap(), later);
    }
}
