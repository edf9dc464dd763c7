//! Starting, watching and ending processes, without ever trusting a bare process id.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid, getppid};

/// One process, for good: unlike its id, this cannot come to mean another.
pub struct Handle(OwnedFd);

impl Handle {
    pub fn open(pid: i32) -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    fn signal(&self, number: i32) -> nix::Result<()> {
        let no_info = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the call accepts a null `info`.
        Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), number, no_info, 0) })
            .map(drop)
    }

    pub fn kill(&self) -> nix::Result<()> {
        self.signal(libc::SIGKILL).or_else(|errno| if errno == Errno::ESRCH { Ok(()) } else { Err(errno) })
    }

    /// Whether it has left the process table, where it stays until its parent has noticed its end.
    pub fn is_reaped(&self) -> bool {
        self.signal(0) == Err(Errno::ESRCH)
    }

    pub fn ends_within(&self, limit: Duration) -> bool {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout(limit)) == Ok(1)
    }
}

impl From<OwnedFd> for Handle {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<Handle> for OwnedFd {
    fn from(handle: Handle) -> Self {
        handle.0
    }
}

/// Rounded up, or a wait for the last fraction of a millisecond would spin.
pub fn timeout(limit: Duration) -> PollTimeout {
    PollTimeout::try_from(limit + Duration::from_micros(999)).unwrap_or(PollTimeout::MAX)
}

/// Proof that this process is the first of a PID namespace that the lab made. Whatever changes mounts, or signals
/// more than one process, asks for it.
pub struct FirstProcess(());

impl FirstProcess {
    const MARK: &str = "ONEBURST_LAB_FIRST_PROCESS";

    /// This program again, for [`spawn_first`] to start with a hidden command.
    pub fn command(hidden: &str) -> Command {
        let mut command = own_program();
        command.arg(hidden).env_clear().env(Self::MARK, "1").current_dir("/");
        command
    }

    pub fn prove() -> Result<Self> {
        // A parent outside the namespace shows as 0.
        let first = getpid().as_raw() == 1 && getppid().as_raw() == 0;
        ensure!(first && std::env::var_os(Self::MARK).is_some(), "only the lab itself starts this; run `up`");
        // It was started as /proc/self/exe, so `ps` would call it `exe`.
        nix::sys::prctl::set_name(c"oneburst-lab")?;
        Ok(Self(()))
    }

    /// Signals every other process of this namespace, and so no process of the host or of another VM.
    pub fn signal_the_rest(&self, signal: Signal) {
        assert_eq!(getpid().as_raw(), 1, "only the first process of a namespace may signal all of it");
        // It fails only when no process is left.
        let _ = kill(Pid::from_raw(-1), signal);
    }
}

/// This very program, even if its file has been replaced since it started.
pub fn own_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("oneburst-lab");
    command
}

/// Calls `spawn` so that its child is the first process of a new PID namespace. When that child ends, the kernel
/// ends all that it started. The calling thread can start nothing afterwards, so it must be one made for this.
pub fn spawn_first<T>(spawn: impl FnOnce() -> io::Result<T>) -> Result<T> {
    unshare(CloneFlags::CLONE_NEWPID).context("cannot make a PID namespace")?;
    Ok(spawn()?)
}

/// Keeps the caller's pipes and locks from the next program, which may outlive it. Before Linux 5.11 it does nothing.
pub fn withhold_descriptors() {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

/// Waits for `child`, and kills it when the limit has passed.
pub fn wait(child: &mut Child, what: &str, limit: Duration) -> Result<ExitStatus> {
    if !Handle::open(child.id() as i32)?.ends_within(limit) {
        child.kill()?;
        child.wait()?;
        bail!("{what} did not end within {} s", limit.as_secs());
    }
    Ok(child.wait()?)
}

/// Runs a command to its end and keeps what it printed.
pub fn output(command: &mut Command, limit: Duration) -> Result<Output> {
    let what = command.get_program().to_string_lossy().into_owned();
    // Files in memory never fill up as pipes do, so nobody has to read while the command runs.
    let capture = || nix::sys::memfd::memfd_create("output", nix::sys::memfd::MFdFlags::MFD_CLOEXEC);
    let out = std::fs::File::from(capture()?);
    let err = std::fs::File::from(capture()?);
    command.stdin(Stdio::null()).stdout(out.try_clone()?).stderr(err.try_clone()?);
    let status = wait(&mut command.spawn().with_context(|| format!("cannot start {what}"))?, &what, limit)?;
    let read = |mut file: std::fs::File| -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        io::Seek::rewind(&mut file)?;
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    Ok(Output { status, stdout: read(out)?, stderr: read(err)? })
}

/// Runs a command that must succeed.
pub fn run(command: &mut Command, limit: Duration) -> Result<()> {
    let Output { status, stderr, .. } = output(command, limit)?;
    let said = String::from_utf8_lossy(&stderr);
    ensure!(status.success(), "{} failed ({status}): {}", command.get_program().display(), said.trim());
    Ok(())
}

/// Asks `check` again and again until it has an answer or the limit has passed.
pub fn poll_until<T>(
    limit: Duration,
    pause: Duration,
    mut check: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let started = Instant::now();
    loop {
        let answer = check()?;
        if answer.is_some() || started.elapsed() >= limit {
            return Ok(answer);
        }
        std::thread::sleep(pause);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ordinary_process_cannot_pass_for_the_first_of_a_namespace() {
        assert!(FirstProcess::prove().is_err());
    }

    #[test]
    fn a_command_that_overruns_is_ended_and_named() {
        let error = run(Command::new("sleep").arg("60"), Duration::from_millis(50)).unwrap_err();
        assert!(error.to_string().starts_with("sleep did not end"), "{error}");
    }

    #[test]
    fn a_command_can_print_more_than_a_pipe_holds() {
        let printed = output(Command::new("head").args(["-c", "1000000", "/dev/zero"]), Duration::from_secs(30));
        assert_eq!(printed.unwrap().stdout.len(), 1_000_000);
    }
}
