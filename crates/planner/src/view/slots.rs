//! What bookings still lack. Each placeholder that a booking names is a slot, which a VM must fill by its start.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_cluster::Pool;
use oneburst_model::{PoolName, Subpool, Time};
use oneburst_slurm::Reservation;

use crate::memory::Memory;

const LEAST_MARGIN: Duration = Duration::from_secs(60);
const UNSEEN_BOOT: Duration = Duration::from_secs(180);

/// A placeholder that bookings name.
pub(crate) struct Slot<'a> {
    pub placeholder: &'a str,
    /// The bookings that name the placeholder, the soonest first.
    pub bookings: Vec<&'a Reservation>,
    /// Whether it is time to boot the slot's VM.
    pub due: bool,
}

impl Slot<'_> {
    pub fn start(&self) -> u64 {
        self.bookings[0].start
    }
}

/// How long before a booking its VMs are asked for: the usual boot, and half as much again or at least a minute.
pub(crate) fn lead_time<'a>(memory: &Memory, subpools: impl Iterator<Item = &'a Subpool>) -> Duration {
    let boot = subpools.filter_map(|subpool| memory.boot_time(subpool)).max().unwrap_or(UNSEEN_BOOT);
    boot + LEAST_MARGIN.max(boot / 2)
}

/// A floating reservation stays as far ahead as it is, and never begins.
pub(crate) fn begins_by(reservation: &Reservation, time: Time) -> bool {
    !reservation.has("TIME_FLOAT") && reservation.start <= time.secs()
}

/// The pool's placeholders that bookings name, the soonest first.
pub(crate) fn slots<'a>(all: &'a [Reservation], pool: &PoolName, settings: &Pool, due_by: Time) -> Vec<Slot<'a>> {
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

pub(crate) fn is_placeholder(pool: &PoolName, settings: &Pool, node: &str) -> bool {
    pool.placeholder_number(node).is_some_and(|number| Some(number) <= settings.max)
}
