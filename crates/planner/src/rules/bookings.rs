//! Moves reservations between placeholders and real nodes.
//!
//! A reservation that names placeholders, and is not for maintenance, is a booking: each of those placeholders is a
//! slot that a VM must fill by its start. A slot is moved onto a node when it is due, or earlier if the pool is so
//! near `max` that no VM could be booted for it later. A node that dies or is let go gives its slot back.

use std::collections::{BTreeMap, BTreeSet};

use oneburst_model::Moment;
use oneburst_slurm::Reservation;

use super::joining::is_ready_to_open;
use crate::action::Action;
use crate::draft::Draft;
use crate::memory::Memory;
use crate::view::slots::Slot;
use crate::view::{Phase, PoolView, View, Worker};

/// The reservations that this plan changes: their new nodes, and why.
#[derive(Default)]
pub(crate) struct Moves<'a>(BTreeMap<&'a str, (BTreeSet<String>, BTreeSet<&'static str>)>);

impl<'a> Moves<'a> {
    fn swap(&mut self, reservations: &[&'a Reservation], from: &str, to: &str, reason: &'static str) {
        for reservation in reservations {
            let (nodes, reasons) =
                self.0.entry(&reservation.name).or_insert_with(|| (reservation.nodes.clone(), [].into()));
            nodes.remove(from);
            nodes.insert(to.to_owned());
            reasons.insert(reason);
        }
    }

    fn names(&self, reservation: &Reservation, node: &str) -> bool {
        self.0.get(reservation.name.as_str()).map_or(&reservation.nodes, |(nodes, _)| nodes).contains(node)
    }

    pub fn add_to(self, draft: &mut Draft) {
        for (name, (nodes, reasons)) in self.0 {
            let action = Action::MoveReservation { reservation: name.to_owned(), nodes: nodes.into_iter().collect() };
            draft.step(action, Vec::from_iter(reasons).join("; "));
        }
    }
}

/// Moves slots onto nodes. A new node is opened only once its booking is in place, or another job would take it.
pub(crate) fn fill<'a>(view: &mut View<'a>, moves: &mut Moves<'a>, memory: &Memory) {
    let now = view.now;
    for pool in &mut view.pools {
        // Slots beyond the VMs that could still come must be on nodes, where Slurm keeps long jobs off them.
        let will_be_free =
            |it: &&Worker| it.phase == Phase::Leaving || (it.phase == Phase::Starting && it.node.is_none());
        let to_come = pool.headroom() as usize + pool.workers.iter().filter(will_be_free).count();
        let mut surplus = pool.slots.len().saturating_sub(to_come);
        for slot in std::mem::take(&mut pool.slots) {
            let target = (slot.due || surplus > 0).then(|| best_node(pool, &slot, memory, now)).flatten();
            let Some((worker, node)) =
                target.map(|index| &mut pool.workers[index]).and_then(|it| it.node.map(|node| (it, node)))
            else {
                pool.slots.push(slot);
                continue;
            };
            let reason = if slot.due { "it is due" } else { "its pool is too near max to boot a VM for it later" };
            moves.swap(&slot.bookings, slot.placeholder, node.name.as_str(), reason);
            worker.reservations.extend(&slot.bookings);
            worker.is_held |= slot.due;
            worker.awaits_booking = true;
            surplus = surplus.saturating_sub(1);
        }
    }
}

/// The node for a slot: one that is reserved at other times, else a new one, else the one that is free soonest.
fn best_node(pool: &PoolView, slot: &Slot, memory: &Memory, now: Moment) -> Option<usize> {
    let can_serve = |(_, worker): &(usize, &Worker)| {
        let clashes = |own: &&Reservation| slot.bookings.iter().any(|booking| booking.meets(own));
        (is_ready_to_open(pool, worker, memory, now) || worker.phase == Phase::Usable)
            && worker.load.busy_until <= slot.start()
            && !worker.reservations.iter().any(clashes)
    };
    let candidates = pool.workers.iter().enumerate().filter(can_serve);
    candidates
        .min_by_key(|(_, it)| (!it.is_reserved(), it.phase == Phase::Usable, it.load.busy_until))
        .map(|(index, _)| index)
}

/// Moves reservations off nodes that are dead or about to go, so that deleting those purges nothing.
pub(crate) fn vacate<'a>(view: &View<'a>, moves: &mut Moves<'a>) {
    for worker in view.workers().chain(&view.orphans).filter(|worker| worker.is_reserved() && worker.is_movable()) {
        if !worker.is_cloud_readable {
            continue;
        }
        let Some((node, tag)) = worker.node.and_then(|node| Some((node, node.tag()?))) else { continue };
        let reason = match worker.phase {
            Phase::Leaving => "one of its nodes is being let go",
            Phase::Gone | Phase::Off if node.state.down => "one of its nodes is dead",
            _ => continue,
        };
        let has_placeholders = |pool: &PoolView| pool.subpools.first().is_some_and(|it| it.learned.is_some());
        let pool = view.pools.iter().find(|pool| *pool.name == tag.pool && has_placeholders(pool));
        let clashing: Vec<_> = view
            .queue
            .reservations
            .iter()
            .filter(|it| !it.is_blanket() && worker.reservations.iter().any(|own| own.meets(it)))
            .collect();
        let mut placeholders =
            (1..=pool.and_then(|pool| pool.settings.max).unwrap_or(0)).map(|number| tag.pool.placeholder(number));
        if let Some(free) = placeholders.find(|name| !clashing.iter().any(|other| moves.names(other, name))) {
            moves.swap(&worker.reservations, node.name.as_str(), &free, reason);
        }
    }
}
