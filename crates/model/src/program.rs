//! The one way in which oneburst runs another program: by argument list, and within a time limit.

use std::ffi::OsStr;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
pub use tokio::process::Command;

/// Enough for a daemon to start on a VM that is emulated or badly overloaded.
pub const USUAL_LIMIT: Duration = Duration::from_secs(90);

/// Why a program gave no result. The caller adds which program it was, and what it was run for.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    CannotRun(#[from] std::io::Error),
    #[error("no answer in {} s", .0.as_secs())]
    TimedOut(Duration),
    /// `complaint` is its standard error, or else its standard output.
    #[error("it gave up, with {status}")]
    Failed { status: ExitStatus, complaint: String },
}

/// A program whose output is captured, which reads nothing, and which is killed if its caller stops waiting.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).current_dir("/").kill_on_drop(true);
    command
}

/// The standard output of a program that must succeed. One that hangs is killed, and not waited for.
pub async fn run(command: &mut Command, limit: Duration) -> Result<String, Error> {
    run_with_input(command, b"", limit).await
}

/// Like [`run`], for a program that reads all of `input` before it writes much.
pub async fn run_with_input(command: &mut Command, input: &[u8], limit: Duration) -> Result<String, Error> {
    if !input.is_empty() {
        command.stdin(Stdio::piped());
    }
    let finished = async {
        let mut child = command.spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // A program that ends before it reads tells why by its exit status.
            stdin.write_all(input).await.ok();
        }
        child.wait_with_output().await
    };
    let output = tokio::time::timeout(limit, finished).await.map_err(|_| Error::TimedOut(limit))??;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let complaint = if output.stderr.is_empty() { &output.stdout } else { &output.stderr };
    Err(Error::Failed { status: output.status, complaint: String::from_utf8_lossy(complaint).into_owned() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn input_reaches_the_program_and_its_output_comes_back() {
        assert_eq!(run_with_input(&mut command("cat"), b"$HOME; x", USUAL_LIMIT).await.unwrap(), "$HOME; x");
    }

    #[tokio::test]
    async fn each_way_of_failing_is_told_apart() {
        let failed = run(command("sh").args(["-c", "echo out; echo err >&2; exit 3"]), USUAL_LIMIT).await;
        assert!(
            matches!(failed, Err(Error::Failed { status, complaint }) if status.code() == Some(3) && complaint == "err\n")
        );
        assert!(matches!(run(&mut command("/no/such/program"), USUAL_LIMIT).await, Err(Error::CannotRun(_))));
        assert!(matches!(run(command("sleep").arg("600"), Duration::from_millis(10)).await, Err(Error::TimedOut(_))));
    }
}
