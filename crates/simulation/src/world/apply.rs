//! Carries out the planner's steps in the model.

use std::sync::Arc;
use std::time::Duration;

use oneburst_model::{Mark, Moment, Subpool, Time, VmId};
use oneburst_planner::{Action, Outcome, Step, StepResult};
use oneburst_slurm::{Job, JobHandle, JobId, JobState, NodeName};

use super::{Observer, World};
use crate::cloud::Fault;
use crate::slurm::{self, Host, NOWHERE};

/// How long an action waits for its turn under [`Fault::SlowActions`].
const SLOW_ACTION: Duration = Duration::from_secs(3);

impl World {
    /// As in the controller, fences come first, reservations and jobs let go of a node next, and it is deleted last.
    pub fn apply(&mut self, steps: &[Step], observe: Observer) {
        let mut ordered: Vec<_> = steps.iter().collect();
        ordered.sort_by_key(|step| match step.action {
            Action::Fence { .. } | Action::MoveReservation { .. } | Action::ForgetNodes { .. } => 0,
            Action::Delete { .. } => 2,
            _ => 1,
        });
        for step in ordered {
            if step.action.changes_a_vm() && self.cloud.has(Fault::SlowActions) {
                self.under_way.push((step.clone(), self.now));
            } else {
                self.carry_out(step, self.now, observe);
            }
        }
        // A cloud that takes no time has started its new VMs already.
        if !steps.is_empty() && self.cloud.timing.step.is_zero() {
            self.cloud.advance_to(self.now, &mut *self.provider);
        }
    }

    pub(super) fn carry_out_waiting_steps(&mut self, observe: Observer) {
        while self.under_way.first().is_some_and(|(_, planned_at)| *planned_at + SLOW_ACTION <= self.now) {
            let (step, planned_at) = self.under_way.remove(0);
            self.carry_out(&step, planned_at, observe);
        }
    }

    pub(super) fn withdraw(&mut self, actions: &[Action]) {
        let withdrawn: Vec<_> = self.under_way.extract_if(.., |(step, _)| actions.contains(&step.action)).collect();
        for (step, planned_at) in withdrawn {
            self.record(step.action, Outcome::Skipped("its reason has gone".into()), planned_at);
        }
    }

    fn carry_out(&mut self, step: &Step, planned_at: Time, observe: Observer) {
        observe(self, step);
        let outcome = self.perform(&step.action);
        self.record(step.action.clone(), outcome, planned_at);
    }

    fn record(&mut self, action: Action, outcome: Outcome, planned_at: Time) {
        let result = StepResult { action, outcome, planned_at: Moment(planned_at.0), ended_at: Moment(self.now.0) };
        self.snapshot.results.push(result);
    }

    fn perform(&mut self, action: &Action) -> Outcome {
        let now = self.now;
        match action {
            Action::Grow { .. }
            | Action::Discard { .. }
            | Action::MarkReady { .. }
            | Action::UpdateRecord { .. }
            | Action::Terminate { .. }
            | Action::PowerOff { .. }
            | Action::PowerOn { .. }
            | Action::Park { .. }
            | Action::Suspend { .. }
            | Action::Wake { .. } => return self.provider.send(&mut self.cloud, action, now),

            Action::Learn { pool, cloud, learned } => {
                self.snapshot.shapes.insert(Subpool { pool: pool.clone(), cloud: cloud.clone() }, learned.clone());
            }
            Action::EndRefresh { pool } => self.snapshot.orders.entry(pool.clone()).or_default().refresh = None,
            Action::EndBackOff { pool } => self.snapshot.orders.entry(pool.clone()).or_default().retry = false,
            Action::SetPools { pools } => self.snapshot.pools = Some(pools.clone()),
            Action::Export { .. } if self.cloud.has(Fault::ExportRefused) => {
                return Outcome::Failed("exportfs failed".into());
            }
            Action::Export { vm, address } => drop(self.snapshot.exports.insert(*vm, *address)),
            Action::Unexport { vm } => return self.unexport(*vm),
            Action::Fence { vm } => {
                if let Some(reports) = &mut self.snapshot.reports {
                    reports.fenced.insert(*vm);
                    reports.vms.remove(vm);
                }
                return self.unexport(*vm);
            }
            Action::Register { vm } => {
                let report = self.snapshot.reports.as_mut().and_then(|reports| reports.vms.get_mut(vm));
                if let Some((report, vm)) = report.zip(self.cloud.vms.get_mut(vm)) {
                    report.may_register = true;
                    report.state_since = Moment(now.0);
                    vm.guest.must_register = true;
                }
            }

            _ if self.cloud.has(Fault::SlurmRefuses) => {
                return Outcome::Failed("scontrol failed: Access/permission denied".into());
            }
            Action::Drain { node, mark } => self.slurm.drain(node.as_str(), mark.reason()),
            Action::Resume { node } | Action::Open { node, .. } => {
                if let Some(host) = self.slurm.host_mut(node.as_str()) {
                    host.record.state = Default::default();
                    host.record.reason.clear();
                }
                self.slurm.has_new_capacity = true;
            }
            Action::Down { node } => self.abandon(node, Mark::Missing.reason()),
            Action::Evict { node, reason } => {
                self.slurm.drain(node.as_str(), reason);
                self.abandon(node, reason);
            }
            Action::Delete { node }
                if self.slurm.host(node.as_str()).is_some_and(|it| it.record.allocated.cpus > 0) =>
            {
                return Outcome::Failed("scontrol failed: Requested nodes are busy".into());
            }
            // A placeholder in the state FUTURE is in no reading.
            Action::Delete { node } | Action::RestorePlaceholder { node } => self.slurm.delete(node.as_str()),
            Action::MoveReservation { reservation, nodes } => return self.move_reservation(reservation, nodes),
            Action::Hasten { job } => self.change_job(job, |job| job.eligible = None),
            Action::Release { job } => self.change_job(job, |job| {
                job.priority = 1;
                job.reason = "Resources".into();
            }),
            Action::ForgetNodes { job, nodes, .. } => self.change_job(job, |job| {
                if let Some(required) = &nodes.required {
                    Arc::make_mut(&mut job.request).required_nodes.clone_from(required);
                }
            }),
            Action::Requeue { job, .. } => self.slurm.requeue(|queued| queued.record.id == *job, now),
            // Every job here is a batch job.
            Action::CancelInteractive { .. } => {}
            Action::Free { job } => self.free(*job),
            Action::SetPreemptMode { partition, mode } => {
                let named = self.slurm.partitions.iter_mut().filter(|it| it.name == *partition);
                named.for_each(|partition| partition.is_preemptible = mode != "off");
            }
        }
        Outcome::Done
    }

    fn unexport(&mut self, vm: VmId) -> Outcome {
        if self.cloud.has(Fault::ExportRefused) && self.snapshot.exports.contains_key(&vm) {
            return Outcome::Failed("exportfs failed".into());
        }
        self.snapshot.exports.remove(&vm);
        Outcome::Done
    }

    fn abandon(&mut self, node: &NodeName, reason: &str) {
        self.slurm.set_down(node.as_str(), reason, self.now);
        self.slurm.host_mut(node.as_str()).into_iter().for_each(|host| host.record.address = NOWHERE.to_owned());
    }

    fn change_job(&mut self, handle: &JobHandle, change: impl FnOnce(&mut Job)) {
        self.slurm.waiting.iter_mut().map(|job| &mut job.record).find(|job| job.handle() == *handle).map(change);
    }

    /// Jobs here have no time limit, so one on a new node would overlap the reservation.
    fn move_reservation(&mut self, name: &str, nodes: &[String]) -> Outcome {
        let Some(index) = self.slurm.reservations.iter().position(|it| it.name == name) else { return Outcome::Done };
        let mut new = nodes.iter().filter(|node| !self.slurm.reservations[index].nodes.contains(*node));
        if new.any(|node| self.slurm.host(node).is_some_and(|host| host.jobs > 0)) {
            return Outcome::Failed("scontrol failed: Requested nodes are busy".into());
        }
        self.slurm.reservations[index].nodes = nodes.iter().cloned().collect();
        Outcome::Done
    }

    /// The job's deleted nodes are made again and set down, which leaves them for the planner to delete.
    fn free(&mut self, id: JobId) {
        let Some(job) = self.slurm.waiting.iter_mut().map(|job| &mut job.record).find(|job| job.id == id) else {
            return;
        };
        job.state = JobState::Pending;
        job.reason = "Resources".into();
        for name in std::mem::take(&mut job.nodes) {
            if self.slurm.host(&name).is_none() {
                let record = slurm::node(&name, String::new(), self.hardware.pools[0].shape.clone(), 0);
                let node = record.name.clone();
                self.slurm.add_host(Host::new(record, String::new(), self.now));
                self.abandon(&node, Mark::Missing.reason());
            }
        }
    }
}
