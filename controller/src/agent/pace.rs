//! Decides when the loop turns next: at once on a change, but within a budget of CPU time.
//!
//! Reading a long queue is what costs, so a short one is read within milliseconds of a change and a long one every
//! few seconds.

use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use tokio::time::{Instant, sleep};

/// The share of one core that the agent and its commands may use in the long run.
const BUDGET: f64 = 0.06;
/// CPU seconds that a quiet spell can save up, and that news of the cloud may borrow.
const SAVINGS: f64 = 1.5;
const GLANCE_EVERY: Duration = Duration::from_millis(25);
const SOON: Duration = Duration::from_millis(150);
const AT_REST: Duration = Duration::from_secs(2);
/// However costly a turn is.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// Steps were taken, and the next ones depend on how they went.
    Now,
    Soon,
    None,
}

pub struct Pace {
    balance: f64,
    settled_at: Instant,
    used: f64,
}

impl Pace {
    pub fn new() -> Self {
        Self { balance: SAVINGS, settled_at: Instant::now(), used: cpu_seconds() }
    }

    pub async fn wait(&mut self, urgency: Urgency, cloud_news: impl Fn() -> bool, local_news: impl Fn() -> bool) {
        let began = Instant::now();
        loop {
            let (used, now) = (cpu_seconds(), Instant::now());
            self.balance =
                (self.balance + (now - self.settled_at).as_secs_f64() * BUDGET - (used - self.used)).min(SAVINGS);
            (self.used, self.settled_at) = (used, now);
            let waited = now - began;
            let is_urgent = urgency == Urgency::Now || cloud_news();
            let is_due = || {
                waited >= if urgency == Urgency::Soon { SOON } else { AT_REST }
                    || (waited >= GLANCE_EVERY && local_news())
            };
            if (is_urgent && self.balance > -SAVINGS) || (self.balance > 0.0 && is_due()) || waited > LONGEST_WAIT {
                return;
            }
            sleep(GLANCE_EVERY).await;
        }
    }
}

/// Of the loop and its commands, and not of the dashboard.
fn cpu_seconds() -> f64 {
    let usages = [UsageWho::RUSAGE_THREAD, UsageWho::RUSAGE_CHILDREN].into_iter().filter_map(|who| getrusage(who).ok());
    usages.map(|usage| (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6).sum()
}
