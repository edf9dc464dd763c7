//! Terminates the VMs that the cluster has caused and that are in no pool. None of them has a node.

use std::time::Duration;

use oneburst_model::Moment;

use super::doubling_pause;
use crate::action::Action;
use crate::draft::Draft;
use crate::memory::Retry;
use crate::snapshot::Snapshot;

const FIRST_PAUSE: Duration = Duration::from_secs(5);
/// An abandoned VM can be terminated only once its host has returned.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub(crate) fn discard(snapshot: &Snapshot, draft: &mut Draft, now: Moment) {
    let Some(listing) = snapshot.current_listing(now) else { return };
    let earlier = std::mem::take(&mut draft.memory.leftovers);
    for leftover in &listing.leftovers {
        let key = (leftover.cloud.clone(), leftover.id);
        let mut retry = earlier.get(&key).copied().unwrap_or(Retry { next_attempt: now, attempts: 0 });
        if listing.clouds.get(&leftover.cloud).is_some_and(|cloud| cloud.error.is_none()) {
            let action = Action::Discard { cloud: leftover.cloud.clone(), id: leftover.id };
            draft.still_wanted.insert(action.clone());
            if retry.next_attempt <= now {
                draft.step(action, leftover.reason);
                retry.next_attempt = now + doubling_pause(FIRST_PAUSE, retry.attempts, LONGEST_PAUSE);
                retry.attempts += 1;
            }
        }
        draft.memory.leftovers.insert(key, retry);
    }
}
