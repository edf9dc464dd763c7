//! Boots the image in QEMU against the emulated OpenNebula, on a network of its own with no route out.
//!
//! This is test code: whatever goes wrong panics, with the reason.

mod cloud;
mod cluster;
mod login;
mod network;
pub mod program;
mod qemu;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use cloud::{Cloud, MIRROR, ONED_CREDENTIALS, PASSWORD, Watched};
pub use cluster::{Cluster, Job, Worker};
pub use login::Login;

/// How long anything may take. Emulated CPUs are slow, and several share each real one.
pub const PATIENCE: Duration = Duration::from_secs(30 * 60);

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is in tests/vm").to_owned()
}

/// A file under `target` that the make target `maker` builds.
pub fn built(path: &str, maker: &str) -> PathBuf {
    let path = checkout().join("target").join(path);
    assert!(path.exists(), "there is no {}: run `make {maker}`", path.display());
    path
}

/// Returns the first `Ok` that `look` gives. An `Err` says what it saw instead.
#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let started = Instant::now();
        match look() {
            Ok(found) => return found,
            Err(seen) => assert!(Instant::now() < deadline, "gave up waiting for {what}; last seen: {seen}"),
        }
        // A look into a guest takes CPU time from the very thing that is awaited.
        std::thread::sleep((started.elapsed() * 2).clamp(Duration::from_millis(20), Duration::from_secs(3)));
    }
}
