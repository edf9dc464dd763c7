//! The channel: what OneGate otherwise does for a worker, served by the controller itself over TLS.
//!
//! A worker's join token reads the Munge key and the cluster record, and writes a few keys of its own VM. It is good
//! only for as long as the provider lists that VM. The channel has a thread of its own, so no caller holds up the loop.

mod keys;
mod members;
mod routes;
mod server;

use std::path::Path;
use std::sync::{Arc, MutexGuard};

use oneburst_model::{ServiceId, VmId};

use keys::Keys;
pub use members::Members;
use members::Shared;

pub struct Channel {
    keys: Arc<Keys>,
    members: Shared,
}

impl Channel {
    /// Takes the certificate and the secret that `dir` keeps, or makes them, and starts to serve on `port`.
    pub fn start(dir: &Path, cluster: ServiceId, port: u16) -> anyhow::Result<Self> {
        let channel = Self { keys: Arc::new(Keys::kept_or_new(dir)?), members: Shared::new(cluster) };
        let router = routes::router(Arc::clone(&channel.keys), channel.members.clone());
        server::start(port, channel.keys.tls()?, router, channel.members.clone())?;
        Ok(channel)
    }

    pub fn members(&self) -> MutexGuard<'_, Members> {
        self.members.lock()
    }

    pub fn fingerprint(&self) -> String {
        self.keys.fingerprint()
    }

    pub fn join_token(&self, vm: VmId) -> String {
        self.keys.join_token(vm)
    }
}
