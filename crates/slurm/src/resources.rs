//! Amounts of CPUs, memory and GPUs.

/// What jobs take from a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    pub cpus: u32,
    pub memory_mib: u64,
    pub gpus: u32,
}

impl Resources {
    pub fn covers(self, need: Self) -> bool {
        self.cpus >= need.cpus && self.memory_mib >= need.memory_mib && self.gpus >= need.gpus
    }

    pub fn plus(self, more: Self) -> Self {
        Self {
            cpus: self.cpus.saturating_add(more.cpus),
            memory_mib: self.memory_mib.saturating_add(more.memory_mib),
            gpus: self.gpus.saturating_add(more.gpus),
        }
    }

    pub fn less(self, taken: Self) -> Self {
        Self {
            cpus: self.cpus.saturating_sub(taken.cpus),
            memory_mib: self.memory_mib.saturating_sub(taken.memory_mib),
            gpus: self.gpus.saturating_sub(taken.gpus),
        }
    }
}
