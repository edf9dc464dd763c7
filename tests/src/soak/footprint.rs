//! What an agent holds.

use crate::Lab;

#[derive(Clone, Copy)]
pub struct Footprint {
    /// The agent's own memory, without the pages of its program.
    pub heap_kib: u64,
    pub open_files: usize,
}

impl Footprint {
    /// Files are counted a few times, and the least is taken, since a call that is under way holds some.
    pub fn of(lab: &Lab, vm: &str, command: &str) -> Option<Self> {
        let script = format!(
            "cd /proc/$(pgrep -of '^[a-z/]*{command}'); awk '/^RssAnon/ {{ print $2 }}' status; \
             for _ in 1 2 3 4 5; do ls fd | wc -l; sleep 0.2; done"
        );
        let output = String::from_utf8(lab.attempt(&["exec", vm, "--", "sh", "-ec", &script]).stdout).ok()?;
        let mut lines = output.lines();
        Some(Self {
            heap_kib: lines.next()?.parse().ok()?,
            open_files: lines.filter_map(|count| count.parse().ok()).min()?,
        })
    }
}
