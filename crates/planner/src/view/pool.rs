//! A pool with its settings as they hold now, and its workers.

use std::time::Duration;

use oneburst_cluster::{Config, Pool, SlurmKind};
use oneburst_model::cloud::{Listing, Role};
use oneburst_model::{Mark, PoolName, PoolRole, Time, VmId, VmState};
use oneburst_slurm::{Partition, Reservation};

use super::slots::{self, Slot};
use super::{Closure, Phase, SubpoolView, Worker, site};
use crate::action::{Action, LearnedShape};
use crate::draft::Draft;
use crate::memory::Memory;
use crate::snapshot::{Orders, Queue, Snapshot};

pub(crate) struct PoolView<'a> {
    pub name: &'a PoolName,
    pub settings: Pool,
    pub role: &'a Role,
    /// The preferred one first. A pool that has been removed has none.
    pub subpools: Vec<SubpoolView<'a>>,
    pub orders: Orders,
    /// With one, every VM goes when its jobs end, and none is asked for.
    pub closure: Option<Closure>,
    pub workers: Vec<Worker<'a>>,
    /// What the pool's bookings still lack.
    pub slots: Vec<Slot<'a>>,
    /// A reservation that begins by then keeps its VMs.
    booking_horizon: Time,
    is_attached: bool,
}

impl<'a> PoolView<'a> {
    pub(super) fn without_workers(
        name: &'a PoolName,
        role: &'a Role,
        (cloud, queue): (&'a Listing, &'a Queue),
        snapshot: &'a Snapshot,
        config: &Config,
        memory: &Memory,
        wall: Time,
    ) -> Self {
        let mut orders = snapshot.orders.get(name).copied().unwrap_or_default();
        let (mut settings, mut subpools) = match config.pool(name.as_str()).filter(|_| !orders.retiring) {
            None if cloud.abilities.makes_roles => (Pool { max: Some(0), ..Pool::default() }, Vec::new()),
            settings => {
                let settings = settings.cloned().unwrap_or_default();
                let subpools = SubpoolView::all_of(name, &settings, cloud, &snapshot.shapes);
                (settings, subpools)
            }
        };
        let lead_time = slots::lead_time(memory, subpools.iter().map(|subpool| &subpool.name));
        settings.min = settings.min_at(wall, lead_time, &config.time_zone);
        let mut slots = slots::slots(&queue.reservations, name, &settings, wall + lead_time);
        // People can reach their files through a login node, whatever keeps jobs from running.
        let closure = Closure::of(snapshot).filter(|_| has_nodes(&settings));
        if let Some(closure) = closure {
            orders.paused = false;
            settings.min = 0;
            subpools.iter_mut().for_each(|subpool| subpool.close(closure));
            slots.iter_mut().for_each(|slot| slot.due = false);
        }
        Self {
            name,
            settings,
            role,
            subpools,
            orders,
            closure,
            workers: Vec::with_capacity(role.vms.len()),
            slots,
            // Twice the lead time, or a quicker boot than usual would let a VM go that was just booted for it.
            booking_horizon: wall + lead_time * 2,
            is_attached: config.slurm_kind() == SlurmKind::Attached,
        }
    }

    /// Whether its VMs become Slurm's nodes. Those of the login pool do not.
    pub fn has_nodes(&self) -> bool {
        has_nodes(&self.settings)
    }

    /// Whether a reservation keeps a VM whose node it names.
    pub(super) fn keeps_vm_for(&self, reservation: &Reservation) -> bool {
        let is_near = slots::begins_by(reservation, self.booking_horizon) && self.closure.is_none();
        self.closure != Some(Closure::Stop) && (!self.is_autoscaled() || !reservation.is_movable() || is_near)
    }

    /// The worker's phase in this pool, which differs from its own only for a VM that runs and takes no jobs yet.
    pub(super) fn phase_of(&self, worker: &Worker, stalled_for: Duration) -> Phase {
        let has_failed = || worker.has_failed_to_install() || stalled_for >= self.settings.time_to_join();
        if worker.phase != Phase::Starting || worker.state() != Some(VmState::Running) {
            worker.phase
        } else if !self.has_nodes() {
            Phase::ServingLogins
        } else if !self.is_autoscaled() && has_failed() {
            // Nothing would replace the VM, so it is kept for its owner to look at.
            Phase::Unjoined
        } else {
            Phase::Starting
        }
    }

    /// Whether the VM has run for half its `boot_timeout` with no word from its agent, and nothing says why.
    pub(super) fn is_overdue_to_call(&self, worker: &Worker, stalled_for: Duration) -> bool {
        let is_unexplained = worker.report.is_none() && worker.note.is_none() && worker.node.is_none();
        matches!(worker.phase, Phase::Starting | Phase::Unjoined | Phase::ServingLogins)
            && worker.state() == Some(VmState::Running)
            && is_unexplained
            && stalled_for > self.settings.boot_timeout / 2
    }

    /// The VMs that wait for a host.
    pub fn unplaced(&self) -> impl Iterator<Item = &Worker<'_>> {
        self.workers.iter().filter(|it| it.phase == Phase::Starting && it.state() == Some(VmState::Pending))
    }

    pub fn count(&self, phases: &[Phase]) -> u32 {
        self.workers.iter().filter(|worker| phases.contains(&worker.phase)).count() as u32
    }

    /// The VMs that count against `max`.
    pub fn live(&self) -> u32 {
        self.workers.len() as u32 - self.count(&[Phase::Gone])
    }

    pub fn is_in(&self, partition: &Partition) -> bool {
        if !self.has_nodes() {
            false
        } else if self.is_attached {
            site::takes_vms_of(partition, self.name)
        } else {
            partition.node_sets.iter().any(|set| set == "ALL" || *set == self.name.node_set())
        }
    }

    pub fn is_autoscaled(&self) -> bool {
        self.settings.max.is_some()
    }

    /// Whether the pool grows and shrinks by itself at the moment.
    pub fn is_scaling(&self) -> bool {
        self.is_autoscaled() && !self.orders.paused
    }

    /// How many more VMs `max` allows.
    pub fn room(&self) -> u32 {
        self.settings.max.map_or(0, |max| max.saturating_sub(self.live()))
    }

    /// The parked VMs that a subpool can have back, those that are quickest to wake first.
    pub fn wakeable(&self, subpool: usize) -> impl Iterator<Item = &Worker<'a>> {
        let has_any = self.is_scaling() && !self.role.parked.is_empty();
        let workers = if has_any { self.workers.as_slice() } else { &[] };
        let is_sound = move |it: &&Worker| {
            it.subpool == Some(subpool) && it.takes_actions() && !self.must_replace(it) && !self.has_old_settings(it)
        };
        let in_state = move |state| workers.iter().filter(move |it| it.is_parked() && it.state() == Some(state));
        let states = [VmState::Running, VmState::Parked, VmState::PoweredOff, VmState::ShuttingDown];
        states.into_iter().flat_map(in_state).filter(is_sound)
    }

    /// How many more VMs the pool can put in service: new ones, and parked ones.
    pub fn headroom(&self) -> u32 {
        self.room() + (0..self.subpools.len()).flat_map(|subpool| self.wakeable(subpool)).count() as u32
    }

    /// Drains a usable node for another purpose than idleness, so that later rules no longer count on it.
    pub fn drain(&mut self, vm: VmId, mark: Mark, reason: &str, draft: &mut Draft) {
        for worker in self.workers.iter_mut().filter(|worker| worker.id == vm) {
            worker.phase = Phase::Draining;
            if let Some(node) = worker.node {
                draft.step(Action::Drain { node: node.name.clone(), mark }, reason);
            }
        }
    }

    /// Whether a refresh is to replace the VM.
    pub fn is_outdated(&self, vm: VmId) -> bool {
        self.orders.refresh.is_some_and(|refresh| vm <= refresh.up_to)
    }

    /// Whether the VM must go as soon as its jobs end: for a refresh, or since it is unwanted.
    pub fn must_replace(&self, worker: &Worker) -> bool {
        self.is_unwanted(worker) || self.is_outdated(worker.id)
    }

    /// Whether the VM's pool or its cloud was removed, or the pool is closed.
    pub fn is_unwanted(&self, worker: &Worker) -> bool {
        worker.subpool.is_none() || self.closure.is_some()
    }

    /// Whether the VM was made from other settings than its subpool has now.
    pub fn has_old_settings(&self, worker: &Worker) -> bool {
        worker.subpool.is_some_and(|index| Some(worker.id) <= self.subpools[index].changed_after)
    }

    /// Whether a VM must be seen before a subpool's shape can be trusted.
    pub fn needs_shape_in(&self, subpool: &SubpoolView) -> bool {
        let is_stale = |it: &LearnedShape| self.is_outdated(it.from) || Some(it.from) <= subpool.shape_changed_after;
        self.has_nodes() && self.settings.max.is_some_and(|max| max > 0) && subpool.learned.is_none_or(is_stale)
    }

    pub fn needs_shape(&self) -> bool {
        self.subpools.iter().any(|subpool| self.needs_shape_in(subpool))
    }

    /// The workers that are like those which a subpool gets now.
    pub fn workers_shaped_as(&self, subpool: &SubpoolView) -> impl Iterator<Item = &Worker<'a>> {
        self.workers.iter().filter(|worker| {
            worker.subpool.is_some_and(|index| self.subpools[index].shape_name == subpool.shape_name)
                && Some(worker.id) > subpool.shape_changed_after
        })
    }

    /// The shapes that are known, that of the preferred cloud first.
    pub fn shapes(&self) -> impl Iterator<Item = &'a LearnedShape> {
        self.subpools.iter().filter_map(|subpool| subpool.learned)
    }

    /// Whether the last request in any of the pool's clouds has failed.
    pub fn has_failure(&self, memory: &Memory) -> bool {
        self.subpools.iter().any(|subpool| memory.failure(&subpool.name).is_some())
    }
}

fn has_nodes(settings: &Pool) -> bool {
    settings.role == PoolRole::Compute
}
