//! Programs on the host. Each has a time limit or an owner, and none outlives the test.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

use crate::PATIENCE;

/// A process that is killed when this is dropped, or when the thread that started it ends.
pub struct Owned(pub Child);

impl Owned {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        Self(command.spawn().unwrap_or_else(|error| {
            panic!(
                "cannot start {:?}: {error}. docs/developers/testing.md lists the packages needed",
                command.get_program()
            )
        }))
    }

    pub fn has_ended(&mut self) -> bool {
        self.0.try_wait().expect("it is our child").is_some()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // Both fail only if it has already ended.
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

/// Files stand in for pipes, which a daemon that the program leaves behind would hold open.
#[track_caller]
pub fn attempt(command: &mut Command, input: &[u8], limit: Duration) -> Outcome {
    let [mut stdin, stdout, stderr] = [(); 3].map(|()| tempfile::tempfile().expect("a temporary file"));
    stdin.write_all(input).and_then(|()| stdin.rewind()).expect("room for the input");
    let share = |file: &File| file.try_clone().expect("a free descriptor");
    let mut child = Owned::spawn(command.stdin(stdin).stdout(share(&stdout)).stderr(share(&stderr)));
    let deadline = Instant::now() + limit;
    while !child.has_ended() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    let status = child.0.try_wait().expect("it is our child");
    let overdue = if status.is_none() { format!("(killed after {limit:?})") } else { String::new() };
    Outcome {
        succeeded: status.is_some_and(|status| status.success()),
        stdout: text(stdout),
        stderr: text(stderr) + &overdue,
    }
}

/// The output of a program that must succeed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let outcome = attempt(command, b"", PATIENCE);
    assert!(outcome.succeeded, "{command:?} failed:\n{}\n{}", outcome.stdout, outcome.stderr);
    outcome.stdout
}

fn text(mut file: File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).expect("our own file");
    String::from_utf8_lossy(&bytes).trim_end().to_owned()
}
