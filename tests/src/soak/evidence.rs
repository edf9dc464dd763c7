//! What the checker judges from: Slurm's job log, the emulator's record, and what the soak itself did.

use std::path::Path;
use std::time::UNIX_EPOCH;

use serde::Deserialize;

use crate::usage::ParkedSpell;
use crate::{Lab, Vm, wait_for};

const JOB_LOG: &str = "/home/jobs.log";

#[derive(Default)]
pub struct Evidence {
    /// The names of the jobs that `sbatch` took, once for each task of an array.
    pub accepted: Vec<String>,
    pub runs: Vec<Run>,
    pub vms: Vec<Vm>,
    /// What oneburst has had the cloud do to VMs, oldest first.
    pub actions: Vec<VmAction>,
    pub injections: Vec<Injection>,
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

/// A request of oneburst's that the cloud has accepted.
#[derive(Debug)]
pub struct VmAction {
    pub at_ms: u64,
    pub vm: u32,
    /// OpenNebula's word for it, such as `terminate-hard` or `resume`.
    pub name: String,
}

impl VmAction {
    /// Whether it would cut short a job on the VM.
    pub fn stops_the_vm(&self) -> bool {
        self.name.starts_with("terminate") || self.switches_off()
    }

    pub fn switches_off(&self) -> bool {
        self.name.starts_with("poweroff") || self.name == "suspend"
    }
}

/// A fault that the soak has injected.
#[derive(Clone, Debug)]
pub struct Injection {
    /// The lab's command.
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
    /// Slurm's daemons may lose the launch or the end of a job on these nodes.
    LosesMessages(Reach),
    /// Nothing reaches these VMs, so they lose messages too. If that lasts, oneburst may give them up.
    Silences(Reach),
    /// Messages may be lost on every node, and slurmctld may come back with an older state.
    LosesState,
    /// Messages to any node may be lost until every VM has the new Munge key.
    ChangesKey,
}

/// The nodes whose messages a fault can disturb.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    /// The fault is on the controller, with which every node talks.
    AllNodes,
    /// The VMs of a pool, in one cloud or in all.
    Pool {
        pool: &'static str,
        cloud: Option<&'static str>,
    },
    /// All the VMs of a cloud that the controller is not in.
    Cloud(&'static str),
    Vm(u32),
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

    /// Reads the job log, the VMs and the new requests. Call it after every round, as the lab keeps only the latest requests.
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
        let new_requests = total - std::mem::replace(&mut self.requests_seen, total);
        let first =
            requests.len().checked_sub(new_requests).expect("a round had more requests than the emulator keeps");
        self.actions.extend(requests.into_iter().skip(first).filter(|request| request.status < 300).filter_map(
            |request| {
                let vm_in_the_path = || request.path.strip_prefix("/vms/")?.strip_suffix("/action")?.parse().ok();
                let vm = request.target.or_else(vm_in_the_path)?;
                Some(VmAction { at_ms: request.at_ms, vm, name: request.action? })
            },
        ));
        self.vms = lab.workers_ever();
        self.runs = lab.root(&format!("cat {JOB_LOG}")).lines().map(|line| read_run(lab, line)).collect();
    }

    /// Each time that a VM was parked: from the last request to switch it off until it was resumed or ended.
    pub fn parked_spells(&self) -> Vec<ParkedSpell> {
        let mut spells = Vec::new();
        // With OneFlow a poweroff parks nothing: it gets the service out of a stuck state.
        for vm in self.vms.iter().filter(|vm| vm.cloud.is_some()) {
            let actions = || self.actions.iter().filter(|action| action.vm == vm.id);
            let by_oneburst = actions().filter(|action| action.name == "resume").map(|action| action.at_ms);
            let by_the_soak = self.injections.iter().filter(|fault| fault.what == format!("resume {}", vm.id));
            let mut ends: Vec<_> = by_oneburst.chain(by_the_soak.map(|fault| fault.from_ms)).collect();
            ends.sort_unstable();
            ends.push(vm.ended_ms.unwrap_or(u64::MAX));
            let mut running_since = 0;
            for end in ends {
                let switch_off =
                    actions().rfind(|action| action.switches_off() && (running_since..end).contains(&action.at_ms));
                spells.extend(switch_off.map(|action| ParkedSpell { vm: vm.id, time: action.at_ms..end }));
                running_since = end;
            }
        }
        spells
    }

    /// Saves the logs that explain a violation.
    pub fn keep(&self, lab: &Lab, dir: &Path) {
        std::fs::create_dir_all(dir).unwrap();
        let write = |name: &str, text: String| std::fs::write(dir.join(name), text).unwrap();
        let clock = |ms| humantime::format_rfc3339_millis(UNIX_EPOCH + std::time::Duration::from_millis(ms));
        let line = |fault: &Injection| format!("{} {} {}\n", clock(fault.from_ms), clock(fault.until_ms), fault.what);
        write("faults.log", self.injections.iter().map(line).collect());
        write("jobs.log", lab.root(&format!("cat {JOB_LOG}")));
        write("slurmctld.log", lab.root("cat /var/log/oneburst/slurmctld.log"));
        write("state.txt", lab.root("oneburst status || true; squeue || true; scontrol show nodes || true"));
        write("vms.txt", lab.run(&["vms", "--all"]) + "\n" + &lab.run(&["service"]));
        let vms: Vec<_> = self.vms.iter().chain(&lab.controllers_ever()).map(|vm| vm.id.to_string()).collect();
        for vm in vms.into_iter().chain(["controller".to_owned()]) {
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
        list if list.contains('[') => wait_for("a controller to expand a list of hosts", || {
            let output = lab.attempt(&["exec", "controller", "--", "scontrol", "show", "hostnames", list]);
            output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
        }),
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
