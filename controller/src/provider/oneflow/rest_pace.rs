//! Spaces out the requests that a cluster at rest makes of OneGate, since each costs the cloud's front-end most of a
//! second of CPU time.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::sleep;

/// A little over ten seconds, so that no ten seconds have two requests. The watcher and the publisher take turns, and
/// the planner takes a listing for stale after 25 s.
const INTERVAL: Duration = Duration::from_millis(10_500);

#[derive(Default)]
pub struct RestPace(Mutex<()>);

impl RestPace {
    /// Returns one interval after the caller ahead has had its turn. Callers are served in order.
    pub async fn wait_for_turn(&self) {
        let _turn = self.0.lock().await;
        sleep(INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn two_readers_take_turns_and_no_ten_seconds_have_two_requests() {
        let pace = RestPace::default();
        let turns = RefCell::new(Vec::new());
        let read = async |name| {
            for _ in 0..3 {
                pace.wait_for_turn().await;
                turns.borrow_mut().push((name, Instant::now()));
            }
        };
        tokio::join!(read("watcher"), read("publisher"));
        for pair in turns.take().windows(2) {
            assert!(pair[0].0 != pair[1].0 && pair[1].1 - pair[0].1 > Duration::from_secs(10), "{pair:?}");
        }
    }
}
