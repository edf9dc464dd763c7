//! Runs the context's start script, among the context's files and with its variables.

use std::process::Command;

use anyhow::Context as _;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_appliance::ContextSource;
use oneburst_appliance::files::{self, PRIVATE_DIR};
use oneburst_onegate::Context;

use super::value;

/// The first that is set is run.
pub const VARIABLES: [&str; 2] = ["START_SCRIPT_BASE64", "START_SCRIPT"];

/// Its unit limits the time, and takes what it prints.
pub fn run(context: &Context, source: &ContextSource) -> anyhow::Result<()> {
    let Some(script) = script(context)? else { return Ok(()) };
    let scratch = tempfile::tempdir_in("/var/tmp")?;
    // The context's files keep the modes that they had on the front-end.
    files::make_dir(scratch.path(), PRIVATE_DIR)?;
    let (program, dir) = (scratch.path().join("start-script"), scratch.path().join("context"));
    files::write(&program, script, PRIVATE_DIR)?;
    source.copy_all_to(&dir)?;
    // By way of a shell, which also runs a script that has no `#!` line.
    let mut shell = Command::new("bash");
    shell.args(["-c", "\"$0\""]).arg(program).current_dir(&dir).envs(context.iter()).env("MOUNT_DIR", &dir);
    let status = shell.status().context("cannot run bash")?;
    anyhow::ensure!(status.success(), "the start script has failed with {status}");
    Ok(())
}

fn script(context: &Context) -> anyhow::Result<Option<Vec<u8>>> {
    let [encoded, plain] = VARIABLES.map(|name| value(context, name));
    let decode = |text: &str| STANDARD.decode(text.split_whitespace().collect::<String>());
    let decoded = encoded.map(decode).transpose().context("START_SCRIPT_BASE64 is not base64")?;
    let with_unix_line_ends = |bytes| match String::from_utf8(bytes) {
        Ok(text) => text.replace("\r\n", "\n").into_bytes(),
        Err(binary) => binary.into_bytes(),
    };
    Ok(decoded.or(plain.map(Into::into)).map(with_unix_line_ends))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_in(context: &str) -> anyhow::Result<String> {
        let dir = tempfile::tempdir().unwrap();
        let out = dir.path().join("out");
        std::fs::write(dir.path().join("context.sh"), format!("OUT={}\n{context}", out.display())).unwrap();
        std::fs::write(dir.path().join("extra"), "a file\n").unwrap();
        let source = ContextSource { context_dir: Some(dir.path().to_owned()) };
        run(&source.context().unwrap(), &source).map(|()| std::fs::read_to_string(out).unwrap())
    }

    #[test]
    fn a_script_has_the_contexts_variables_and_files_and_needs_no_first_line() {
        assert_eq!(run_in("START_SCRIPT='cat extra >$OUT\r\necho $A >>$OUT\r\n'\nA=b").unwrap(), "a file\nb\n");
    }

    #[test]
    fn the_encoded_script_wins_and_a_failure_is_named() {
        let encoded = STANDARD.encode("#!/bin/sh\necho encoded >$OUT");
        let (start, end) = encoded.split_at(8);
        assert_eq!(run_in(&format!("START_SCRIPT=false\nSTART_SCRIPT_BASE64='{start}\n{end}'")).unwrap(), "encoded\n");
        assert!(run_in("START_SCRIPT='exit 3'").unwrap_err().to_string().ends_with("exit status: 3"));
        assert!(run_in("START_SCRIPT_BASE64='?'").unwrap_err().to_string().ends_with("is not base64"));
    }
}
