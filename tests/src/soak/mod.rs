//! The soak: a seeded workload on an autoscaled lab, under every fault that the lab has.
//!
//! A run is a series of rounds. Each injects faults under load, ends them, and gives the cluster time to settle.

mod checker;
mod evidence;
mod faults;
mod footprint;
mod settle;
mod site_administrator;
mod trespass;
mod workload;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;

pub use checker::Judgement;
pub use faults::{DIRECT_SWITCHES, SWITCHES, UNDEALT_SWITCHES};
pub use footprint::Footprint;

use crate::attached::ACCOUNTING;
use crate::{Lab, VmSeconds};
use evidence::Evidence;
use faults::Injector;
use workload::Workload;

const FAULTS_IN_A_ROUND: usize = 20;

/// Name, `min` and `max`. No fault ends the VM of `witness` or its agent, so that its footprint can be followed.
const POOLS: [(&str, usize, usize); 3] = [("worker", 1, 5), ("gpu", 0, 2), (WITNESS, 1, 1)];
const WITNESS: &str = "witness";

pub struct Soak<'a> {
    pub seed: u64,
    pub faults: usize,
    /// The direct provider over two clouds, in place of OneFlow.
    pub is_direct: bool,
    /// On a site's own cluster, with its own jobs beside those for VMs. It needs `is_direct`.
    pub is_attached: bool,
    /// Lets one controller agent live through the run, so that its footprint can be followed.
    pub spares_the_controller: bool,
    /// Where the logs of a run with a violation go.
    pub keep_in: &'a Path,
}

pub struct Outcome {
    pub faults: usize,
    pub jobs: usize,
    pub vms: usize,
    pub rounds: usize,
    /// Each round that ended in a state which OneGate cannot clear, and what an administrator did about it.
    pub interventions: Vec<String>,
    pub judgement: Judgement,
    pub vm_seconds: VmSeconds,
    /// The controller agent's footprint after each round.
    pub controller: Vec<Footprint>,
    pub worker: Vec<Footprint>,
}

impl Soak<'_> {
    pub fn run(&self) -> Outcome {
        let lab = if self.is_attached { attached_site() } else { Lab::up(&cluster_file(self.is_direct)) };
        if self.is_direct {
            lab.fault("strangers on");
        }
        let mut evidence = Evidence::begin(&lab);
        let workload = Workload::new(&lab, Rng::with_seed(self.seed), self.is_attached);
        let mut injector = Injector::new(&lab, &workload, Rng::with_seed(!self.seed), self);
        let (mut interventions, mut unsettled) = (Vec::new(), None);
        let (mut controller, mut worker) = (Vec::new(), Vec::new());
        while injector.injected() < self.faults && unsettled.is_none() {
            let is_over = AtomicBool::new(false);
            std::thread::scope(|scope| {
                let faults = scope.spawn(|| injector.round(FAULTS_IN_A_ROUND.min(self.faults - injector.injected())));
                scope.spawn(|| workload.submit_until(&is_over));
                let outcome = faults.join();
                is_over.store(true, Ordering::Relaxed);
                outcome.unwrap();
            });
            unsettled = settle::wait(&lab, self.is_attached, &mut interventions).err();
            evidence.collect(&lab);
            controller.extend(Footprint::of(&lab, "controller", "oneburst controller"));
            let witness = lab.workers().into_iter().find(|vm| vm.role == WITNESS);
            worker.extend(witness.and_then(|vm| Footprint::of(&lab, &vm.hostname, "oneburst-worker run")));
            eprintln!("seed {}: {} faults so far", self.seed, injector.injected());
        }
        let faults = injector.injected();
        (evidence.accepted, evidence.strikes) = (workload.accepted(), injector.strikes());
        let mut judgement = checker::judge(&evidence, &POOLS.map(|(name, _, max)| (name, max)));
        judgement.violations.extend(unsettled);
        if self.is_attached {
            judgement.violations.extend(trespass::in_the_log(&lab, &evidence.runs));
        }
        let strangers =
            self.is_direct.then(|| lab.attempt(&["fault", "strangers", "off"])).filter(|it| !it.status.success());
        judgement.violations.extend(strangers.map(|refusal| String::from_utf8_lossy(&refusal.stderr).into_owned()));
        eprintln!("seed {}: done, with the violations {:?}", self.seed, judgement.violations);
        if !judgement.violations.is_empty() {
            evidence.keep(&lab, &self.keep_in.join(format!("seed-{}", self.seed)));
        }
        let (jobs, vms, rounds) = (evidence.accepted.len(), evidence.vms.len(), faults.div_ceil(FAULTS_IN_A_ROUND));
        let vm_seconds = lab.vm_seconds();
        Outcome { faults, jobs, vms, rounds, interventions, judgement, vm_seconds, controller, worker }
    }
}

fn cluster_file(is_direct: bool) -> String {
    format!("accounting = true\n{}[slurm]\nSlurmdTimeout = 60\n", clouds_and_pools(is_direct))
}

fn attached_site() -> Lab {
    let slurm_lines = format!(
        "{ACCOUNTING}SelectTypeParameters=CR_Core_Memory\nDefMemPerCPU=500\nGresTypes=gpu\nSlurmdTimeout=60\n\
         RebootProgram=/usr/sbin/reboot\nResumeTimeout=3600\nJobCompType=jobcomp/filetxt\n\
         JobCompLoc=/var/log/oneburst/jobs.log\n"
    );
    let lab = Lab::site(&format!("{}[partitions.all]\n", clouds_and_pools(true)), &slurm_lines, &[]);
    evidence::keep_on_home(&lab, "slurmctld.log");
    lab.attach();
    // From then on the agent is started again when it is killed, as under systemd.
    lab.reboot_controller("reboot");
    lab
}

/// Timeouts are short, so that a round sees VMs come, fail and go.
fn clouds_and_pools(is_direct: bool) -> String {
    let pool = |(name, min, max): (&str, usize, usize)| {
        let gpus = if name == "gpu" { 2 } else { 0 };
        let order = if is_direct && name == "gpu" { "clouds = [\"partner\", \"home\"]\n" } else { "" };
        format!(
            "[pools.{name}]\n{order}min = {min}\nmax = {max}\ngpus = {gpus}\nidle_timeout = \"3s\"\nboot_timeout = \"20s\"\n"
        )
    };
    let clouds = if is_direct { "[clouds.home]\n[clouds.partner]\n" } else { "" };
    format!("{clouds}{}", POOLS.map(pool).concat())
}
