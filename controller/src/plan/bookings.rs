//! Moves reservations between placeholders and real nodes.
//!
//! A reservation that names placeholders, and is not for maintenance, is a booking: each of those placeholders is a
//! slot that a VM must fill by its start. A slot is moved onto a node when it is due, or earlier if the pool is so
//! near `max` that no VM could be booted for it later. A node that dies or is let go gives its slot back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oneburst_appliance::{Mark, NodeTag, printable};
use oneburst_cluster::{Pool, PoolName};
use oneburst_slurm::Reservation;

use super::memory::Memory;
use super::view::{Phase, PoolView, View, Worker};
use super::{Action, Plan, advice, count};
use crate::slurm_conf::is_placeholder;
use crate::time::{Time, roughly};

const LEAST_MARGIN: Duration = Duration::from_secs(60);
const UNSEEN_BOOT: Duration = Duration::from_secs(180);

/// A placeholder that bookings name.
pub(super) struct Slot<'a> {
    pub placeholder: &'a str,
    /// The soonest first.
    pub bookings: Vec<&'a Reservation>,
    /// It is time to boot its VM.
    pub due: bool,
}

impl Slot<'_> {
    pub fn start(&self) -> u64 {
        self.bookings[0].start
    }
}

/// How long before a booking its VMs are asked for: the usual boot, and half as much again or at least a minute.
pub(super) fn lead(memory: &Memory, pool: &PoolName) -> Duration {
    let boot = memory.pools.get(pool).and_then(|it| it.boot_millis).map_or(UNSEEN_BOOT, Duration::from_millis);
    boot + LEAST_MARGIN.max(boot / 2)
}

/// A floating reservation stays as far ahead as it is, and never begins.
pub(super) fn begins_by(reservation: &Reservation, time: Time) -> bool {
    !reservation.has("TIME_FLOAT") && reservation.start <= time.secs()
}

/// The soonest first.
pub(super) fn slots<'a>(all: &'a [Reservation], pool: &PoolName, settings: &Pool, due_by: Time) -> Vec<Slot<'a>> {
    let mut named: BTreeMap<&str, Vec<&Reservation>> = BTreeMap::new();
    for booking in all.iter().filter(|it| it.is_movable() && !it.has("MAINT") && !it.has("TIME_FLOAT")) {
        for node in booking.nodes.iter().filter(|node| is_placeholder(pool, settings, node)) {
            named.entry(node).or_default().push(booking);
        }
    }
    let slot = |(placeholder, mut bookings): (_, Vec<&'a Reservation>)| {
        bookings.sort_by_key(|booking| booking.start);
        Slot { placeholder, due: begins_by(bookings[0], due_by), bookings }
    };
    let mut slots: Vec<_> = named.into_iter().map(slot).collect();
    slots.sort_by_key(Slot::start);
    slots
}

/// The reservations that this plan changes: their new nodes, and why.
#[derive(Default)]
pub(super) struct Moves<'a>(BTreeMap<&'a str, (BTreeSet<String>, BTreeSet<&'static str>)>);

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

    pub fn add_to(self, plan: &mut Plan) {
        for (name, (nodes, reasons)) in self.0 {
            let action = Action::MoveReservation { reservation: name.to_owned(), nodes: nodes.into_iter().collect() };
            plan.step(action, Vec::from_iter(reasons).join("; "));
        }
    }
}

/// Moves slots onto nodes, and opens the new nodes that wait for that.
pub(super) fn fill<'a>(view: &mut View<'a>, moves: &mut Moves<'a>, plan: &mut Plan) {
    for pool in &mut view.pools {
        let mut just_booked = BTreeSet::new();
        // Slots beyond the VMs that could still come must be on nodes, where Slurm keeps long jobs off them.
        let will_be_free =
            |it: &&Worker| it.phase == Phase::Leaving || (it.phase == Phase::Coming && it.node.is_none());
        let to_come = pool.room() as usize + pool.workers.iter().filter(will_be_free).count();
        let mut surplus = pool.slots.len().saturating_sub(to_come);
        for slot in std::mem::take(&mut pool.slots) {
            let target = (slot.due || surplus > 0).then(|| best_node(pool, &slot)).flatten();
            let Some((worker, node)) =
                target.map(|index| &mut pool.workers[index]).and_then(|it| it.node.map(|node| (it, node)))
            else {
                pool.slots.push(slot);
                continue;
            };
            let reason = if slot.due { "it is due" } else { "its pool is too near max to boot a VM for it later" };
            moves.swap(&slot.bookings, slot.placeholder, node.name.as_str(), reason);
            worker.reservations.extend(&slot.bookings);
            worker.held |= slot.due;
            just_booked.insert(worker.id);
            surplus = surplus.saturating_sub(1);
        }
        for worker in pool.workers.iter().filter(|it| awaits_booking(it) && !just_booked.contains(&it.id)) {
            let reason = if worker.is_reserved() { "its booking is in place" } else { "no booking needs it" };
            plan.steps.extend(worker.node.map(|node| super::Step {
                action: Action::Open { node: node.name.clone(), cpu_bind: pool.settings.cpu_bind },
                reason: reason.to_owned(),
            }));
        }
    }
}

fn awaits_booking(worker: &Worker) -> bool {
    worker.phase == Phase::Coming && worker.mark == Some(Mark::Booking)
}

/// One that is reserved at other times, else a new one, else the one that is free soonest.
fn best_node(pool: &PoolView, slot: &Slot) -> Option<usize> {
    let can_serve = |(_, worker): &(usize, &Worker)| {
        let clashes = |own: &&Reservation| slot.bookings.iter().any(|booking| booking.meets(own));
        (awaits_booking(worker) || worker.phase == Phase::Usable)
            && worker.busy_until <= slot.start()
            && !worker.reservations.iter().any(clashes)
    };
    let candidates = pool.workers.iter().enumerate().filter(can_serve);
    candidates.min_by_key(|(_, it)| (!it.is_reserved(), !awaits_booking(it), it.busy_until)).map(|(index, _)| index)
}

/// Moves reservations off nodes that are dead or about to go, so that deleting those purges nothing.
pub(super) fn vacate<'a>(view: &View<'a>, moves: &mut Moves<'a>) {
    for worker in view.workers().chain(&view.strays).filter(|worker| worker.is_reserved() && worker.is_movable()) {
        let Some((node, tag)) = worker.node.and_then(|node| Some((node, NodeTag::of(node)?))) else { continue };
        let reason = match worker.phase {
            Phase::Leaving => "one of its nodes is being let go",
            Phase::Gone | Phase::Off if node.state.down => "one of its nodes is dead",
            _ => continue,
        };
        let pool = view.pools.iter().find(|pool| *pool.name == tag.pool && pool.learned.is_some());
        let clashing: Vec<_> = view
            .queue
            .reservations
            .iter()
            .filter(|it| !it.is_blanket() && worker.reservations.iter().any(|own| own.meets(it)))
            .collect();
        let mut placeholders =
            (1..=pool.and_then(|pool| pool.settings.max).unwrap_or(0)).map(|number| placeholder(&tag.pool, number));
        if let Some(free) = placeholders.find(|name| !clashing.iter().any(|other| moves.names(other, name))) {
            moves.swap(&worker.reservations, node.name.as_str(), &free, reason);
        }
    }
}

pub fn placeholder(pool: &PoolName, number: u32) -> String {
    format!("{pool}-spare-{number}")
}

/// Bookings that will be short of nodes unless something changes.
pub(super) fn shortfalls(view: &View, pool: &PoolView, memory: &Memory) -> Vec<String> {
    let to_come = (pool.room() + pool.count(&[Phase::Coming, Phase::Leaving])) as usize;
    let is_trying =
        memory.is_backing_off(pool.name, view.now) || pool.count(&[Phase::Coming]) > 0 || pool.orders.paused;
    let note = pool.workers.iter().filter(|it| it.phase == Phase::Coming).find_map(|it| it.detail?.note.as_ref());
    let obstacle = advice::blockage(view)
        .or_else(|| advice::hindrance(view, pool, memory).filter(|_| is_trying))
        .or_else(|| note.map(|note| format!("a VM for it reports: {note}")));
    let mut short: BTreeMap<_, (u32, String)> = BTreeMap::new();
    for (index, slot) in pool.slots.iter().enumerate() {
        let cause = match &obstacle {
            _ if index >= to_come => format!("pool {} is at its max, with jobs that will not end in time", pool.name),
            Some(obstacle) if slot.due => obstacle.clone(),
            _ => continue,
        };
        short.entry((slot.start(), &slot.bookings[0].name)).or_insert((0, cause)).0 += 1;
    }
    let sentence = |((start, name), (nodes, cause)): ((u64, &String), _)| {
        let start = Time::from_secs(start);
        let when =
            if start > view.now { format!("starts in {}", roughly(start.since(view.now))) } else { "has begun".into() };
        format!("the booking {} {when} and lacks {}: {cause}", printable(name), count::<u32>(nodes, "node"))
    };
    short.into_iter().map(sentence).collect()
}
