//! The VM time that `oneburst usage` gives, beside the emulator's own record of it.

use std::ops::Range;
use std::time::UNIX_EPOCH;

use serde_json::Value;

use crate::Lab;

#[derive(Clone, Copy, Debug)]
pub struct VmSeconds {
    pub by_oneburst: f64,
    pub by_the_cloud: f64,
}

impl VmSeconds {
    /// By what share of the cloud's figure oneburst's is above it.
    pub fn excess(&self) -> f64 {
        self.by_oneburst / self.by_the_cloud - 1.0
    }
}

impl Lab {
    #[track_caller]
    pub fn usage(&self, options: &str) -> Value {
        serde_json::from_str(&self.root(&format!("oneburst usage --since 1d --json {options}"))).unwrap()
    }

    /// The time of all workers so far, up to where the usage record ends. Login nodes are in neither figure.
    #[track_caller]
    pub fn vm_seconds(&self) -> VmSeconds {
        self.vm_seconds_without(&[])
    }

    /// The same, where VMs were parked during these spells, which are in Unix milliseconds.
    #[track_caller]
    pub(crate) fn vm_seconds_without(&self, parked: &[Range<u64>]) -> VmSeconds {
        let usage = self.usage("");
        let until = humantime::parse_rfc3339(usage["until"].as_str().unwrap()).unwrap();
        let until_ms = until.duration_since(UNIX_EPOCH).unwrap().as_millis() as u64;
        let length = |spell: Range<u64>| spell.end.min(until_ms).saturating_sub(spell.start);
        let workers = self.workers_ever().into_iter().filter(|vm| vm.role != "login");
        let alive_ms: u64 = workers.map(|vm| length(vm.created_ms..vm.ended_ms.unwrap_or(until_ms))).sum();
        let parked_ms: u64 = parked.iter().cloned().map(length).sum();
        VmSeconds {
            by_oneburst: usage["total"]["vm_hours"].as_f64().unwrap() * 3600.0,
            by_the_cloud: (alive_ms - parked_ms) as f64 / 1000.0,
        }
    }
}
