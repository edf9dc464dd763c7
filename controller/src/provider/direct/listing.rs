//! Says what the ledger and the clouds hold, in the planner's terms.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_model::cloud::{
    Abilities, Blocker, Cloud, Intake, Leftover, Listing, Offer, Place, Remedy, Role, VmDetail,
};
use oneburst_model::{Moment, PoolName, Problem, Subpool, VmState, printable};

use super::connection::Connection;
use super::ledger::Entry;
use super::state::State;
use crate::provider::{CloudReading, placement};

pub const SOURCE: &str = "OpenNebula";
/// After this, `status` says that a request has had no answer.
const USUAL_ANSWER: Duration = Duration::from_secs(5);
const MOST_ABANDONED_NAMED: usize = 10;

impl State {
    pub fn reading(&self) -> CloudReading {
        let (now, connections) = (clock::steady(), self.connections());
        let failures: Vec<_> = connections.iter().map(|cloud| cloud.failure(now)).collect();
        let error = failures.iter().all(Option::is_some).then(|| {
            let named = connections
                .iter()
                .zip(failures.iter().flatten())
                .map(|(cloud, why)| format!("cloud {}: {why}", cloud.name));
            named.collect::<Vec<_>>().join("; ")
        });
        // Wait for every cloud's first answer, so that one which is a moment slower does not lose its turn to the next.
        let is_awaited = connections
            .iter()
            .zip(&failures)
            .any(|(cloud, failure)| cloud.read_at.get().is_none() && failure.is_none());
        let read_at = if is_awaited { None } else { connections.iter().filter_map(|cloud| cloud.read_at.get()).max() };
        let mut problems: Vec<_> =
            connections.iter().filter_map(|cloud| cloud.token_trouble.borrow().clone()).map(Problem::new).collect();
        problems
            .extend(connections.iter().filter_map(|cloud| cloud.endpoint_trouble.borrow().clone()).map(Problem::new));
        problems.extend(connections.iter().filter_map(|cloud| self.abandoned_in(cloud)));
        CloudReading { listing: read_at.map(|read_at| self.listing(read_at, now)), error, problems }
    }

    fn listing(&self, read_at: Moment, now: Moment) -> Listing {
        let (settings, ledger, clouds) = (self.settings.borrow(), self.ledger.borrow(), self.clouds.borrow());
        let mut roles: BTreeMap<_, _> =
            settings.config.pools.keys().map(|pool| (pool.to_string(), Role::default())).collect();
        let mut details = BTreeMap::new();
        for (vm, entry) in ledger.vms.iter().filter(|(_, entry)| entry.counts()) {
            let cloud = clouds.get(&entry.cloud);
            let read_at = cloud.and_then(|cloud| cloud.read_at.get()).unwrap_or_default();
            let detail = detail(entry, note(entry, now), read_at);
            let role = roles.entry(entry.pool.to_string()).or_default();
            role.vms.push(*vm);
            let is_unmarked = cloud.zip(entry.id).is_some_and(|(cloud, id)| cloud.unmarked.borrow().contains_key(&id));
            if entry.id.is_some() && (is_unmarked || self.new_address_for(entry).is_some()) {
                role.stale_records.insert(*vm);
            }
            if entry.is_parked {
                role.parked.insert(*vm);
            } else if detail.state == VmState::PoweredOff {
                let (symptom, reason) = ("is powered off", "it is powered off, and counts against its pool's max");
                role.blockers.push(Blocker { vm: *vm, remedy: Remedy::PowerOn, symptom, reason });
            }
            details.insert(*vm, detail);
        }
        let describe = |cloud: &Connection| {
            let offer = |pool: &PoolName| {
                let subpool = Subpool { pool: pool.clone(), cloud: Some(cloud.name.clone()) };
                Offer {
                    allowance: cloud.allowance(pool),
                    changed_after: self.changed_after.borrow().get(&subpool).copied(),
                }
            };
            let offers = settings.config.pools.keys().map(|pool| (pool.clone(), offer(pool))).collect();
            Cloud { error: cloud.failure(now), offers }
        };
        Listing {
            read_at,
            service: self.cluster,
            source: SOURCE,
            complete: true,
            roles,
            details,
            intake: if self.address.get().is_some() || self.is_read_only() {
                Intake::Open { requests_at_once: usize::MAX }
            } else {
                Intake::Busy { wait: "waits for the controller to have something to tell its workers" }
            },
            abilities: Abilities { numbers_vms: true, makes_roles: true },
            leftovers: clouds.values().flat_map(|cloud| self.leftovers_in(cloud)).collect(),
            state_name: "RUNNING".to_owned(),
            clouds: clouds.iter().map(|(name, cloud)| (name.clone(), describe(cloud))).collect(),
        }
    }

    /// The cluster's VMs that are in no role: twins, and abandoned ones, whose host may return.
    fn leftovers_in(&self, cloud: &Connection) -> Vec<Leftover> {
        let ledger = self.ledger.borrow();
        let twins = cloud.twins.borrow();
        let is_abandoned = |entry: &&Entry| entry.cloud == cloud.name && !entry.counts() && entry.absences == 0;
        let abandoned = ledger.vms.values().filter(is_abandoned).filter_map(|entry| entry.id);
        let abandoned = abandoned.map(|id| (id, "it was abandoned on a lost host, which may have returned"));
        let twins = twins.iter().map(|id| (*id, "one request has made it and another VM"));
        twins.chain(abandoned).map(|(id, reason)| Leftover { cloud: cloud.name.clone(), id: id.0, reason }).collect()
    }

    fn abandoned_in(&self, cloud: &Connection) -> Option<Problem> {
        let ledger = self.ledger.borrow();
        let abandoned = ledger.vms.values().filter(|entry| entry.cloud == cloud.name && !entry.counts());
        let ids: Vec<_> =
            abandoned.filter_map(|entry| Some(entry.id?.to_string())).take(MOST_ABANDONED_NAMED).collect();
        let (name, ids) = (&cloud.name, ids.first().map(|_| ids.join(","))?);
        Some(Problem::new(format!(
            "VM {ids} of cloud {name} is on a lost host, where oned cannot terminate it. It is abandoned, and no longer \
             counts against max. Unless the host returns, the cloud's administrator must run \
             `onevm recover --delete {ids}`"
        )))
    }
}

fn detail(entry: &Entry, note: Option<String>, read_at: Moment) -> VmDetail {
    let seen = entry.seen.as_ref();
    VmDetail {
        read_at,
        state: if entry.absences > 0 { VmState::Done } else { seen.map_or(VmState::Other, |seen| seen.state) },
        ready: true,
        runs_worker_agent: true,
        is_in_an_operation: seen.is_some_and(|seen| seen.is_in_an_operation),
        note,
        addresses: seen.and_then(|seen| seen.address).into_iter().collect(),
        placement: placement(seen.and_then(|seen| seen.trouble.as_deref())),
        place: Some(Place {
            cloud: entry.cloud.clone(),
            id: entry.id.map(|id| id.0),
            is_locked: seen.is_some_and(|seen| seen.is_locked),
        }),
    }
}

/// What keeps a VM from starting, as far as the cloud tells.
fn note(entry: &Entry, now: Moment) -> Option<String> {
    let Some(seen) = &entry.seen else {
        let is_overdue = entry.asked_at.is_some() || entry.sent_at.is_some_and(|at| now.since(at) > USUAL_ANSWER);
        return (entry.id.is_none() && is_overdue).then(|| "oned has not answered the request for it".to_owned());
    };
    seen.trouble.as_deref().map(printable)
}
