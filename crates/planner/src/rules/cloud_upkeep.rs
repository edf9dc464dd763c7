//! Does what the provider finds to be needed in a cloud, and that bears on no node: it terminates the VMs that are in no
//! pool, and brings the records of the others up to date.

use std::time::Duration;

use oneburst_model::cloud::Listing;
use oneburst_model::{CloudName, Moment};

use super::doubling_pause;
use crate::action::Action;
use crate::draft::Draft;
use crate::memory::Retry;
use crate::snapshot::Snapshot;

const FIRST_PAUSE: Duration = Duration::from_secs(5);
/// An abandoned VM can be terminated only once its host has returned.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub(crate) fn keep_up(snapshot: &Snapshot, draft: &mut Draft, now: Moment) {
    let Some(listing) = snapshot.current_listing(now) else { return };
    let earlier = std::mem::take(&mut draft.memory.upkeep);
    for (action, cloud, reason) in needed_actions(listing) {
        let mut retry = earlier.get(&action).copied().unwrap_or(Retry { next_attempt: now, attempts: 0 });
        if cloud.and_then(|name| listing.clouds.get(name)).is_none_or(|cloud| cloud.error.is_none()) {
            draft.still_wanted.insert(action.clone());
            if retry.next_attempt <= now {
                draft.step(action.clone(), reason);
                retry.next_attempt = now + doubling_pause(FIRST_PAUSE, retry.attempts, LONGEST_PAUSE);
                retry.attempts += 1;
            }
        }
        draft.memory.upkeep.insert(action, retry);
    }
}

/// Each action with the cloud that it goes to, and its reason.
fn needed_actions(listing: &Listing) -> impl Iterator<Item = (Action, Option<&CloudName>, &'static str)> {
    let discards = listing.leftovers.iter().map(|leftover| {
        (Action::Discard { cloud: leftover.cloud.clone(), id: leftover.id }, Some(&leftover.cloud), leftover.reason)
    });
    let updates = listing.roles.values().flat_map(|role| &role.stale_records).map(|vm| {
        let cloud = listing.place_of(*vm).map(|place| &place.cloud);
        (Action::UpdateRecord { vm: *vm }, cloud, "its context or attributes are not what the controller writes now")
    });
    discards.chain(updates)
}
