//! Learns what each pool's VMs are like, and looks after the placeholders that stand for them.

use oneburst_slurm::Shape;

use crate::action::{Action, LearnedShape};
use crate::draft::Draft;
use crate::view::slots::is_placeholder;
use crate::view::{Phase, View};

/// The newest VM shows what the pool's template makes now.
pub(crate) fn learn(view: &View, draft: &mut Draft) {
    for pool in &view.pools {
        let usable = pool.workers.iter().filter(|worker| worker.phase == Phase::Usable);
        let Some((from, node)) = usable.filter_map(|it| Some((it.id, it.node?))).max_by_key(|(id, _)| *id) else {
            continue;
        };
        let reason = match pool.learned {
            None => format!("VM {from} is the first to show it"),
            Some(known) if from < known.from => continue,
            Some(known) if !stands_for(&known.shape, &node.shape) => {
                format!("VM {from} differs from the earlier {}", known.shape.summary())
            }
            Some(_) if pool.needs_shape() && !pool.is_outdated(from) => {
                format!("VM {from} is the first since the refresh")
            }
            Some(_) => continue,
        };
        draft.step(
            Action::Learn { pool: pool.name.clone(), learned: LearnedShape { shape: node.shape.clone(), from } },
            reason,
        );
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
