//! The soak: a seeded workload on an autoscaled lab, under every fault that the lab has.
//!
//! A run is a series of rounds. Each injects faults under load, ends them, and gives the cluster time to settle.

mod bills;
mod checker;
mod evidence;
mod faults;
mod footprint;
mod settle;
mod site_administrator;
mod takeovers;
mod trespass;
mod workload;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;

pub use checker::Judgement;
pub use faults::{DIRECT_SWITCHES, SWITCHES, UNDEALT_SWITCHES};
pub use footprint::Footprint;
pub use takeovers::Takeovers;

use crate::attached::ACCOUNTING;
use crate::{Lab, VmSeconds};
use bills::Administrator;
use evidence::Evidence;
use faults::Injector;
use workload::Workload;

const FAULTS_IN_A_ROUND: usize = 20;

/// No fault ends this pool's VM or its agent, so that its footprint can be followed.
const WITNESS: &str = "witness";
/// The role of the login node.
const LOGIN: &str = "login";

/// With the lab's endpoints, so that the file serves on the workstation too.
const CLOUDS: &str = "[clouds.home]\nendpoint = 'http://10.77.0.1:2633/RPC2'\n\
                      [clouds.partner]\nendpoint = 'http://10.77.0.1:2634/RPC2'\n";

struct Pool {
    name: &'static str,
    min: usize,
    max: usize,
    parked: usize,
}

pub struct Soak<'a> {
    pub seed: u64,
    pub faults: usize,
    /// The direct provider over two clouds, in place of OneFlow.
    pub is_direct: bool,
    /// On a site's own cluster, with its own jobs beside those for VMs. It needs `is_direct`.
    pub is_attached: bool,
    /// After each round, reprices, renames and removes pools, and destroys and deploys the cluster. It needs `is_direct`,
    /// and a Slurm of the cluster's own.
    pub changes_bills: bool,
    /// Lets one controller agent live through the run, so that its footprint can be followed.
    pub spares_the_controller: bool,
    /// Where the logs of a run with a violation go.
    pub keep_in: &'a Path,
}

pub struct Outcome {
    pub faults: usize,
    pub jobs: usize,
    /// How many of the calls to `sbatch` that succeeded were made on the login node.
    pub jobs_from_the_login_node: usize,
    pub vms: usize,
    /// How many times a VM was parked.
    pub parkings: usize,
    pub rounds: usize,
    /// Each round that ended in a state which OneGate cannot clear, and what an administrator did about it.
    pub interventions: Vec<String>,
    pub judgement: Judgement,
    pub vm_seconds: VmSeconds,
    /// In seconds of a VM whose price is 1.
    pub cost: VmSeconds,
    /// The controller agent's footprint after each round.
    pub controller: Vec<Footprint>,
    pub worker: Vec<Footprint>,
}

impl Soak<'_> {
    pub fn run(&self) -> Outcome {
        let lab = if self.is_attached { self.attached_site() } else { self.managed_cluster() };
        if self.is_direct {
            lab.fault("strangers on");
        }
        let pools = self.pools();
        let mut evidence = Evidence::begin(&lab);
        let workload = Workload::new(&lab, Rng::with_seed(self.seed), self.is_attached);
        let mut injector = Injector::new(&lab, &workload, Rng::with_seed(!self.seed), self);
        let mut administrator = self.changes_bills.then(|| Administrator::begin(&lab, self.cluster_file()));
        let mut interventions = Vec::new();
        let mut unsettled = None;
        let mut controller = Vec::new();
        let mut worker = Vec::new();
        while injector.injected() < self.faults && unsettled.is_none() {
            let is_over = AtomicBool::new(false);
            std::thread::scope(|scope| {
                let faults = scope.spawn(|| injector.round(FAULTS_IN_A_ROUND.min(self.faults - injector.injected())));
                scope.spawn(|| workload.submit_until(&is_over));
                let outcome = faults.join();
                is_over.store(true, Ordering::Relaxed);
                outcome.unwrap();
            });
            let mut settle = || settle::wait(&lab, &pools, self.is_attached, &mut interventions);
            let mut end_the_round = || {
                settle()?;
                let Some(administrator) = &mut administrator else { return Ok(()) };
                administrator.change_pools(&workload);
                settle()?;
                administrator.destroy_and_deploy();
                settle()
            };
            unsettled = end_the_round().err();
            evidence.collect(&lab);
            controller.extend(Footprint::of(&lab, "controller", "oneburst controller"));
            let witness = lab.workers().into_iter().find(|vm| vm.role == WITNESS);
            worker.extend(witness.and_then(|vm| Footprint::of(&lab, &vm.hostname, "oneburst-worker run")));
            eprintln!("seed {}: {} faults so far", self.seed, injector.injected());
        }
        let faults = injector.injected();
        evidence.accepted = workload.accepted();
        evidence.injections = injector.injections();

        let limits: Vec<_> = pools.iter().map(|pool| (pool.name, pool.max)).collect();
        let mut judgement = checker::judge(&evidence, &limits);
        judgement.violations.extend(unsettled);
        if self.is_attached {
            judgement.violations.extend(trespass::in_the_log(&lab, &evidence.runs));
        }
        if self.is_direct {
            // The lab refuses to end this fault if a stranger's VM was touched.
            let answer = lab.attempt(&["fault", "strangers", "off"]);
            if !answer.status.success() {
                judgement.violations.push(String::from_utf8_lossy(&answer.stderr).into_owned());
            }
        }
        eprintln!("seed {}: done, with the violations {:?}", self.seed, judgement.violations);
        if !judgement.violations.is_empty() {
            evidence.keep(&lab, &self.keep_in.join(format!("seed-{}", self.seed)));
        }
        let parked_spells = evidence.parked_spells();
        let prices = administrator.map(|administrator| administrator.prices).unwrap_or_default();
        let [vm_seconds, cost] = lab.time_and_cost(&parked_spells, &prices);
        Outcome {
            faults,
            jobs: evidence.accepted.len(),
            jobs_from_the_login_node: workload.accepted_on_a_login_node(),
            vms: evidence.vms.len(),
            parkings: parked_spells.len(),
            rounds: faults.div_ceil(FAULTS_IN_A_ROUND),
            interventions,
            judgement,
            vm_seconds,
            cost,
            controller,
            worker,
        }
    }

    /// Parking needs the direct provider, and a site has login nodes of its own.
    fn pools(&self) -> Vec<Pool> {
        let parked = usize::from(self.is_direct);
        let mut pools = vec![
            Pool { name: "worker", min: 1, max: 5, parked: 2 * parked },
            Pool { name: "gpu", min: 0, max: 2, parked },
            Pool { name: WITNESS, min: 1, max: 1, parked: 0 },
        ];
        if !self.is_attached {
            pools.push(Pool { name: LOGIN, min: 1, max: 1, parked: 0 });
        }
        pools
    }

    fn managed_cluster(&self) -> Lab {
        Lab::up(&self.cluster_file())
    }

    fn cluster_file(&self) -> String {
        format!("accounting = true\n{}[slurm]\nSlurmdTimeout = 60\n", self.clouds_and_pools())
    }

    fn attached_site(&self) -> Lab {
        let slurm_lines = format!(
            "{ACCOUNTING}SelectTypeParameters=CR_Core_Memory\nDefMemPerCPU=500\nGresTypes=gpu\nSlurmdTimeout=60\n\
             RebootProgram=/usr/sbin/reboot\nResumeTimeout=3600\nJobCompType=jobcomp/filetxt\n\
             JobCompLoc=/var/log/oneburst/jobs.log\n"
        );
        let lab = Lab::site(&format!("{}[partitions.all]\n", self.clouds_and_pools()), &slurm_lines, &[]);
        evidence::keep_on_home(&lab, "slurmctld.log");
        lab.attach();
        // From then on the agent is started again when it is killed, as under systemd.
        lab.reboot_controller("reboot");
        lab
    }

    /// The cluster file's tables of clouds and pools. Timeouts are short, so that a round sees VMs come, fail and go.
    fn clouds_and_pools(&self) -> String {
        let mut text = String::from(if self.is_direct { CLOUDS } else { "" });
        for Pool { name, min, max, parked } in self.pools() {
            if name == LOGIN {
                text += &format!("[login]\ncount = {min}\n");
                continue;
            }
            text += &format!("[pools.{name}]\nmin = {min}\nmax = {max}\nparked = {parked}\n");
            text += "idle_timeout = '3s'\nboot_timeout = '20s'\n";
            if name == "gpu" {
                text += if self.is_direct { "gpus = 2\nclouds = ['partner', 'home']\n" } else { "gpus = 2\n" };
            }
        }
        text
    }
}
