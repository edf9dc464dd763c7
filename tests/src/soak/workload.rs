//! Jobs of many kinds, in bursts with lulls between them, so that pools grow and shrink all the time.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::LOGIN;
use crate::Lab;

/// slurmctld has a job on disk this long after taking it, and forgets it if it is killed before.
const SAVED_AFTER: Duration = Duration::from_secs(6);

/// Options of `sbatch`, and how many jobs they make.
const KINDS: [(&str, usize); 9] = [
    ("", 1),
    ("--ntasks=2", 1),
    ("--nodes=2", 1),
    ("--nodes=3 --partition=worker", 1),
    ("--exclusive", 1),
    ("--mem=1500M", 1),
    ("--gres=gpu:1", 1),
    ("--array=1-4", 4),
    ("--array=1-2 --gpus=2 --begin=now+3", 2),
];

/// On a site, those go to the VMs' partition `all`, and these come beside them.
const KINDS_ON_A_SITE: [(&str, usize); 5] = [
    ("--partition=batch", 1),
    ("--partition=batch --array=1-3", 3),
    ("--partition=batch --begin=now+3", 1),
    ("--partition=batch,worker --exclusive", 1),
    ("--partition=batch,worker --array=1-4", 4),
];

pub struct Workload<'a> {
    lab: &'a Lab,
    kinds: Vec<(String, usize)>,
    /// Shell commands that each job runs first.
    pub prelude: &'static str,
    submitter: Mutex<Submitter>,
}

/// Whoever holds its lock keeps jobs from being submitted.
pub struct Submitter {
    rng: Rng,
    attempts: usize,
    accepted: Vec<String>,
    accepted_on_a_login_node: usize,
    last_attempt: Instant,
}

impl<'a> Workload<'a> {
    pub fn new(lab: &'a Lab, rng: Rng, is_attached: bool) -> Self {
        let (default, more) = if is_attached { ("--partition=all", &KINDS_ON_A_SITE[..]) } else { ("", &[][..]) };
        let kinds = KINDS.iter().chain(more).map(|(options, tasks)| (format!("{default} {options}"), *tasks)).collect();
        let submitter = Submitter {
            rng,
            attempts: 0,
            accepted: Vec::new(),
            accepted_on_a_login_node: 0,
            last_attempt: Instant::now(),
        };
        Self { lab, kinds, prelude: "", submitter: Mutex::new(submitter) }
    }

    pub fn submit_until(&self, is_over: &AtomicBool) {
        while !is_over.load(Ordering::Relaxed) {
            let pause = self.submit(&mut self.submitter.lock().unwrap());
            sleep(pause);
        }
    }

    /// Returns when Slurm has saved every job that it took. It is given no more until the guard is dropped.
    pub fn hold(&self) -> MutexGuard<'_, Submitter> {
        let submitter = self.submitter.lock().unwrap();
        sleep(SAVED_AFTER.saturating_sub(submitter.last_attempt.elapsed()));
        submitter
    }

    pub fn accepted(&self) -> Vec<String> {
        self.submitter.lock().unwrap().accepted.clone()
    }

    pub fn accepted_on_a_login_node(&self) -> usize {
        self.submitter.lock().unwrap().accepted_on_a_login_node
    }

    /// Submits a job, every second one on the login node if that runs, and says how long to wait before the next.
    fn submit(&self, submitter: &mut Submitter) -> Duration {
        submitter.attempts += 1;
        let name = format!("j{}", submitter.attempts);
        let (options, tasks) = &self.kinds[submitter.rng.usize(..self.kinds.len())];
        // A step fails with its node or its network. Like a careful user's, the script then tries again.
        let work =
            format!("{}until srun --overlap true; do sleep 1; done; sleep {}", self.prelude, submitter.rng.u8(1..8));
        let sbatch = format!("cd; timeout 4 sbatch --job-name={name} --output=/dev/null {options} --wrap '{work}'");
        let login_node = if submitter.attempts.is_multiple_of(2) {
            self.lab.workers().into_iter().find(|vm| vm.role == LOGIN && vm.state == "RUNNING")
        } else {
            None
        };
        let host = login_node.as_ref().map_or("controller", |vm| &vm.hostname);
        if self.lab.attempt(&["exec", "--user", "researcher", host, "--", "sh", "-c", &sbatch]).status.success() {
            submitter.accepted.extend(vec![name; *tasks]);
            submitter.accepted_on_a_login_node += usize::from(login_node.is_some());
        }
        submitter.last_attempt = Instant::now();
        Duration::from_millis(if submitter.rng.u8(..8) == 0 {
            submitter.rng.u64(6000..14_000)
        } else {
            submitter.rng.u64(200..2000)
        })
    }
}
