//! Learns what each pool's VMs are like, and looks after the placeholders that stand for them.

use std::collections::HashSet;

use oneburst_model::Subpool;
use oneburst_slurm::Shape;

use crate::action::{Action, LearnedShape};
use crate::draft::Draft;
use crate::view::slots::is_placeholder;
use crate::view::{Phase, PoolView, SubpoolView, View};

pub(crate) fn learn(view: &View, draft: &mut Draft) {
    for pool in &view.pools {
        let mut seen = HashSet::new();
        for subpool in pool.subpools.iter().filter(|subpool| seen.insert(&subpool.shape_name)) {
            learn_in(view, pool, subpool, draft);
        }
    }
}

/// The newest VM shows what the subpool's template makes now.
fn learn_in(view: &View, pool: &PoolView, subpool: &SubpoolView, draft: &mut Draft) {
    let usable = pool.workers_shaped_as(subpool).filter(|worker| worker.phase == Phase::Usable);
    let Some((from, node)) = usable.filter_map(|it| Some((it.id, it.node?))).max_by_key(|(id, _)| *id) else { return };
    let reason = match subpool.learned {
        None => "is the first to show it".to_owned(),
        Some(known) if from < known.from => return,
        Some(known) if !stands_for(&known.shape, &node.shape) => difference(&known.shape, &node.shape),
        Some(known) if Some(known.from) <= subpool.shape_changed_after => "is the first with the new settings".into(),
        Some(_) if pool.needs_shape_in(subpool) && !pool.is_outdated(from) => "is the first since the refresh".into(),
        Some(_) => return,
    };
    let (Subpool { pool, cloud }, shape) = (subpool.shape_name.clone(), node.shape.clone());
    let reason = format!("{} {reason}", view.cloud.name_of(from));
    draft.step(Action::Learn { pool, cloud, learned: LearnedShape { shape, from } }, reason);
}

/// A summary leaves out sockets, threads and disk, so a change in those alone is given in Slurm's own terms.
fn difference(known: &Shape, seen: &Shape) -> String {
    if known.summary() == seen.summary() {
        format!("has {seen}, where an earlier one had {known}")
    } else {
        format!("differs from the earlier {}", known.summary())
    }
}

/// A placeholder may promise a little less memory and disk than a VM has, but never more.
fn stands_for(known: &Shape, seen: &Shape) -> bool {
    let is_near = |promised: u64, real: u64| (promised..=promised.saturating_add(promised / 50)).contains(&real);
    is_near(known.memory_mib, seen.memory_mib)
        && is_near(known.tmp_disk_mib, seen.tmp_disk_mib)
        && *known == Shape { memory_mib: known.memory_mib, tmp_disk_mib: known.tmp_disk_mib, ..seen.clone() }
}

/// Resuming `nodename=ALL` turns placeholders into nodes that Slurm waits for.
pub(crate) fn restore_placeholders(view: &View, draft: &mut Draft) {
    for node in view.queue.nodes.iter().filter(|node| !node.state.future && node.extra.is_empty()) {
        if view.pools.iter().any(|pool| is_placeholder(pool.name, &pool.settings, node.name.as_str())) {
            draft.step(Action::RestorePlaceholder { node: node.name.clone() }, "it is not in the state FUTURE");
        }
    }
}
