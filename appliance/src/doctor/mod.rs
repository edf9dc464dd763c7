//! What `oneburst doctor` and `oneburst-worker doctor` share: findings, their report, and the checks of any VM.

mod bundle;
pub mod checks;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

pub use bundle::Bundle;
use oneburst_model::printable;
use serde::Serialize;

use crate::{ContextSource, Error, Result, named_files};

/// Checks run side by side, so this bounds them all together too.
const LIMIT: Duration = Duration::from_secs(20);
/// 1 is any error, and 2 a wrong command line.
const FAILED: u8 = 3;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub source: ContextSource,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Also write a support archive (tar.gz), with the findings, settings and logs but no secret; - for standard output
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// The check needs something whose own check has failed.
    Skipped,
    Warning,
    Failed,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub detail: String,
    /// `None` if there is nothing to do, or `detail` says what.
    pub fix: Option<String>,
}

impl Finding {
    fn new(verdict: Verdict, detail: impl ToString, fix: &str) -> Self {
        let fix = Some(fix.to_owned()).filter(|fix| !fix.is_empty());
        Self { verdict, detail: printable(&detail.to_string()), fix }
    }

    pub fn ok(detail: impl ToString) -> Self {
        Self::new(Verdict::Ok, detail, "")
    }

    pub fn needs(what: &str) -> Self {
        Self::new(Verdict::Skipped, format!("it needs {what}"), "")
    }

    pub fn warning(cause: impl ToString, fix: &str) -> Self {
        Self::new(Verdict::Warning, cause, fix)
    }

    pub fn failed(cause: impl ToString, fix: &str) -> Self {
        Self::new(Verdict::Failed, cause, fix)
    }

    /// `troubles`, or this if there are none.
    pub fn unless(self, troubles: Vec<Self>) -> Vec<Self> {
        if troubles.is_empty() { vec![self] } else { troubles }
    }
}

impl From<Finding> for Vec<Finding> {
    fn from(finding: Finding) -> Self {
        vec![finding]
    }
}

/// The findings under one name.
pub struct Check(&'static str, Vec<Finding>);

impl Check {
    pub fn done(name: &'static str, findings: impl Into<Vec<Finding>>) -> Self {
        Self(name, findings.into())
    }

    pub async fn run(name: &'static str, work: impl Future<Output: Into<Vec<Finding>>>) -> Self {
        let fix = "see whether this VM is overloaded, or a server or device that it needs hangs";
        let late = Finding::failed(format!("it did not finish within {} s", LIMIT.as_secs()), fix);
        Self(name, tokio::time::timeout(LIMIT, work).await.map_or_else(|_| late.into(), Into::into))
    }

    /// For work that may hang in the kernel. Its thread is left behind if it does.
    pub async fn run_apart<F: Into<Vec<Finding>>>(
        name: &'static str,
        work: impl FnOnce() -> F + Send + 'static,
    ) -> Self {
        let (done, findings) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || done.send(work().into()).ok());
        Self::run(name, async { findings.await.unwrap_or_else(|_| Finding::failed("the check crashed", "").into()) })
            .await
    }
}

#[derive(Serialize)]
struct Entry {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

pub fn require_root() -> Result<()> {
    let refusal = || Error::Unfit("only root can read the context and the key: run the command as root".to_owned());
    nix::unistd::geteuid().is_root().then_some(()).ok_or_else(refusal)
}

/// Prints the findings. `bundle` is asked for only if the options want one.
pub async fn conclude(
    options: &Options,
    checks: impl IntoIterator<Item = Check>,
    bundle: impl AsyncFnOnce() -> Bundle,
) -> Result<ExitCode> {
    let entries = |Check(check, findings): Check| findings.into_iter().map(move |finding| Entry { check, finding });
    let entries: Vec<_> = checks.into_iter().flat_map(entries).collect();
    let failures = entries.iter().filter(|entry| entry.finding.verdict == Verdict::Failed).count();
    let json = format!("{:#}", serde_json::json!({ "healthy": failures == 0, "checks": entries }));
    let output = if options.json { json.clone() } else { render(&entries, failures) };
    // A reader such as `head` may stop early.
    if options.bundle.as_deref().is_some_and(named_files::is_standard_output) {
        writeln!(std::io::stderr(), "{output}").ok();
    } else {
        writeln!(std::io::stdout(), "{output}").ok();
    }
    if let Some(path) = &options.bundle {
        let mut bundle = bundle().await;
        bundle.add("doctor.json", json);
        bundle.write(path)?;
        let place = named_files::output_name(path);
        eprintln!("Wrote the archive to {place}. It has no secret, but names hosts, addresses and users.");
    }
    Ok(if failures == 0 { ExitCode::SUCCESS } else { FAILED.into() })
}

fn render(entries: &[Entry], failures: usize) -> String {
    let mut text = String::new();
    for Entry { check, finding } in entries {
        let verdict = match finding.verdict {
            Verdict::Ok => "ok",
            Verdict::Skipped => "skipped",
            Verdict::Warning => "warning",
            Verdict::Failed => "FAILED",
        };
        text += &format!("{verdict:<8} {check:<10} {}\n", finding.detail);
        text.extend(finding.fix.iter().map(|fix| format!("{:<19} Fix: {fix}\n", "")));
    }
    text + &match failures {
        0 => "\nNo check failed.".to_owned(),
        1 => "\nThere is 1 failure.".to_owned(),
        _ => format!("\nThere are {failures} failures. The first is the likeliest cause of the others."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_check_that_hangs_fails_at_its_limit() {
        let (_held, never) = std::sync::mpsc::channel::<Finding>();
        let Check(_, findings) = Check::run_apart("mounts", move || Vec::from_iter(never.recv())).await;
        assert_eq!((findings[0].verdict, &*findings[0].detail), (Verdict::Failed, "it did not finish within 20 s"));
    }
}
