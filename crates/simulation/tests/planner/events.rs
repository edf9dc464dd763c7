//! What users, administrators and accidents do to a simulated cluster.

use std::sync::Arc;
use std::time::Duration;

use oneburst_model::worker::WorkerState;
use oneburst_model::{PoolName, VmId, VmState};
use oneburst_planner::{Refresh, plan_roll_call};
use oneburst_simulation::World;
use oneburst_simulation::cloud::{Agent, Direct, Fault, Vm};
use oneburst_simulation::slurm::{NEVER, Queued};
use oneburst_simulation::trace::TraceJob;
use oneburst_slurm::{Constraint, JobId, JobState, Reservation};
use serde::Deserialize;

use crate::cluster::{Cluster, host_of, provider_mut};
use crate::invariants;

pub const ADMINISTRATORS_REASON: &str = "bad fan";
/// slurmctld saves its state this often.
const UNSAVED: Duration = Duration::from_secs(5);
/// Longer than a roll call.
const STRAY_STEPS_LINGER: Duration = Duration::from_secs(40);

/// A VM, a job or a pool is named by its place among those that run, or that there are.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    Wait(u32),
    Submit(Submission),
    /// With `--constraint=partner`, if there is such a cloud.
    SubmitToThePartner(Submission),
    /// A job of one CPU that must have that VM's node.
    SubmitTo(usize),
    /// A job of one whole node, to the site's partition alone or to that and `all`.
    SubmitToTheSite(bool),
    Suspend(usize),
    /// The job's prolog fails, so Slurm requeues and holds it, and drains its node.
    FailLaunch(usize),
    /// Slurm takes the job for running, and its script never arrives.
    LoseLaunch(usize),
    /// The same for its prolog.
    LoseProlog(usize),
    /// The job's script dies unknown to Slurm, and its other steps remain.
    LoseScript(usize),
    Kill(usize),
    PowerOff(usize),
    /// Someone suspends a VM, where `Suspend` is of a job.
    SuspendVm(usize),
    /// The VM's host is lost.
    Crash(usize),
    /// No packet reaches the VM any more, and its cloud goes on showing it as running.
    CutOff(usize),
    /// The same for every VM, as when the controller's link fails.
    CutOffAll,
    /// No packet reaches the VM, and its cloud shows why.
    Migrate(usize),
    /// Ends those three.
    Reconnect,
    /// The guest is reset, with no time to leave.
    Reboot(usize),
    StopAgent(usize),
    AdministratorDrains(usize),
    AdministratorDeletes(usize),
    /// `scontrol update nodename=ALL state=resume`, which takes a placeholder out of the state FUTURE.
    ResumeAll,
    SlurmDrains(usize),
    /// For an hour from now.
    Reserve(usize),
    /// That many nodes of the first pool, from that many seconds ahead, for two minutes.
    Book(u32, u64),
    Start(Fault),
    End(Fault),
    Pause(usize),
    Refresh(usize),
    Retry(usize),
    /// Someone logs in to each login node, or everyone logs out.
    LogIn(bool),
    /// The refresh that follows an upgrade to a later Slurm, or a change of `setup`: `pool refresh --at-once`.
    Upgrade(usize),
    /// The controller restarts as a later release, so that the agent of every VM that has come up is outdated.
    UpgradeController,
    /// With the direct provider, the pool's VMs are made from other settings from now on.
    ChangeSettings(usize),
    /// With the direct provider, the controller gets another address.
    MoveController,
    /// The budget runs out, or is raised.
    Budget(bool),
    /// `oneburst stop` begins, or is called off.
    Stop(bool),
    /// The controller dies after that many steps of its next plan that has any, and loses its state file or not.
    ControllerDies(usize, bool),
    /// slurmctld ends, and the agent starts it again. It forgets the latest starts.
    SlurmctldCrashes,
    /// The next listing claims to be complete, and lacks that role and its VMs.
    WrongListing(usize),
}

/// What a job needs on each of its nodes.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Submission {
    pub copies: u32,
    pub nodes: u32,
    pub cpus: u32,
    pub gpus: u32,
    pub seconds: u32,
    pub held: bool,
}

impl Default for Submission {
    fn default() -> Self {
        Self { copies: 1, nodes: 1, cpus: 1, gpus: 0, seconds: 20, held: false }
    }
}

impl Cluster {
    /// `Wait` is the caller's to carry out.
    pub fn undergo(&mut self, event: &Event) {
        let now = self.now;
        match *event {
            Event::Wait(_) => {}
            Event::Submit(ref submission) => (0..submission.copies).for_each(|_| _ = self.submit(submission)),
            Event::SubmitToThePartner(ref submission) => {
                if self.config.clouds.iter().any(|(name, _)| name.as_str() == "partner") {
                    Arc::make_mut(&mut self.submit(submission).record.request).constraint =
                        Constraint::parse("partner");
                }
            }
            Event::SubmitTo(index) => {
                if let Some(node) = self.sound_node(index) {
                    Arc::make_mut(&mut self.submit(&Submission::default()).record.request).required_nodes = vec![node];
                }
            }
            Event::SubmitToTheSite(_) if self.config.attach.is_none() => {}
            Event::SubmitToTheSite(may_burst) => {
                let job = self.submit(&Submission { cpus: 4, ..Submission::default() });
                let partitions = &mut Arc::make_mut(&mut job.record.request).partitions;
                partitions.retain(|_| may_burst);
                partitions.insert(0, "batch".into());
            }
            Event::Suspend(index) => self.suspend_job(index),
            Event::FailLaunch(index) => self.fail_launch(index),
            Event::LoseLaunch(index) => self.lose_launch(index, "None"),
            Event::LoseProlog(index) => self.lose_launch(index, "Prolog"),
            Event::LoseScript(index) => self.lose_script(index),
            Event::Kill(index) => self.change_vm(index, |vm| vm.enter(VmState::Done, now)),
            Event::PowerOff(index) => self.change_vm(index, |vm| vm.enter(VmState::PoweredOff, now)),
            Event::SuspendVm(index) => self.change_vm(index, |vm| vm.enter(VmState::Parked, now)),
            Event::Crash(index) => self.change_vm(index, |vm| vm.enter(VmState::Lost, now)),
            Event::CutOff(index) => self.change_vm(index, |vm| _ = vm.cut_off_since.get_or_insert(now)),
            Event::CutOffAll => self.cloud.vms.values_mut().for_each(|vm| _ = vm.cut_off_since.get_or_insert(now)),
            Event::Migrate(index) => self.change_vm(index, |vm| {
                vm.is_migrating |= vm.cut_off_since.is_none();
                vm.cut_off_since.get_or_insert(now);
            }),
            Event::Reconnect => {
                for vm in self.cloud.vms.values_mut() {
                    vm.cut_off_since = None;
                    vm.is_migrating = false;
                }
            }
            Event::Reboot(index) => {
                let timing = self.cloud.timing;
                // A moment later, so that it is another boot than one that began at this turn.
                self.change_vm(index, |vm| vm.boot(Agent::Current, now + Duration::from_millis(1), timing));
            }
            Event::StopAgent(index) => self.change_vm(index, |vm| vm.guest.agent = Agent::Absent),
            Event::AdministratorDrains(index) => self.drain(index, ADMINISTRATORS_REASON),
            Event::SlurmDrains(index) => self.drain(index, "Kill task failed"),
            Event::AdministratorDeletes(index) => {
                let slurm = &self.slurm;
                let is_unused = |name: &String| {
                    let host = slurm.host(name).unwrap();
                    host.jobs == 0 && !slurm.is_reserved(&host.record.name) && !slurm.is_required(&host.record.name)
                };
                self.sound_node(index).filter(is_unused).into_iter().for_each(|node| self.slurm.delete(&node));
            }
            Event::ResumeAll => {
                let name = self.pool(0).placeholder(1);
                if self.slurm.host(&name).is_none() {
                    let mut host = self.host(&name, "");
                    host.record.state.silent = true;
                    self.slurm.add_host(host);
                }
            }
            Event::Reserve(index) => {
                if let Some(node) = self.sound_node(index).filter(|it| !self.slurm.is_reserved(&it.parse().unwrap())) {
                    self.reserve([node], 0, 3600);
                }
            }
            Event::Book(nodes, ahead) => {
                let pool = self.pool(0);
                if self.slurm.reservations.is_empty() && self.snapshot.shapes.keys().any(|it| it.pool == pool) {
                    self.reserve((1..=nodes).map(|number| pool.placeholder(number)), ahead, 120);
                }
            }
            Event::Start(fault) => drop(self.cloud.faults.insert(fault)),
            Event::End(fault) => drop(self.cloud.faults.remove(&fault)),
            Event::Budget(is_spent) => self.snapshot.over_budget = is_spent,
            Event::Stop(is_stopping) => self.snapshot.is_stopping = is_stopping,
            Event::Pause(index) => {
                let pool = self.pool(index);
                self.snapshot.orders.entry(pool).or_default().paused ^= true;
            }
            Event::Refresh(index) | Event::Upgrade(index) => {
                let pool = self.pool(index);
                let size = self.cloud.live(&pool);
                let earlier = self.snapshot.orders.get(&pool).and_then(|orders| orders.refresh);
                let at_once = matches!(event, Event::Upgrade(_)) || earlier.is_some_and(|refresh| refresh.at_once);
                let refresh = self.cloud.vms.keys().max().map(|id| Refresh { up_to: *id, size, at_once });
                self.snapshot.orders.entry(pool).or_default().refresh = refresh;
            }
            Event::Retry(index) => {
                let pool = self.pool(index);
                self.snapshot.orders.entry(pool).or_default().retry = true;
            }
            Event::LogIn(is_in_use) => {
                let login_nodes = self.cloud.vms.values_mut().filter(|vm| vm.guest.state == WorkerState::ServingLogins);
                login_nodes.for_each(|vm| vm.guest.is_in_use = is_in_use);
            }
            Event::UpgradeController => {
                let running = self.cloud.vms.values_mut().filter(|vm| vm.guest.state != WorkerState::Preparing);
                running.for_each(|vm| vm.guest.agent = Agent::Outdated);
                self.restart_controller(false);
            }
            Event::ChangeSettings(index) => {
                let change = self.cloud.vms.keys().max().map(|newest| (self.pool(index), *newest));
                if let Some(direct) = provider_mut::<Direct>(self) {
                    direct.changed_after.extend(change);
                }
            }
            Event::MoveController => {
                self.cloud.vms.values_mut().for_each(|vm| vm.has_stale_record = vm.cloud.is_some())
            }
            Event::ControllerDies(after, loses_state) => self.death = Some((after, loses_state)),
            Event::SlurmctldCrashes => self.crash_slurmctld(),
            Event::WrongListing(index) => self.oneflow().role_left_out = Some(self.pool(index)),
        }
    }

    fn pool(&self, index: usize) -> PoolName {
        self.config.pools.keys().nth(index % self.config.pools.len()).unwrap().clone()
    }

    fn running_vm(&self, index: usize) -> Option<VmId> {
        let running = || self.cloud.vms.iter().filter(|(_, vm)| vm.guest_runs()).map(|(id, _)| *id);
        running().nth(index % running().count().max(1))
    }

    fn change_vm(&mut self, index: usize, change: impl FnOnce(&mut Vm)) {
        self.running_vm(index).and_then(|id| self.cloud.vms.get_mut(&id)).map(change);
    }

    /// The name of that VM's node, if it is in service.
    fn sound_node(&self, index: usize) -> Option<String> {
        let node = &host_of(self, self.running_vm(index)?)?.record;
        node.reason.is_empty().then(|| node.name.to_string())
    }

    fn drain(&mut self, index: usize, reason: &str) {
        self.sound_node(index).into_iter().for_each(|node| self.slurm.drain(&node, reason));
    }

    fn reserve(&mut self, nodes: impl IntoIterator<Item = String>, ahead: u64, seconds: u64) {
        let is_free = |name: &String| self.slurm.reservations.iter().all(|it| it.name != *name);
        let name = (1..).map(|number| format!("r{number}")).find(is_free).unwrap();
        let start = self.now.secs() + ahead;
        let nodes = nodes.into_iter().collect();
        self.slurm.reservations.push(Reservation {
            name,
            nodes,
            start,
            end: start + seconds,
            ..Reservation::default()
        });
    }

    fn submit(&mut self, &Submission { nodes, cpus, gpus, seconds, held, .. }: &Submission) -> &mut Queued {
        self.last_job += 1;
        // With its launch, it holds its nodes for just under that many seconds.
        let run_time = Duration::from_secs(seconds.into()) - Duration::from_millis(500);
        let job = TraceJob {
            arrives: self.now,
            run_time,
            nodes: Some(nodes),
            cpus: cpus * nodes,
            gpus: gpus * nodes,
            ..TraceJob::default()
        };
        let mut job = self.hardware.queued(JobId(self.last_job), &job);
        job.record.priority = (!held).into();
        job.record.reason = if held { "JobHeldUser" } else { "Resources" }.into();
        self.slurm.waiting.push_back(job);
        self.slurm.waiting.back_mut().unwrap()
    }

    /// The place in `running` of a job that is getting on, on VMs.
    fn sound_job(&self, index: usize) -> Option<usize> {
        let is_sound = |place: &usize| {
            let job = &self.slurm.running[*place];
            job.ends != NEVER && job.shares.iter().all(|(key, _)| !self.slurm.hosts[key].is_the_sites)
        };
        let sound: Vec<_> = (0..self.slurm.running.len()).filter(is_sound).collect();
        sound.get(index % sound.len().max(1)).copied()
    }

    fn suspend_job(&mut self, index: usize) {
        let Some(place) = self.sound_job(index) else { return };
        let slurm = &mut self.slurm;
        let job = &mut slurm.running[place];
        job.record.state = JobState::Suspended;
        job.ends = NEVER;
        for (key, share) in &job.shares {
            let node = &mut slurm.hosts.get_mut(key).unwrap().record;
            node.allocated = node.allocated.less(*share);
        }
    }

    /// Lets every suspended job go on. One whose VM has died meanwhile does not.
    pub fn resume_jobs(&mut self) {
        let World { slurm, now, .. } = &mut **self;
        for job in slurm.running.iter_mut().filter(|job| job.record.state == JobState::Suspended) {
            job.record.state = JobState::Running;
            if job.shares.iter().all(|(key, _)| slurm.hosts[key].steps.contains(&job.record.id)) {
                job.ends = *now + job.run_time;
            }
            for (key, share) in &job.shares {
                let node = &mut slurm.hosts.get_mut(key).unwrap().record;
                node.allocated = node.allocated.plus(*share);
            }
        }
    }

    fn fail_launch(&mut self, index: usize) {
        let Some(place) = self.sound_job(index) else { return };
        let now = self.now;
        let id = self.slurm.running[place].record.id;
        let node = self.slurm.running[place].record.nodes[0].clone();
        self.slurm.requeue(|job| job.record.id == id, now);
        if self.slurm.host(&node).unwrap().record.reason.is_empty() {
            self.slurm.drain(&node, "Prolog error");
        }
        let job = &mut self.slurm.waiting.iter_mut().find(|job| job.record.id == id).unwrap().record;
        job.priority = 0;
        job.reason = "launch failed requeued held".into();
    }

    fn lose_launch(&mut self, index: usize, reason: &str) {
        let Some(place) = self.sound_job(index) else { return };
        let slurm = &mut self.slurm;
        let job = &mut slurm.running[place];
        job.ends = NEVER;
        job.record.reason = reason.into();
        slurm.hosts.get_mut(&job.shares[0].0).unwrap().steps.remove(&job.record.id);
    }

    fn lose_script(&mut self, index: usize) {
        let Some(place) = self.sound_job(index) else { return };
        let World { slurm, cloud, .. } = &mut **self;
        let job = &mut slurm.running[place];
        let vm = slurm.hosts[&job.shares[0].0].machine.and_then(|(vm, _)| cloud.vms.get_mut(&vm));
        if let Some(vm) = vm.filter(|vm| vm.guest.lost_script.is_none()) {
            job.ends = NEVER;
            vm.guest.lost_script = Some(job.record.id);
        }
    }

    fn crash_slurmctld(&mut self) {
        let clocks = self.clocks();
        let World { slurm, snapshot, cloud, now, .. } = &mut **self;
        // A requeued job that was still completing now waits for the nodes of VMs that have gone.
        for job in &mut slurm.waiting {
            let is_deleted = |name: &String| {
                slurm.hosts.values().all(|host| host.record.name.as_str() != name)
                    && cloud.vms.iter().all(|(id, vm)| vm.pool.node_name(*id) != *name)
            };
            if !job.earlier_nodes.is_empty() && job.earlier_nodes.iter().all(is_deleted) && job.record.priority > 0 {
                job.record.nodes = std::mem::take(&mut job.earlier_nodes);
                job.record.state = JobState::Passing;
                job.record.reason = "NodeDown".into();
            }
        }
        // A site's own slurmctld is not the agent's to start, and gets no roll call.
        let Some(slurmctld) = &mut snapshot.slurmctld else { return };
        slurmctld.loaded_at = clocks.steady;
        slurmctld.recovered_at = Some(clocks.steady);
        let slurmctld = *slurmctld;

        let is_forgotten = |job: &Queued| now.since(job.started) < UNSAVED && job.ends != NEVER;
        let forgotten: Vec<_> =
            slurm.running.iter().filter(|job| is_forgotten(job)).map(|job| job.record.clone()).collect();
        slurm.requeue(is_forgotten, *now);
        for record in forgotten {
            for name in &record.nodes {
                slurm.host_mut(name).unwrap().stray = Some((record.id, *now + STRAY_STEPS_LINGER));
            }
            let job = slurm.waiting.iter_mut().find(|job| job.record.id == record.id).unwrap();
            job.earlier_nodes.clear();
            job.record.restarts = record.restarts;
            job.record.eligible = None;
        }
        if !self.cloud.has(Fault::SlurmDown) {
            let own = self.slurm.hosts.values().filter(|host| host.machine.is_some());
            let nodes: Vec<_> = own.map(|host| host.record.clone()).collect();
            let plan = plan_roll_call(&nodes, slurmctld, &self.memory, clocks);
            self.memory = plan.memory;
            self.apply(&plan.steps, &mut invariants::check_step);
        }
    }
}
