//! A controller and two workers, and the jobs that scenarios run on them.

use oneburst_emulator::{VmAction, VmInfo};
use oneburst_model::VmState;
use oneburst_onegate::ServiceState;

use crate::{Cloud, Login, wait_for};

const WORKERS: usize = 2;
/// Each worker has its own, which its jobs and its logins both see, unlike /tmp.
const JOB_FOLDER: &str = "/run/lock";

pub struct Cluster {
    pub controller: Login,
    pub workers: Vec<Worker>,
    pub cloud: Cloud,
}

pub struct Worker {
    pub vm: VmInfo,
    pub node: String,
    pub login: Login,
}

/// A batch job that runs until [`Cluster::finish`] lets it end.
#[derive(Clone, Copy)]
pub struct Job(pub u32);

impl Cluster {
    /// Returns when the controller takes a login. The workers come with `settle`.
    pub fn boot(name: &str) -> Self {
        let cloud = Cloud::deploy(name, WORKERS as u32);
        Self { controller: cloud.login(&cloud.controller()), workers: Vec::new(), cloud }
    }

    /// Brings the cluster to two idle workers and no jobs, whatever the last scenario has left.
    pub fn settle(&mut self) {
        self.controller
            .until("oneburst status --json || true", |json| json.replace(' ', "").contains("\"ready\":true"));
        self.controller.run("squeue -h -o %i | xargs -r scancel");
        let cloud = &self.cloud;
        let vms = wait_for("two workers to report READY", || {
            for vm in cloud.emulator.vms().iter().filter(|vm| vm.state == VmState::PoweredOff) {
                // The controller may have been quicker.
                cloud.emulator.act(vm.id, VmAction::Resume).ok();
            }
            let service = cloud.emulator.service(cloud.service).expect("it was deployed");
            let wanted = service.role("worker").expect("it was deployed").cardinality;
            let vms = cloud.running("worker");
            match service.state {
                ServiceState::Running if (wanted as usize) < WORKERS => cloud.scale(WORKERS as u32),
                ServiceState::Running if vms.len() == WORKERS && vms.iter().all(is_serving) => return Ok(vms),
                _ => {}
            }
            Err(format!("the service is {}, with {vms:?}", service.state))
        });
        self.controller.until("sinfo -h -N -p all -o %T; squeue -h", |states| states.lines().eq(["idle"; WORKERS]));
        self.workers.retain(|known| {
            vms.iter().any(|vm| vm.id == known.vm.id) && cloud.powered_on(known.vm.id) < known.login.opened()
        });
        for vm in vms {
            if !self.workers.iter().any(|known| known.vm.id == vm.id) {
                let node = vm.attributes["SLURM_NODENAME"].clone();
                self.workers.push(Worker { node, login: cloud.login(&vm), vm });
            }
        }
    }

    /// Every VM, by the host name that it should have.
    pub fn logins(&self) -> impl Iterator<Item = (&str, &Login)> {
        let workers = self.workers.iter().map(|worker| (worker.node.as_str(), &worker.login));
        [("slurm-one-controller", &self.controller)].into_iter().chain(workers)
    }

    pub fn nodes(&self) -> Vec<String> {
        self.controller.run("sinfo -h -N -p all -o %N").lines().map(str::to_owned).collect()
    }

    /// Returns once the job has a process on each of its nodes.
    pub fn start_job(&self, nodes: usize) -> Job {
        let script =
            "#!/bin/sh\nsrun sh -c 'touch began-$SLURM_JOB_ID; until [ -e end-$SLURM_JOB_ID ]; do sleep 1; done'\n";
        let sbatch = format!("sbatch --parsable --chdir={JOB_FOLDER} --output=/dev/null -N{nodes}");
        let id = self.controller.feed(&sbatch, script.as_bytes());
        let job = Job(id.parse().expect("sbatch prints a number"));
        self.wait_until_running(job);
        job
    }

    /// The workers on which the job has begun.
    pub fn wait_until_running(&self, job: Job) -> Vec<&Worker> {
        let Job(id) = job;
        let nodes = self.controller.until(&format!("squeue -h -j {id} -t running -o %N"), |nodes| !nodes.is_empty());
        let nodes = self.controller.run(&format!("scontrol show hostnames '{nodes}'"));
        let workers: Vec<_> = self.workers.iter().filter(|it| nodes.lines().any(|node| node == it.node)).collect();
        for worker in &workers {
            worker.login.until(&format!("test -e {JOB_FOLDER}/began-{id}"), |_| true);
        }
        workers
    }

    /// Lets the job end, and requires that it succeeds, having been requeued `restarts` times.
    #[track_caller]
    pub fn finish(&self, job: Job, restarts: u32) {
        for worker in self.wait_until_running(job) {
            worker.login.run(&format!("touch {JOB_FOLDER}/end-{}", job.0));
        }
        let is_over = |record: &str| !matches!(field(record, "JobState"), "RUNNING" | "COMPLETING");
        let record = self.controller.until(&format!("scontrol show job {}", job.0), is_over);
        let ending = (field(&record, "JobState"), field(&record, "Restarts"));
        assert_eq!(ending, ("COMPLETED", restarts.to_string().as_str()), "{record}");
    }

    /// Waits until the job has lost its first run, and requires that Slurm has queued it again.
    #[track_caller]
    pub fn wait_until_requeued(&self, job: Job) {
        let has_left = |record: &str| match field(record, "JobState") {
            "COMPLETING" => false,
            state => state != "RUNNING" || field(record, "Restarts") != "0",
        };
        let record = self.controller.until(&format!("scontrol show job {}", job.0), has_left);
        assert!(matches!(field(&record, "JobState"), "PENDING" | "RUNNING"), "{record}");
        assert_eq!(field(&record, "Restarts"), "1", "{record}");
    }
}

fn is_serving(vm: &VmInfo) -> bool {
    vm.state == VmState::Running && vm.attributes.contains_key("SLURM_NODENAME")
}

/// A value in what `scontrol show` prints.
fn field<'a>(record: &'a str, key: &str) -> &'a str {
    let value = record.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    value.unwrap_or_else(|| panic!("there is no {key} in {record}"))
}
