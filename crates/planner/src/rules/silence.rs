//! Has the cloud read when a worker falls silent. Silence alone removes nothing: only the cloud says that a VM is dead.

use std::time::Duration;

use crate::draft::Draft;
use crate::view::{Phase, View};

/// The cloud shows the end of a VM that it has killed within this time, and is read as often as it can bear till then.
const USUAL_DELAY: Duration = Duration::from_secs(3);
/// After that it is read at this interval, up to [`LONGEST_DELAY`].
const SLOW_INTERVAL: Duration = Duration::from_millis(1500);
const LONGEST_DELAY: Duration = Duration::from_secs(30);

pub(crate) fn prompt_reading(view: &View, draft: &mut Draft) {
    let is_listing_old = view.now.since(view.cloud.read_at) > SLOW_INTERVAL;
    let limit = if is_listing_old { LONGEST_DELAY } else { USUAL_DELAY };
    let mut expected = view.workers().filter(|worker| {
        worker.seen_dead_at.is_none()
            && !worker.is_told_to_park
            && !matches!(worker.phase, Phase::Leaving | Phase::Gone)
    });
    draft.read_cloud_soon |= expected.any(|worker| worker.silent_for(view.now).is_some_and(|silence| silence < limit));
}
