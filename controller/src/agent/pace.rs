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
/// The same on a site's head node, where the core is the site's, and so is the slurmctld that each reading keeps busy.
const BUDGET_ON_A_SITE: f64 = 0.03;
/// CPU seconds that a quiet spell can save up, and that news of the cloud may borrow.
const SAVINGS: f64 = 1.5;
/// The part of the savings that is kept for a new job. With a long queue, routine turns would otherwise use them up.
const KEPT_FOR_NEW_JOBS: f64 = 1.0;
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

/// What has happened since the last turn, the least pressing first.
#[derive(Clone, Copy)]
pub enum Cause {
    None,
    /// slurmctld has saved its state.
    Change,
    /// A job has come, or a command waits.
    Work,
    /// The cloud or the site's services have news, which may borrow CPU time.
    News,
}

pub struct Pace {
    budget: f64,
    /// CPU seconds in hand.
    balance: f64,
    settled_at: Instant,
    /// What the loop's thread had used then.
    thread_seconds: f64,
    /// What the agent's child processes had used when the present turn began.
    children_seconds: f64,
}

impl Pace {
    pub fn new(is_attached: bool) -> Self {
        Self {
            budget: if is_attached { BUDGET_ON_A_SITE } else { BUDGET },
            balance: SAVINGS,
            settled_at: Instant::now(),
            thread_seconds: cpu_seconds(UsageWho::RUSAGE_THREAD),
            children_seconds: cpu_seconds(UsageWho::RUSAGE_CHILDREN),
        }
    }

    /// Leaves what this turn has used so far out of the budget.
    pub fn exempt_turn_so_far(&mut self) {
        self.thread_seconds = cpu_seconds(UsageWho::RUSAGE_THREAD);
        self.children_seconds = cpu_seconds(UsageWho::RUSAGE_CHILDREN);
    }

    /// Returns when the next turn is due.
    pub async fn wait(&mut self, urgency: Urgency, cause: impl Fn() -> Cause) {
        // The kernel counts the children of all threads together. Those that end between turns are not the loop's, and
        // callers of the feed must not be able to spend its budget.
        self.balance -= cpu_seconds(UsageWho::RUSAGE_CHILDREN) - self.children_seconds;
        let began = Instant::now();
        loop {
            self.settle();
            let waited = began.elapsed();
            let least_balance = match (urgency, cause()) {
                (Urgency::Now, _) | (_, Cause::News) => -SAVINGS,
                _ if waited < GLANCE_EVERY => f64::INFINITY,
                (_, Cause::Work) => 0.0,
                (Urgency::Soon, _) if waited >= SOON => 0.0,
                (_, Cause::Change) => KEPT_FOR_NEW_JOBS,
                _ if waited >= AT_REST => KEPT_FOR_NEW_JOBS,
                _ => f64::INFINITY,
            };
            if self.balance > least_balance || waited > LONGEST_WAIT {
                break;
            }
            sleep(GLANCE_EVERY).await;
        }
        self.children_seconds = cpu_seconds(UsageWho::RUSAGE_CHILDREN);
    }

    fn settle(&mut self) {
        let now = Instant::now();
        let used = cpu_seconds(UsageWho::RUSAGE_THREAD);
        let earned = (now - self.settled_at).as_secs_f64() * self.budget;
        self.balance = (self.balance + earned - (used - self.thread_seconds)).min(SAVINGS);
        self.thread_seconds = used;
        self.settled_at = now;
    }
}

fn cpu_seconds(of: UsageWho) -> f64 {
    getrusage(of).map_or(0.0, |usage| (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}
