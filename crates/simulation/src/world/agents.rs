//! What the worker agents do, and what the controller's listener makes of their reports.

use std::net::Ipv4Addr;
use std::time::Duration;

use oneburst_model::worker::WorkerState;
use oneburst_model::{Mark, Moment, NodeTag, Subpool, VmId, VmState};
use oneburst_planner::{Reports, Testimony, Unreachable, WorkerReport};

use super::World;
use crate::cloud::{Agent, Fault, SERVICE, Vm};
use crate::slurm::{self, Host};

/// From a worker's last heartbeat to the end of the first probe that does not reach it.
const FIRST_PROBE: Duration = Duration::from_secs(3);

impl World {
    /// Takes each agent as far as it can get by itself. Says whether one has news for which it awaits the controller.
    pub(super) fn run_agents(&mut self) -> bool {
        self.halt_jobs_of_dead_guests();
        let mut reports = self.snapshot.reports.take().unwrap_or_default();
        let mut vms = std::mem::take(&mut self.cloud.vms);
        let mut has_news = false;
        let now = Moment(self.now.0);
        for (id, vm) in &mut vms {
            vm.guest.starts_at.take_if(|at| *at <= self.now);
            let is_up = vm.guest_runs() && vm.guest.starts_at.is_none() && vm.cut_off_since.is_none();
            let acts = is_up && vm.guest.agent != Agent::Absent;
            if reports.fenced.contains(id) {
                let calls = acts && vm.guest.agent == Agent::Current;
                if vm.state == VmState::PoweredOff || (calls && vm.guest.state == WorkerState::Preparing) {
                    reports.fenced.remove(id);
                } else {
                    if calls {
                        vm.boot(Agent::Current, self.now, self.cloud.timing);
                    }
                    continue;
                }
            }
            if acts && matches!(vm.goal, Some((_, VmState::Done | VmState::PoweredOff))) {
                self.leave(*id, vm);
            }
            let report = reports.vms.get_mut(id).filter(|report| report.silent_since.is_none());
            if !acts || vm.guest.agent == Agent::Outdated {
                report.into_iter().for_each(|report| report.silent_since = Some(now));
                continue;
            }
            if report.is_none() {
                // Under OneFlow an agent that has just booted finds the controller through OneGate.
                if vm.cloud.is_none() && vm.guest.state == WorkerState::Preparing && self.cloud.is_down(&None) {
                    continue;
                }
                reports.vms.insert(*id, self.first_report(*id, vm));
                has_news = true;
            }
            let report = reports.vms.get_mut(id).expect("it is connected");
            has_news |= self.follow_assignment(*id, vm, report);
        }
        for (id, report) in &mut reports.vms {
            if !vms.contains_key(id) {
                report.silent_since.get_or_insert(now);
            }
        }
        // The listener keeps a silent VM's report for as long as the last listing has that VM.
        let is_listed = |id| self.snapshot.cloud.iter().flat_map(|it| it.roles.values()).any(|it| it.vms.contains(&id));
        reports.vms.retain(|id, report| report.silent_since.is_none() || is_listed(*id));
        reports.fenced.retain(|id| vms.contains_key(id) || is_listed(*id));
        self.cloud.vms = vms;
        self.probe(&mut reports);
        self.snapshot.reports = Some(reports);
        has_news
    }

    /// A witness finds just what the controller does.
    fn probe(&self, reports: &mut Reports) {
        let now = Moment(self.now.0);
        let earlier = std::mem::take(&mut reports.unreachable);
        for (id, vm) in &self.cloud.vms {
            let answers = vm.guest_runs() && vm.cut_off_since.is_none();
            let is_off = vm.is_parked || matches!(vm.state, VmState::PoweredOff | VmState::Parked);
            let silent_since = reports.vms.get(id).and_then(|report| report.silent_since);
            let is_probed = silent_since.is_none_or(|since| now.since(since) >= FIRST_PROBE);
            if !answers
                && is_probed
                && !is_off
                && !reports.fenced.contains(id)
                && !self.config.is_login(vm.pool.as_str())
            {
                let since = earlier.get(id).map_or(now, |earlier| earlier.since);
                reports
                    .unreachable
                    .insert(*id, Unreachable { since, probed_at: now, testimony: Testimony::NotReached });
            }
        }
    }

    fn halt_jobs_of_dead_guests(&mut self) {
        let is_gone = |(id, booted_at)| {
            self.cloud.vms.get(&id).is_none_or(|vm| !vm.guest_runs() || vm.guest.booted_at != booted_at)
        };
        let hosts =
            self.slurm.hosts.iter().filter(|(_, host)| !host.steps.is_empty() && host.machine.is_some_and(is_gone));
        for key in hosts.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.slurm.lose_steps(key);
        }
    }

    fn first_report(&self, id: VmId, vm: &mut Vm) -> WorkerReport {
        let mut report = WorkerReport {
            pool: vm.pool.clone(),
            name: Some(vm.pool.node_name(id).parse().expect("a pool's name can begin a node's")),
            address: Ipv4Addr::from(u32::from(Ipv4Addr::new(10, 0, 0, 0)) + id.0),
            state: vm.guest.state,
            state_since: Moment(self.now.0),
            silent_since: None,
            may_register: vm.guest.state == WorkerState::Running,
            may_open: false,
            hardware: None,
            problem: None,
            jobs_with_steps: Default::default(),
            jobs_without_script: Default::default(),
            runs_job_script: false,
            is_in_use: false,
            boot_id: None,
        };
        vm.guest.must_register = false;
        if vm.guest.state == WorkerState::Preparing {
            self.admit_if_name_is_free(vm, &mut report);
        }
        report
    }

    /// The listener lets a worker register at once if the last reading of Slurm has no node of its name.
    fn admit_if_name_is_free(&self, vm: &mut Vm, report: &mut WorkerReport) {
        let snapshot = &self.snapshot;
        let is_free = snapshot
            .queue
            .as_ref()
            .is_some_and(|queue| queue.nodes.iter().all(|it| Some(&it.name) != report.name.as_ref()));
        report.may_register = is_free && !snapshot.over_budget && !snapshot.is_stopping && !vm.is_parked;
        vm.guest.must_register = report.may_register;
    }

    /// Says whether the agent has come up from preparing or standing by.
    fn follow_assignment(&mut self, id: VmId, vm: &mut Vm, report: &mut WorkerReport) -> bool {
        let earlier = vm.guest.state;
        if vm.is_parked && earlier != WorkerState::Leaving {
            vm.guest.state = WorkerState::StandingBy;
            vm.guest.must_register = false;
            report.may_register = false;
        } else if earlier == WorkerState::StandingBy {
            vm.guest.state = WorkerState::Preparing;
            self.admit_if_name_is_free(vm, report);
        }
        let has_home = !self.snapshot.exports_home || self.snapshot.exports.get(&id) == Some(&report.address);
        match (vm.guest.state, &report.name) {
            (WorkerState::Preparing, _) if has_home && self.config.is_login(vm.pool.as_str()) => {
                vm.guest.state = WorkerState::ServingLogins;
            }
            (WorkerState::Preparing | WorkerState::Running, Some(name)) if has_home && vm.guest.must_register => {
                vm.guest.state = WorkerState::Running;
                // slurmd goes on trying until slurmctld answers.
                if !self.cloud.has(Fault::SlurmDown) {
                    vm.guest.must_register = false;
                    self.register(id, vm, name.as_str());
                }
            }
            _ => {}
        }
        let is_up = matches!(vm.guest.state, WorkerState::Running | WorkerState::ServingLogins);
        if is_up && !vm.runs_worker_agent && !self.cloud.is_down(&vm.cloud) {
            vm.ready = true;
            vm.runs_worker_agent = true;
        }
        report.may_open = vm.guest.state == WorkerState::Running;
        report.is_in_use = vm.guest.is_in_use;
        report.boot_id = Some(vm.guest.booted_at.0);
        if std::mem::replace(&mut report.state, vm.guest.state) != vm.guest.state {
            report.state_since = Moment(self.now.0);
        }
        vm.guest.state != earlier && !vm.is_parked
    }

    /// What slurmctld does when a slurmd registers. A node that it knows keeps its drain.
    fn register(&mut self, id: VmId, vm: &Vm, name: &str) {
        let machine = Some((id, vm.guest.booted_at));
        let Some(key) = self.slurm.key_of(name) else {
            let tag = NodeTag { service: SERVICE, vm: id, pool: vm.pool.clone() }.to_string();
            let mut record = slurm::node(name, tag, self.hardware.shape_of(&vm.pool).clone(), self.now.secs());
            record.features = Subpool { pool: vm.pool.clone(), cloud: vm.cloud.clone() }.features(&[]);
            self.slurm.add_host(Host { machine, ..Host::new(record, vm.pool.node_set(), self.now) });
            self.slurm.drain(name, Mark::Joining.reason());
            return;
        };
        self.slurm.requeue_missing_jobs(key, self.now);
        let host = self.slurm.hosts.get_mut(&key).expect("it was just found");
        host.machine = machine;
        host.record.address.clear();
        host.record.slurmd_started = self.now.secs();
        host.record.state.down = false;
        if !host.record.state.drain {
            host.record.reason.clear();
        }
    }

    /// One of a worker's own two writes: at shutdown it sets its node down, and deletes it if nothing is lost by that.
    fn leave(&mut self, id: VmId, vm: &mut Vm) {
        let was_running = std::mem::replace(&mut vm.guest.state, WorkerState::Leaving) == WorkerState::Running;
        let host = self.slurm.hosts.values().find(|host| host.machine.is_some_and(|(own, _)| own == id));
        let Some(node) = host.filter(|_| was_running && !self.cloud.has(Fault::SlurmDown)).map(|it| it.record.clone())
        else {
            return;
        };
        let is_planned = node.mark() == Some(Mark::Terminating);
        let reason = if is_planned || node.set_by_administrator() { &node.reason } else { Mark::Left.reason() };
        self.slurm.drain(node.name.as_str(), reason);
        self.slurm.set_down(node.name.as_str(), reason, self.now);
        let is_needed = self.slurm.is_reserved(&node.name) || (!is_planned && self.slurm.is_required(&node.name));
        if !is_needed && !node.set_by_administrator() {
            self.slurm.delete(node.name.as_str());
        }
    }

    /// Puts the jobs that have steps on each VM into its report.
    pub(super) fn report_steps(&mut self) {
        let Some(reports) = &mut self.snapshot.reports else { return };
        for host in self.slurm.hosts.values_mut() {
            host.stray.take_if(|(_, until)| *until <= self.now);
            let guest = host.machine.and_then(|(vm, _)| self.cloud.vms.get_mut(&vm)).map(|vm| &mut vm.guest);
            let lost_script = guest.and_then(|guest| {
                guest.lost_script.take_if(|job| !host.steps.contains(job));
                guest.lost_script
            });
            let report = host.machine.and_then(|(vm, _)| reports.vms.get_mut(&vm));
            let Some(report) = report.filter(|report| report.silent_since.is_none()) else { continue };
            if report.jobs_with_steps != host.steps {
                report.jobs_with_steps.clone_from(&host.steps);
            }
            report.jobs_with_steps.extend(host.stray.map(|(job, _)| job));
            report.jobs_without_script = lost_script.into_iter().collect();
        }
    }
}
