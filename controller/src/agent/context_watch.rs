//! The controller's context, which `oneburst deploy` changes under a running cluster. No worker can write it.

use std::time::{Duration, Instant};

use oneburst_appliance::ContextSource;
use oneburst_onegate::Context;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct ContextWatch {
    source: ContextSource,
    context: Context,
    read_at: Instant,
}

impl ContextWatch {
    pub fn new(source: &ContextSource, context: Context) -> Self {
        Self { source: source.clone(), context, read_at: Instant::now() }
    }

    pub fn source(&self) -> &ContextSource {
        &self.source
    }

    pub fn current(&self) -> &Context {
        &self.context
    }

    /// Says whether the context has changed. One that cannot be read is most likely being replaced.
    pub fn refresh(&mut self) -> bool {
        if self.read_at.elapsed() < POLL_INTERVAL {
            return false;
        }
        self.read_at = Instant::now();
        match self.source.context() {
            Ok(context) if context != self.context => {
                self.context = context;
                true
            }
            _ => false,
        }
    }
}
