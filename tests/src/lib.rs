//! Drives labs for the end-to-end tests, the benchmarks and the soak.
//!
//! Slurm, Munge and sshd are real here. The GPUs are emulated, and so is OpenNebula unless
//! `ONEBURST_LAB_OPENNEBULA` names an installation.

mod agreement;
pub mod attached;
pub mod browser;
mod cluster;
mod lab;
pub mod release;
pub mod soak;
mod standby;
mod usage;
mod workstation;

pub use cluster::{Job, Node, Vm};
pub use lab::Lab;
pub use usage::VmSeconds;
pub use workstation::Workstation;

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::setsid;

/// How long a test waits for a condition. It is generous, since it only bounds how long a failure takes to show.
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);
/// A probe starts several processes, and many tests share the cores. So the pause grows as a wait goes on.
const SHORTEST_POLL_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_POLL_INTERVAL: Duration = Duration::from_millis(750);

/// A command that runs in a session of its own, and ends with the thread that starts it.
///
/// Linux divides CPU time between sessions first. Each daemon in each lab has one, so in the runner's session all
/// tests' commands together would get no more time than a single daemon.
fn command_in_own_session(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // SAFETY: the closure makes system calls only.
    unsafe { command.pre_exec(|| Ok(setsid().and_then(|_| prctl::set_pdeathsig(Signal::SIGTERM))?)) };
    command
}

/// Returns the first value that `probe` gives.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep((began.elapsed() / 5).clamp(SHORTEST_POLL_INTERVAL, LONGEST_POLL_INTERVAL));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Waits until `text` gives something that holds `words`, and returns it.
#[track_caller]
pub fn wait_for_words(words: &str, mut text: impl FnMut() -> String) -> String {
    let mut last = String::new();
    wait_for(&format!("the words {words:?}"), || {
        let now = text();
        if now != last {
            println!("waiting for {words:?} in: {now}");
        }
        last = now;
        last.contains(words).then(|| last.clone())
    })
}
