//! Limits how many connections one address may hold, and how fast it may make them.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::num::NonZeroU32;
use std::sync::Arc;

use governor::Quota;
use governor::clock::{Clock, MonotonicClock};
use governor::middleware::NoOpMiddleware;
use governor::state::keyed::HashMapStateStore;

const MAX_OPEN_CONNECTIONS: usize = 16;
const BURST: NonZeroU32 = NonZeroU32::new(20).unwrap();
const PER_SECOND: NonZeroU32 = NonZeroU32::new(4).unwrap();
/// Addresses that have gone quiet are forgotten once per this many connections.
const CLEAN_UP_INTERVAL: u64 = 1024;

/// Counts one connection as open until it is dropped.
pub type Ticket = Arc<()>;

pub struct RateLimiter<C: Clock = MonotonicClock> {
    rates: governor::RateLimiter<Ipv4Addr, HashMapStateStore<Ipv4Addr>, C, NoOpMiddleware<C::Instant>>,
    /// Each open connection holds a clone of its address's ticket.
    tickets: HashMap<Ipv4Addr, Ticket>,
    connections_seen: u64,
}

impl Default for RateLimiter {
    fn default() -> Self {
        Self::with_clock(MonotonicClock)
    }
}

impl<C: Clock> RateLimiter<C> {
    fn with_clock(clock: C) -> Self {
        let quota = Quota::per_second(PER_SECOND).allow_burst(BURST);
        let rates = governor::RateLimiter::hashmap_with_clock(quota, clock);
        Self { rates, tickets: HashMap::new(), connections_seen: 0 }
    }

    /// Returns `None` if the address is past a limit.
    pub fn admit(&mut self, address: Ipv4Addr) -> Option<Ticket> {
        self.connections_seen += 1;
        if self.connections_seen.is_multiple_of(CLEAN_UP_INTERVAL) {
            self.rates.retain_recent();
            self.tickets.retain(|_, ticket| open_connections(ticket) > 0);
        }
        // A user of the controller can call from any of the loopback's millions of addresses.
        let address = if address.is_loopback() { Ipv4Addr::LOCALHOST } else { address };
        let ticket = self.tickets.entry(address).or_default();
        let is_admitted = open_connections(ticket) < MAX_OPEN_CONNECTIONS && self.rates.check_key(&address).is_ok();
        is_admitted.then(|| Arc::clone(ticket))
    }
}

fn open_connections(ticket: &Ticket) -> usize {
    Arc::strong_count(ticket) - 1
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use governor::clock::FakeRelativeClock;

    use super::*;

    const WORKER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 3);

    #[test]
    fn a_flood_gets_its_burst_and_then_four_a_second_and_costs_no_other_address_anything() {
        let clock = FakeRelativeClock::default();
        let mut limiter = RateLimiter::with_clock(clock.clone());
        let mut admitted = 0;
        for millisecond in 0..=10_000 {
            let address = Ipv4Addr::from(Ipv4Addr::LOCALHOST.to_bits() + millisecond);
            admitted += usize::from(limiter.admit(address).is_some());
            clock.advance(Duration::from_millis(1));
        }
        assert_eq!(admitted, 20 + 40);
        assert!(limiter.admit(WORKER).is_some());
    }

    #[test]
    fn open_connections_count_until_they_end_however_old_they_are() {
        let clock = FakeRelativeClock::default();
        let mut limiter = RateLimiter::with_clock(clock.clone());
        let mut open: Vec<_> = std::iter::from_fn(|| limiter.admit(WORKER)).collect();
        assert_eq!(open.len(), 16);
        clock.advance(Duration::from_secs(3600));
        assert!((0..2 * CLEAN_UP_INTERVAL).all(|_| limiter.admit(WORKER).is_none()));
        open.pop();
        assert!(limiter.admit(WORKER).is_some());
    }
}
