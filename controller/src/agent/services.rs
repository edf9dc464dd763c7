//! Keeps the services for users, storage and accounting running on the wanted configuration.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::Context;
use oneburst_cluster::Config;
use oneburst_services::{ClusterServices, ServicesThread};

use crate::workers::Workers;

pub struct Services {
    running: Arc<ClusterServices>,
    /// `None` once they have been stopped.
    thread: Option<ServicesThread>,
    config: Config,
}

impl Services {
    pub fn start(config: &Config, workers: &Workers) -> anyhow::Result<Self> {
        let (running, thread) = ClusterServices::start(config).context("cannot start the services")?;
        workers.follow_services(running.record());
        Ok(Self { running, thread: Some(thread), config: config.clone() })
    }

    /// The services read their settings once, so a change replaces them. The daemons that they started run on.
    pub async fn follow(&mut self, config: &Config, workers: &Workers) -> anyhow::Result<()> {
        anyhow::ensure!(!self.thread.as_ref().is_some_and(ServicesThread::has_crashed), "the services have crashed");
        if self.config != *config {
            self.stop().await;
            *self = Self::start(config, workers)?;
        }
        Ok(())
    }

    pub async fn stop(&mut self) {
        if let Some(thread) = self.thread.take() {
            thread.stop().await;
        }
    }
}

impl Deref for Services {
    type Target = ClusterServices;

    fn deref(&self) -> &ClusterServices {
        &self.running
    }
}
