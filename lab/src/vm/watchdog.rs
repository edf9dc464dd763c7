//! Stands for the guest kernel's software watchdog. Its device is a pipe that the VM's first process reads.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::stat::Mode;
use oneburst_model::standby::{LEASE, WATCHDOG};

pub struct Watchdog {
    pipe: File,
    deadline: Option<Instant>,
    /// The time that it has left, while the VM stands still.
    paused_with: Option<Duration>,
}

impl Watchdog {
    pub fn new() -> Result<Self> {
        nix::unistd::mkfifo(WATCHDOG, Mode::S_IRUSR | Mode::S_IWUSR)?;
        let pipe = File::options().read(true).write(true).custom_flags(nix::libc::O_NONBLOCK).open(WATCHDOG)?;
        Ok(Self { pipe, deadline: None, paused_with: None })
    }

    pub fn device(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// A paused VM's clock stands still, which is the worst case for a lease.
    pub fn set_paused(&mut self, is_paused: bool) {
        if is_paused {
            self.has_fired();
            self.paused_with = self.deadline.take().map(|at| at.saturating_duration_since(Instant::now()));
        } else if let Some(left) = self.paused_with.take() {
            self.deadline = Some(Instant::now() + left);
        }
    }

    /// Any write starts it afresh, and a last `V` stops it.
    pub fn has_fired(&mut self) -> bool {
        let mut written = [0; 64];
        while let Ok(length @ 1..) = self.pipe.read(&mut written) {
            self.deadline = (written[length - 1] != b'V').then(|| Instant::now() + LEASE);
        }
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }
}
