//! The plan so far, which each rule adds to.

use std::collections::HashSet;

use crate::action::{Action, Step};
use crate::memory::Memory;

pub(crate) struct Draft {
    pub steps: Vec<Step>,
    pub memory: Memory,
    /// The actions on VMs whose reason holds now, whether or not it is time to send them again.
    pub still_wanted: HashSet<Action>,
    pub read_cloud_soon: bool,
    pub read_queue_soon: bool,
    pub awaits_nodes: bool,
    pub awaits_probes: bool,
}

impl Draft {
    pub fn new(memory: &Memory) -> Self {
        Self {
            steps: Vec::new(),
            memory: memory.clone(),
            still_wanted: HashSet::new(),
            read_cloud_soon: false,
            read_queue_soon: false,
            awaits_nodes: false,
            awaits_probes: false,
        }
    }

    pub fn has_step(&self, action: &Action) -> bool {
        self.steps.iter().any(|step| step.action == *action)
    }

    pub fn step(&mut self, action: Action, reason: impl Into<String>) {
        self.steps.push(Step::new(action, reason));
    }
}
