//! The pauses between attempts at something that keeps failing.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Each pause is twice the one before, up to a longest. They vary by a quarter either way, so that workers which
/// failed together do not retry together.
pub struct Backoff(ExponentialBackoff);

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        let pauses = ExponentialBuilder::new().with_min_delay(first.min(longest)).with_max_delay(longest);
        Self(pauses.without_max_times().build())
    }

    pub fn next_pause(&mut self) -> Duration {
        jittered(self.0.next().expect("the attempts are not limited"))
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }
}

pub fn jittered(pause: Duration) -> Duration {
    let fraction = f64::from(getrandom::u32().unwrap_or_default()) / f64::from(u32::MAX);
    pause.mul_f64(0.75 + fraction / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_longest_and_never_end() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(8));
        for expected in [1.0, 2.0, 4.0].into_iter().chain([8.0; 500]) {
            let ratio = backoff.next_pause().as_secs_f64() / expected;
            assert!((0.74..1.26).contains(&ratio), "{ratio} of {expected} s");
        }
    }
}
