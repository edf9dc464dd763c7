//! Runs other programs, within a time limit.

use std::process::{Output, Stdio};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::{Error, Result, printable};

/// Enough for a daemon to start on a VM that is emulated or badly overloaded.
const LIMIT: Duration = Duration::from_secs(90);

/// Runs `command` to its end, whatever its exit status. It must read all of `input` before it writes much.
pub(crate) async fn finish(command: &mut Command, input: &[u8]) -> Result<Output> {
    let program = name(command);
    let run = async {
        let mut child = command.stdin(Stdio::piped()).kill_on_drop(true).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // A program that ends before it reads tells why by its exit status.
            stdin.write_all(input).await.ok();
        }
        child.wait_with_output().await
    };
    let output = tokio::time::timeout(LIMIT, run).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    output.map_err(Error::on("run", program))
}

pub(crate) async fn capture(command: &mut Command, input: &[u8]) -> Result<Output> {
    finish(command.stdout(Stdio::piped()).stderr(Stdio::piped()), input).await
}

/// The output of a program that must succeed.
pub(crate) async fn output(command: &mut Command) -> Result<String> {
    filter(command, b"").await
}

/// The same, for one that reads `input`.
pub(crate) async fn filter(command: &mut Command, input: &[u8]) -> Result<String> {
    let output = capture(command, input).await?;
    if output.status.success() {
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    } else {
        Err(Error::Program { program: name(command), said: printable(&String::from_utf8_lossy(&output.stderr)) })
    }
}

fn name(command: &Command) -> String {
    command.as_std().get_program().to_string_lossy().into_owned()
}
