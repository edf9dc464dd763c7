//! Jobs of many kinds, in bursts with lulls between them, so that pools grow and shrink all the time.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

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
    desk: Mutex<Desk>,
}

pub struct Desk {
    rng: Rng,
    attempts: usize,
    accepted: Vec<String>,
    last_attempt: Instant,
}

impl<'a> Workload<'a> {
    pub fn new(lab: &'a Lab, rng: Rng, is_attached: bool) -> Self {
        let (default, more) = if is_attached { ("--partition=all", &KINDS_ON_A_SITE[..]) } else { ("", &[][..]) };
        let kinds = KINDS.iter().chain(more).map(|(options, tasks)| (format!("{default} {options}"), *tasks)).collect();
        Self { lab, kinds, desk: Desk { rng, attempts: 0, accepted: Vec::new(), last_attempt: Instant::now() }.into() }
    }

    pub fn submit_until(&self, is_over: &AtomicBool) {
        while !is_over.load(Ordering::Relaxed) {
            let pause = self.submit(&mut self.desk.lock().unwrap());
            sleep(pause);
        }
    }

    /// Returns when Slurm has saved every job that it took. It is given no more until the guard is dropped.
    pub fn hold(&self) -> MutexGuard<'_, Desk> {
        let desk = self.desk.lock().unwrap();
        sleep(SAVED_AFTER.saturating_sub(desk.last_attempt.elapsed()));
        desk
    }

    pub fn accepted(&self) -> Vec<String> {
        self.desk.lock().unwrap().accepted.clone()
    }

    /// Says how long to wait before the next.
    fn submit(&self, desk: &mut Desk) -> Duration {
        desk.attempts += 1;
        let (name, (options, tasks)) = (format!("j{}", desk.attempts), &self.kinds[desk.rng.usize(..self.kinds.len())]);
        // A step fails with its node or its network. Like a careful user's, the script then tries again.
        let work = format!("until srun --overlap true; do sleep 1; done; sleep {}", desk.rng.u8(1..8));
        let sbatch = format!("cd; timeout 4 sbatch --job-name={name} --output=/dev/null {options} --wrap '{work}'");
        if self.lab.attempt(&["exec", "--user", "researcher", "controller", "--", "sh", "-c", &sbatch]).status.success()
        {
            desk.accepted.extend(vec![name; *tasks]);
        }
        desk.last_attempt = Instant::now();
        Duration::from_millis(if desk.rng.u8(..8) == 0 { desk.rng.u64(6000..14_000) } else { desk.rng.u64(200..2000) })
    }
}
