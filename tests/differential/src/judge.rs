//! Asks real Slurm whether a job starts on some of the lab's nodes. All the others are drained meanwhile.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::job::Job;

const RESEARCHER: u32 = 1000;
/// Both schedulers have tried a job at least twice by then.
const SCHEDULING_LIMIT: Duration = Duration::from_millis(4500);
const ANSWER_LIMIT: &str = "20";
const CLEARING_LIMIT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    /// `salloc --immediate` takes the same options, and has Slurm choose nodes before it answers.
    AtOnce,
    /// The batch job itself, which waits for the schedulers.
    ByBatch,
}

pub struct Judge {
    open: BTreeSet<String>,
    /// The settings that the planner gives the job, so that it may have VMs with GPUs.
    pub update: Option<Vec<String>>,
}

fn as_its_owner(program: &str, args: &[&str], job: &Job) -> Output {
    let id = if job.is_roots { 0 } else { RESEARCHER };
    let mut command = Command::new("timeout");
    command.args([ANSWER_LIMIT, program]).args(&job.options).args(args).uid(id).gid(id).current_dir("/");
    let output = command.stdin(Stdio::null()).output().unwrap();
    // slurmctld 24.11 crashes on some jobs.
    let answers = || Command::new("scontrol").arg("ping").output().unwrap().status.success();
    if !output.status.success() && !answers() {
        panic!("slurmctld has ended over {program} {}", job.options.join(" "));
    }
    output
}

fn as_root(program: &str, args: &[&str]) -> String {
    let output = Command::new(program).args(args).output().unwrap();
    assert!(output.status.success(), "{program} {args:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

impl Judge {
    pub fn new(nodes: BTreeSet<String>) -> Self {
        Self { open: nodes, update: None }
    }

    fn open_only(&mut self, nodes: &BTreeSet<String>) {
        let changes = [
            (&self.open - nodes, ["state=drain", "reason=not given"]),
            (nodes - &self.open, ["state=idle", "reason=given"]),
        ];
        for (names, settings) in changes.into_iter().filter(|(names, _)| !names.is_empty()) {
            let names = format!("nodename={}", Vec::from_iter(names).join(","));
            as_root("scontrol", &["update", &names, settings[0], settings[1]]);
        }
        self.open.clone_from(nodes);
    }

    /// Queues the job with no node in service, and says whether sbatch has accepted it.
    pub fn queue(&mut self, job: &Job) -> bool {
        self.open_only(&BTreeSet::new());
        (0..job.copies)
            .all(|_| as_its_owner("sbatch", &["--output=/dev/null", "--wrap=sleep 99"], job).status.success())
    }

    /// How many of the job's copies start on these nodes.
    pub fn starts(&mut self, job: &Job, nodes: &BTreeSet<String>, way: Way) -> usize {
        if nodes.is_empty() {
            return 0;
        }
        // Only a job in the queue can be changed.
        let way = if self.update.is_some() { Way::ByBatch } else { way };
        let started = match way {
            Way::AtOnce => {
                self.open_only(nodes);
                let is_granted =
                    |_: &usize| as_its_owner("salloc", &["--no-shell", "--immediate"], job).status.success();
                (0..job.copies).take_while(is_granted).count()
            }
            Way::ByBatch => {
                assert!(self.queue(job), "sbatch has changed its mind");
                if let Some(settings) = &self.update {
                    let ids = as_root("squeue", &["--all", "--noheader", "--format=%i"]);
                    let ids = format!("jobid={}", ids.lines().collect::<Vec<_>>().join(","));
                    let args = ["update", &ids].into_iter().chain(settings.iter().map(String::as_str));
                    as_root("scontrol", &args.collect::<Vec<_>>());
                }
                self.open_only(nodes);
                let deadline = Instant::now() + SCHEDULING_LIMIT;
                let running = || as_root("squeue", &["--noheader", "--format=%i", "--states=running"]).lines().count();
                while running() < job.copies && Instant::now() < deadline {
                    sleep(Duration::from_millis(250));
                }
                running()
            }
        };
        if started > 0 || way == Way::ByBatch {
            self.clear();
        }
        started
    }

    /// Returns when the queue is empty.
    pub fn clear(&self) {
        let deadline = Instant::now() + CLEARING_LIMIT;
        for user in ["--user=researcher", "--user=root"] {
            as_root("scancel", &["--quiet", user]);
        }
        while !self.open.is_empty() && !as_root("squeue", &["--noheader", "--format=%i"]).is_empty() {
            assert!(Instant::now() < deadline, "cancelled jobs stay in the queue");
            sleep(Duration::from_millis(20));
        }
    }
}
