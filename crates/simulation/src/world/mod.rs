//! The cloud and Slurm together, and the controller's loop over them. Its caller says when time passes and the loop turns.

mod agents;
mod apply;

use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::{Mark, Moment, Now, Time};
use oneburst_planner::{Memory, Plan, Queue, Reports, Slurmctld, Snapshot, Step, plan, plan_joins};

use crate::cloud::{Cloud, Fault, Provider, Timing};
use crate::hardware::Hardware;
use crate::slurm::Slurm;

/// It is shown each step just before that is carried out.
pub type Observer<'a> = &'a mut dyn FnMut(&World, &Step);

pub struct World {
    /// The time on Slurm's clock. The controller's steady clock shows the same.
    pub now: Time,
    pub config: Config,
    pub hardware: Hardware,
    pub cloud: Cloud,
    pub provider: Box<dyn Provider>,
    pub slurm: Slurm,
    /// What the controller knows: its own settings and files, the workers' reports, and its latest readings.
    pub snapshot: Snapshot,
    pub memory: Memory,
    /// The places in Slurm's queue of the waiting jobs that the next plan is shown. `None` stands for all.
    pub(crate) jobs_shown: Option<Vec<usize>>,
    /// The actions on VMs that wait for their turn, each with the time of its plan.
    under_way: Vec<(Step, Time)>,
}

/// What has happened while time passed.
#[derive(Default)]
pub struct Changes {
    pub in_vms: bool,
    pub job_ended: bool,
}

impl World {
    /// Each pool's `min` has just been asked for, as `deploy` does with OneFlow.
    pub fn new(config: Config, hardware: Hardware, provider: Box<dyn Provider>, timing: Timing, now: Time) -> Self {
        let mut cloud = Cloud::new(&config, timing);
        for (name, pool) in &config.pools {
            cloud.add(name, pool.clouds.first(), pool.min_at(now, Duration::ZERO, &config.time_zone), now);
        }
        let mut slurm = Slurm::default();
        slurm.partitions = hardware.slurms_partitions();
        let batch_start_timeout = Duration::from_secs(10);
        let snapshot = Snapshot {
            queue: Some(Queue::default()),
            slurmctld: Some(Slurmctld { recovered_at: None, loaded_at: Moment::default(), batch_start_timeout }),
            pools: Some(config.worker_pools().map(|(name, _)| name.clone()).collect()),
            reports: Some(Reports { listening_since: Moment(now.0), ..Reports::default() }),
            ..Snapshot::default()
        };
        let memory = Memory::default();
        Self {
            now,
            config,
            hardware,
            cloud,
            provider,
            slurm,
            snapshot,
            memory,
            jobs_shown: None,
            under_way: Vec::new(),
        }
    }

    pub fn clocks(&self) -> Now {
        Now { wall: self.now, steady: Moment(self.now.0) }
    }

    /// Lets the time until `now` pass. The controller does no more in it than a joining worker waits for.
    pub fn advance_to(&mut self, now: Time, observe: Observer) -> Changes {
        self.now = now;
        self.carry_out_waiting_steps(observe);
        let mut changes = Changes { in_vms: self.cloud.advance_to(now, &mut *self.provider), job_ended: false };
        // One round for a new worker's export, and one to open its node.
        for _ in 0..2 {
            if !self.run_agents() {
                break;
            }
            changes.in_vms = true;
            self.admit_joining_workers(observe);
        }
        if !self.cloud.has(Fault::SlurmDown) {
            self.slurm.reservations.retain(|reservation| reservation.end > now.secs());
            changes.job_ended = self.slurm.end_jobs(now);
        }
        changes
    }

    fn admit_joining_workers(&mut self, observe: Observer) {
        let nodes = self.slurm.hosts.values().map(|host| &host.record).filter(|_| !self.cloud.has(Fault::SlurmDown));
        let joining: Vec<_> =
            nodes.filter(|node| node.mark() == Some(Mark::Joining)).map(|it| it.name.clone()).collect();
        let plan = plan_joins(&self.snapshot, &joining, &self.config, &self.memory, self.clocks());
        self.memory = plan.memory;
        self.apply(&plan.steps, observe);
    }

    /// Reads Slurm and the cloud, and makes a whole plan. The world keeps the plan's memory.
    pub fn plan(&mut self) -> Plan {
        self.observe();
        let mut plan = plan(&self.snapshot, &self.config, &self.memory, self.clocks());
        self.memory = std::mem::take(&mut plan.memory);
        self.snapshot.results.clear();
        self.provider.note_plan(&plan, self.now);
        self.withdraw(&plan.withdrawn);
        plan
    }

    fn observe(&mut self) {
        self.provider.read(&self.cloud, &mut self.snapshot, self.now);
        self.snapshot.under_way = self.under_way.iter().map(|(step, _)| step.action.clone()).collect();
        self.report_steps();
        let mut queue = self.snapshot.queue.take().unwrap_or_default();
        if self.cloud.has(Fault::SlurmDown) {
            return;
        }
        let nodes = |of_the_site| {
            self.slurm.hosts.values().filter(move |host| host.is_the_sites == of_the_site).map(|host| &host.record)
        };
        let shown = self.jobs_shown.take().unwrap_or_else(|| (0..self.slurm.waiting.len()).collect());
        let jobs = self.slurm.running.iter().chain(shown.into_iter().map(|place| &self.slurm.waiting[place]));
        queue.read_at = Moment(self.now.0);
        refill(&mut queue.nodes, nodes(false));
        refill(&mut queue.site_nodes, nodes(true));
        refill(&mut queue.jobs, jobs.map(|job| &job.record));
        refill(&mut queue.reservations, self.slurm.reservations.iter());
        refill(&mut queue.partitions, self.slurm.partitions.iter());
        self.snapshot.queue = Some(queue);
    }

    /// The controller's agent dies and starts again, with or without its state file.
    pub fn restart_controller(&mut self, loses_state: bool) {
        let now = self.clocks();
        let stored = if loses_state { Default::default() } else { self.memory.to_stored(now) };
        self.memory = Memory::from_stored(stored, now);
        self.under_way.clear();
        self.snapshot.results.clear();
        self.snapshot.cloud = None;
        self.snapshot.queue = None;
        let fenced = self.snapshot.reports.take().unwrap_or_default().fenced;
        self.snapshot.reports = Some(Reports { listening_since: now.steady, fenced, ..Reports::default() });
        self.snapshot.slurmctld.iter_mut().for_each(|slurmctld| slurmctld.recovered_at = None);
    }
}

/// Makes `copy` equal to `records`. Few of those change between two turns, and comparing costs less than cloning.
fn refill<'a, T: Clone + PartialEq + 'a>(copy: &mut Vec<T>, records: impl Iterator<Item = &'a T>) {
    let mut length = 0;
    for record in records {
        match copy.get_mut(length) {
            Some(known) if known == record => {}
            Some(known) => known.clone_from(record),
            None => copy.push(record.clone()),
        }
        length += 1;
    }
    copy.truncate(length);
}
