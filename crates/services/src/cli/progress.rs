//! Tells on standard error how far a long command has come. A quick one prints nothing.

use std::io::Write;
use std::time::{Duration, Instant};

use oneburst_model::roughly;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const WAIT_REPORT_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    reported_at: Instant,
}

impl Progress {
    pub fn start() -> Self {
        Self { reported_at: Instant::now() }
    }

    /// Prints a line such as "Making homes: 120 of 2000", unless one was printed a moment ago.
    pub fn report(&mut self, doing: &str, done: usize, total: usize) {
        if total > 1 && self.reported_at.elapsed() >= REPORT_INTERVAL {
            self.reported_at = Instant::now();
            say(&format!("{doing}: {done} of {total}"));
        }
    }
}

/// For work that cannot be counted: says every few seconds that it goes on.
pub async fn while_waiting<T>(doing: &str, work: impl Future<Output = T>) -> T {
    let began = Instant::now();
    let report = async {
        loop {
            tokio::time::sleep(WAIT_REPORT_INTERVAL).await;
            say(&format!("{doing}, for {} so far", roughly(began.elapsed())));
        }
    };
    tokio::select! { outcome = work => outcome, never = report => never }
}

/// The work goes on even if nobody reads any more.
fn say(line: &str) {
    writeln!(std::io::stderr(), "{line}").ok();
}
