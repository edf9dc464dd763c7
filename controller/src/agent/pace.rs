//! Decides when the loop turns next: at once on a change, but within a budget of CPU time.
//!
//! Reading a long queue is what costs, so a short one is read within milliseconds of a change and a long one every
//! few seconds.

use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::mode::Mode;

/// The share of one core that the agent and its commands may use in the long run.
const BUDGET: f64 = 0.06;
/// The same on a site's head node, where the core is the site's, and so is the slurmctld that each reading keeps busy.
const BUDGET_ON_A_SITE: f64 = 0.03;
/// CPU seconds that a quiet spell can save up, and that news of the cloud may borrow.
const SAVINGS: f64 = 1.5;
/// The part of the savings that is kept for a new job. With a long queue, routine turns would otherwise use them up.
const KEPT_FOR_NEW_JOBS: f64 = 1.0;
/// A further share for the turns that look at new jobs, so that no debt of the other turns holds a job up.
const BUDGET_FOR_NEW_JOBS: f64 = 0.03;
/// How often the causes of a turn are looked for.
pub const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// The same while nothing waits for a turn, since each look costs a wake-up and a few system calls.
pub const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The pause before a reading that a rule waits for.
const SHORT_PAUSE: Duration = Duration::from_millis(150);
/// The pause when nothing has happened.
const IDLE_PAUSE: Duration = Duration::from_secs(2);
/// The longest pause, however costly the turns are.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// Steps were taken, and the next ones depend on how they went.
    Now,
    /// Something waits for another reading of Slurm.
    Soon,
    None,
}

/// What has happened since the last turn.
#[derive(Clone, Copy)]
pub struct Cause {
    /// The cloud, the services or work in the background have news, which may borrow CPU time.
    pub has_news: bool,
    /// A job has come, or a command waits.
    pub has_work: bool,
    /// slurmctld has saved its state.
    pub has_change: bool,
}

pub struct Pace {
    accounts: Accounts,
    turn_ended_at: Instant,
    /// When the accounts were last credited.
    settled_at: Instant,
    /// What the loop's thread had used then.
    thread_seconds: f64,
    /// What the agent's child processes had used when the present turn began.
    children_seconds: f64,
}

impl Pace {
    pub fn new(mode: Mode) -> Self {
        Self {
            accounts: Accounts::new(!mode.owns_host()),
            turn_ended_at: Instant::now(),
            settled_at: Instant::now(),
            thread_seconds: cpu_seconds(UsageWho::RUSAGE_THREAD),
            children_seconds: cpu_seconds(UsageWho::RUSAGE_CHILDREN),
        }
    }

    /// Leaves what has been used since the accounts were last settled out of the budget.
    pub fn exempt_work_so_far(&mut self) {
        self.thread_seconds = cpu_seconds(UsageWho::RUSAGE_THREAD);
        self.children_seconds = cpu_seconds(UsageWho::RUSAGE_CHILDREN);
    }

    /// Starts afresh with full savings.
    pub fn forgive_debt(&mut self) {
        self.exempt_work_so_far();
        self.accounts.earn(Duration::MAX);
    }

    /// Looking at new jobs is free when it leads to a request for VMs, of which there can be only so many.
    pub fn note_request_for_vms(&mut self) {
        self.accounts.is_refund_due = true;
    }

    /// Charges the turn that has just ended.
    pub fn end_turn(&mut self) {
        // The kernel counts the children of all threads together. Those that end between turns are not the loop's.
        let used = cpu_seconds(UsageWho::RUSAGE_CHILDREN) - self.children_seconds + self.settle();
        self.accounts.end_turn(used);
        self.turn_ended_at = Instant::now();
    }

    /// Says whether a turn is due. If it is, the caller must take it.
    pub fn begin_turn(&mut self, urgency: Urgency, cause: Cause) -> bool {
        self.accounts.common.balance -= self.settle();
        let is_due = self.accounts.begin_turn(urgency, cause, self.turn_ended_at.elapsed());
        if is_due {
            self.children_seconds = cpu_seconds(UsageWho::RUSAGE_CHILDREN);
        }
        is_due
    }

    /// Credits the time that has passed, and returns the CPU seconds that the loop's thread has used in it.
    fn settle(&mut self) -> f64 {
        let now = Instant::now();
        self.accounts.earn(now - std::mem::replace(&mut self.settled_at, now));
        let used = cpu_seconds(UsageWho::RUSAGE_THREAD);
        used - std::mem::replace(&mut self.thread_seconds, used)
    }
}

struct Account {
    budget: f64,
    /// CPU seconds in hand.
    balance: f64,
}

struct Accounts {
    common: Account,
    /// `None` on a site's head node.
    for_new_jobs: Option<Account>,
    /// Whether `for_new_jobs` pays for the present turn.
    is_for_new_jobs: bool,
    is_refund_due: bool,
}

impl Accounts {
    fn new(is_on_a_site: bool) -> Self {
        let account = |budget| Account { budget, balance: SAVINGS };
        Self {
            common: account(if is_on_a_site { BUDGET_ON_A_SITE } else { BUDGET }),
            for_new_jobs: (!is_on_a_site).then(|| account(BUDGET_FOR_NEW_JOBS)),
            is_for_new_jobs: false,
            is_refund_due: false,
        }
    }

    fn earn(&mut self, time: Duration) {
        for account in self.for_new_jobs.iter_mut().chain([&mut self.common]) {
            account.balance = (account.balance + time.as_secs_f64() * account.budget).min(SAVINGS);
        }
    }

    /// Says whether a turn is due.
    fn begin_turn(&mut self, urgency: Urgency, cause: Cause, waited: Duration) -> bool {
        let is_soon = urgency == Urgency::Soon && waited >= SHORT_PAUSE;
        let has_work = cause.has_work && waited >= POLL_INTERVAL;
        // The planner asks for VMs only after a second reading has shown that no more jobs follow.
        let is_for_new_jobs = (cause.has_work || (urgency != Urgency::None && self.is_for_new_jobs))
            && self.for_new_jobs.as_ref().is_some_and(|account| account.balance > 0.0);
        let least_balance = if urgency == Urgency::Now || cause.has_news {
            -SAVINGS
        } else if has_work || is_soon {
            0.0
        } else if (cause.has_change && waited >= POLL_INTERVAL) || waited >= IDLE_PAUSE {
            KEPT_FOR_NEW_JOBS
        } else {
            f64::INFINITY
        };
        let is_called_for = urgency == Urgency::Now || has_work || is_soon;
        let is_due =
            (is_for_new_jobs && is_called_for) || self.common.balance > least_balance || waited > LONGEST_PAUSE;
        if is_due {
            self.is_for_new_jobs = is_for_new_jobs;
        }
        is_due
    }

    fn end_turn(&mut self, cpu_seconds: f64) {
        let is_refund_due = std::mem::take(&mut self.is_refund_due);
        match &mut self.for_new_jobs {
            Some(account) if self.is_for_new_jobs && is_refund_due => {
                account.balance = SAVINGS;
                self.is_for_new_jobs = false;
            }
            Some(account) if self.is_for_new_jobs => account.balance -= cpu_seconds,
            _ => self.common.balance -= cpu_seconds,
        }
    }
}

fn cpu_seconds(of: UsageWho) -> f64 {
    getrusage(of).map_or(0.0, |usage| (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TURN: f64 = 0.5;
    const WORK: Cause = Cause { has_news: true, has_work: true, has_change: true };
    const NEWS: Cause = Cause { has_work: false, ..WORK };

    /// Takes a turn that costs [`TURN`], and returns how long it had to wait.
    fn turn(accounts: &mut Accounts, urgency: Urgency, cause: Cause) -> Duration {
        let mut waited = Duration::ZERO;
        while !accounts.begin_turn(urgency, cause, waited) {
            waited += POLL_INTERVAL;
            accounts.earn(POLL_INTERVAL);
        }
        accounts.end_turn(TURN);
        waited
    }

    #[test]
    fn each_new_job_has_both_its_readings_at_once_however_much_the_news_has_borrowed() {
        let mut accounts = Accounts::new(false);
        for _ in 0..20 {
            while turn(&mut accounts, Urgency::Now, NEWS).is_zero() {}
            assert!(turn(&mut accounts, Urgency::None, WORK) <= POLL_INTERVAL);
            accounts.is_refund_due = true;
            assert!(turn(&mut accounts, Urgency::Soon, NEWS) <= SHORT_PAUSE);
        }
    }

    #[test]
    fn a_flood_of_jobs_that_need_no_vm_keeps_within_the_budgets() {
        for (is_on_a_site, budget) in [(false, BUDGET + BUDGET_FOR_NEW_JOBS), (true, BUDGET_ON_A_SITE)] {
            let mut accounts = Accounts::new(is_on_a_site);
            let waited: Duration = (0..1000).map(|_| turn(&mut accounts, Urgency::Soon, WORK)).sum();
            let share = 1000.0 * TURN / waited.as_secs_f64();
            assert!((budget * 0.98..budget * 1.02).contains(&share), "{share}");
        }
    }
}
