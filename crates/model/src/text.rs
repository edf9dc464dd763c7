//! Wording for logs, `status` and `why`.

use std::time::Duration;

/// Text from a worker, a user or another program, made fit for one line of a log or a terminal.
pub fn printable(text: &str) -> String {
    text.trim().chars().map(|c| if c.is_control() { ' ' } else { c }).take(400).collect()
}

/// `1 VM`, `3 VMs`.
pub fn count<N: TryInto<u64>>(number: N, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A length of time as one would say it: `40 s`, `12 min`, `3 h`.
pub fn roughly(length: Duration) -> String {
    match (length.as_millis() + 500) / 1000 {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", (seconds + 30) / 60),
        seconds @ ..172_800 => format!("{} h", (seconds + 1800) / 3600),
        seconds => format!("{} days", (seconds + 43_200) / 86_400),
    }
}
