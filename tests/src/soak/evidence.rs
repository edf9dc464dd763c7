//! What the checker judges from: Slurm's job log, the emulator's record, and what the soak itself did.

use std::path::Path;
use std::time::UNIX_EPOCH;

use serde::Deserialize;

use crate::{Lab, Vm};

const JOB_LOG: &str = "/home/jobs.log";

#[derive(Default)]
pub struct Evidence {
    /// The names of the jobs that `sbatch` took, once for each task of an array.
    pub accepted: Vec<String>,
    pub runs: Vec<Run>,
    pub vms: Vec<Vm>,
    /// Each VM that oneburst asked to end or to power off.
    pub endings: Vec<Ending>,
    pub strikes: Vec<Strike>,
    requests_seen: usize,
}

/// One line of the job log. Its times are whole seconds, rounded down.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub id: u32,
    pub name: String,
    pub state: String,
    pub start_ms: u64,
    pub end_ms: u64,
    pub nodes: Vec<String>,
}

#[derive(Debug)]
pub struct Ending {
    pub at_ms: u64,
    pub vm: u32,
}

#[derive(Clone, Debug)]
pub struct Strike {
    pub what: String,
    pub from_ms: u64,
    pub until_ms: u64,
    pub harm: Harm,
}

/// What a fault can do to a job with no help from oneburst.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harm {
    Nothing,
    /// It ends the jobs of this VM, which comes back.
    Restarts(u32),
    /// It ends this VM.
    Ends(u32),
    /// Slurm's daemons may lose a job's launch or its end.
    Messages,
    /// The same, until every VM has the new Munge key.
    Key,
}

pub fn now_ms() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

/// Moves a log off the controller's disk, which is full at times. So is `/home`, and the log has its room beforehand.
pub fn keep_on_home(lab: &Lab, log: &str) {
    lab.root(&format!("install -o slurm /dev/null /home/{log}; ln -sf /home/{log} /var/log/oneburst/{log}"));
    lab.root(&format!("fallocate --keep-size --length 16M /home/{log}; scontrol reconfigure"));
}

impl Evidence {
    pub fn begin(lab: &Lab) -> Self {
        keep_on_home(lab, "jobs.log");
        Self::default()
    }

    /// The emulator keeps only its latest requests, so this is for every round.
    pub fn collect(&mut self, lab: &Lab) {
        #[derive(Deserialize)]
        struct Journal {
            total: usize,
            requests: Vec<Request>,
        }
        #[derive(Deserialize)]
        struct Request {
            at_ms: u64,
            path: String,
            status: u16,
            action: Option<String>,
            target: Option<u32>,
        }
        let Journal { total, requests } = lab.json(&["requests"]);
        let news = total - std::mem::replace(&mut self.requests_seen, total);
        let first = requests.len().checked_sub(news).expect("a round had more requests than the emulator keeps");
        self.endings.extend(requests[first..].iter().filter_map(|request| {
            let ends =
                ["terminate", "poweroff"].iter().any(|it| request.action.as_ref().is_some_and(|a| a.starts_with(it)));
            let vm =
                request.target.or_else(|| request.path.strip_prefix("/vms/")?.strip_suffix("/action")?.parse().ok())?;
            (ends && request.status < 300).then_some(Ending { at_ms: request.at_ms, vm })
        }));
        self.vms = lab.workers_ever();
        self.runs = lab.root(&format!("cat {JOB_LOG}")).lines().map(|line| read_run(lab, line)).collect();
    }

    pub fn keep(&self, lab: &Lab, dir: &Path) {
        std::fs::create_dir_all(dir).unwrap();
        let write = |name: &str, text: String| std::fs::write(dir.join(name), text).unwrap();
        let clock = |ms| humantime::format_rfc3339_millis(UNIX_EPOCH + std::time::Duration::from_millis(ms));
        let line = |it: &Strike| format!("{} {} {}\n", clock(it.from_ms), clock(it.until_ms), it.what);
        write("faults.log", self.strikes.iter().map(line).collect());
        write("jobs.log", lab.root(&format!("cat {JOB_LOG}")));
        write("slurmctld.log", lab.root("cat /var/log/oneburst/slurmctld.log"));
        write("state.txt", lab.root("oneburst status || true; squeue || true; scontrol show nodes || true"));
        write("vms.txt", lab.run(&["vms", "--all"]) + "\n" + &lab.run(&["service"]));
        for vm in self.vms.iter().map(|vm| vm.id.to_string()).chain(["controller".to_owned()]) {
            let daemons = lab.attempt(&["logs", &vm, "--daemons"]).stdout;
            write(&format!("vm-{vm}.log"), lab.log(&vm) + &String::from_utf8_lossy(&daemons));
        }
    }
}

fn read_run(lab: &Lab, line: &str) -> Run {
    let field = |key: &str| {
        let value = line.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
        value.unwrap_or_else(|| panic!("the job log has no {key} in {line:?}"))
    };
    let time = |key| Some(humantime::parse_rfc3339_weak(field(key)).ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs());
    let end = time("EndTime").unwrap_or_else(|| panic!("the job log has no end in {line:?}"));
    let nodes = match field("NodeList") {
        list if list.contains('[') => lab.root(&format!("scontrol show hostnames '{list}'")),
        list => list.to_owned(),
    };
    Run {
        id: field("JobId").parse().unwrap(),
        name: field("Name").to_owned(),
        state: field("JobState").to_owned(),
        start_ms: time("StartTime").unwrap_or(end) * 1000,
        end_ms: end * 1000,
        nodes: nodes.split([',', '\n']).map(str::to_owned).collect(),
    }
}
