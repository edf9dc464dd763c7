//! Whether `/home` and the state disk have room left.

use std::time::Duration;

use oneburst_model::persistent_state::STATE_MOUNT;

use crate::guest::storage::{HOME, mounted_at};

/// `/home` may be a mount whose server is gone, so another program asks it, for this long.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// Less than this much of the blocks or of the inodes is nearly full,
const NEARLY_FULL_PERCENT: u64 = 5;
/// unless that is still plenty, as on a large file server.
const PLENTY_OF_BYTES: u64 = 100 << 30;
const PLENTY_OF_INODES: u64 = 1_000_000;
const NO_BYTES: u64 = 1 << 20;

/// A file system's size, and what an ordinary user can still take of it.
pub struct Room {
    pub bytes: u64,
    pub free_bytes: u64,
    inodes: u64,
    free_inodes: u64,
}

impl Room {
    /// `None` if the file system does not answer, which other checks report.
    pub async fn at(place: &str) -> Option<Self> {
        let mut stat = oneburst_model::program::command("stat");
        stat.args(["--file-system", "--format=%S %b %a %c %d", "--", place]);
        let said = oneburst_model::program::run(&mut stat, ANSWER_LIMIT).await.ok()?;
        let numbers: Vec<u64> = said.split_whitespace().map(|number| number.parse().ok()).collect::<Option<_>>()?;
        let [block_size, blocks, free_blocks, inodes, free_inodes] = numbers.try_into().ok()?;
        Some(Self { bytes: blocks * block_size, free_bytes: free_blocks * block_size, inodes, free_inodes })
    }

    /// It names no changing figure, so that it is logged once. A file system that has no fixed size reports none.
    fn shortage(&self) -> Option<String> {
        let is_scarce = |free: u64, all: u64, plenty: u64| free < plenty && free < all / 100 * NEARLY_FULL_PERCENT;
        if self.bytes > 0 && self.free_bytes < NO_BYTES {
            Some("is full".to_owned())
        } else if self.inodes > 0 && self.free_inodes == 0 {
            Some("is full: it has no inodes left for new files".to_owned())
        } else if is_scarce(self.free_bytes, self.bytes, PLENTY_OF_BYTES) {
            Some(format!("is nearly full, with less than {NEARLY_FULL_PERCENT}% of its space left"))
        } else if is_scarce(self.free_inodes, self.inodes, PLENTY_OF_INODES) {
            Some(format!("is nearly full, with less than {NEARLY_FULL_PERCENT}% of its inodes left"))
        } else {
            None
        }
    }
}

/// One sentence for each of the controller's file systems that is full or nearly so.
pub async fn shortages() -> Vec<String> {
    let has_disks = mounted_at(STATE_MOUNT).is_some();
    let grow = |key| format!("raise `{key}` under [state] and run `oneburst deploy`");
    let mut found = Vec::new();
    if let Some(shortage) = Room::at(HOME).await.and_then(|room| room.shortage()) {
        let advice =
            if has_disks && !crate::guest::storage::is_shared(HOME) { grow("home") } else { "grow it".to_owned() };
        found.push(format!(
            "{HOME} {shortage}. Jobs lose what they cannot write: delete files (`du -xs /home/*`), or {advice}"
        ));
    }
    if has_disks && let Some(shortage) = Room::at(STATE_MOUNT).await.and_then(|room| room.shortage()) {
        let advice = format!("delete files in /root, /var/local or /var/backups/oneburst, or {}", grow("size"));
        found.push(format!("the state disk {shortage}. The queue and the users are saved there: {advice}"));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lack_of_space_or_of_inodes_counts_and_a_twentieth_of_a_huge_server_does_not() {
        const GIB: u64 = 1 << 30;
        let shortage = |gib: u64, free_gib: u64, inodes, free_inodes| {
            Room { bytes: gib * GIB, free_bytes: free_gib * GIB, inodes, free_inodes }.shortage().unwrap_or_default()
        };
        assert_eq!(shortage(100, 0, 1000, 900), "is full");
        assert!(shortage(100, 4, 1000, 900).contains("5% of its space"));
        assert!(shortage(100, 50, 1000, 0).contains("no inodes"));
        assert!(shortage(100, 50, 1000, 49).contains("5% of its inodes"));
        assert_eq!([shortage(100, 6, 1000, 60), shortage(100_000, 400, 0, 0), shortage(0, 0, 0, 0)], ["", "", ""]);
    }
}
