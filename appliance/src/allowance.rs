//! How many connections one address may hold, and how fast it may make them.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A worker holds two.
const MOST_OPEN: usize = 16;
const BURST: u32 = 20;
/// After a burst, an address may connect once in this time.
const INTERVAL: Duration = Duration::from_millis(250);
const FORGET_EVERY: Duration = Duration::from_secs(60);

/// Counts one connection as open until it is dropped.
pub type Ticket = Rc<()>;

#[derive(Default)]
pub struct Allowances {
    callers: HashMap<Ipv4Addr, Caller>,
    forgotten_at: Option<Instant>,
}

struct Caller {
    /// Each open connection holds a clone.
    ticket: Ticket,
    /// When it will have its whole burst again.
    recovered_at: Instant,
}

impl Caller {
    fn open_connections(&self) -> usize {
        Rc::strong_count(&self.ticket) - 1
    }
}

impl Allowances {
    /// `None` if the address is past a limit.
    pub fn admit(&mut self, address: Ipv4Addr, now: Instant) -> Option<Ticket> {
        if self.forgotten_at.is_none_or(|at| now > at + FORGET_EVERY) {
            self.callers.retain(|_, caller| caller.open_connections() > 0 || caller.recovered_at > now);
            self.forgotten_at = Some(now);
        }
        // A user of the controller can call from any of the loopback's millions of addresses.
        let address = if address.is_loopback() { Ipv4Addr::LOCALHOST } else { address };
        let caller = self.callers.entry(address).or_insert_with(|| Caller { ticket: Rc::new(()), recovered_at: now });
        let recovered_at = caller.recovered_at.max(now) + INTERVAL;
        if caller.open_connections() >= MOST_OPEN || recovered_at > now + INTERVAL * BURST {
            return None;
        }
        caller.recovered_at = recovered_at;
        Some(Rc::clone(&caller.ticket))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORKER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 3);

    #[test]
    fn a_flood_gets_its_burst_and_then_four_a_second_and_costs_no_other_address_anything() {
        let mut allowances = Allowances::default();
        let start = Instant::now();
        let is_admitted = |millis: &u64| {
            let address = Ipv4Addr::from(Ipv4Addr::LOCALHOST.to_bits() + *millis as u32);
            allowances.admit(address, start + Duration::from_millis(*millis)).is_some()
        };
        assert_eq!((0..=10_000).filter(is_admitted).count(), 20 + 40);
        assert!(allowances.admit(WORKER, start + Duration::from_secs(10)).is_some());
    }

    #[test]
    fn open_connections_count_until_they_end_however_old_they_are() {
        let mut allowances = Allowances::default();
        let start = Instant::now();
        let mut open: Vec<_> = std::iter::from_fn(|| allowances.admit(WORKER, start)).collect();
        assert_eq!(open.len(), 16);
        assert!(allowances.admit(WORKER, start + 2 * FORGET_EVERY).is_none());
        open.pop();
        assert!(allowances.admit(WORKER, start + 2 * FORGET_EVERY).is_some());
    }
}
