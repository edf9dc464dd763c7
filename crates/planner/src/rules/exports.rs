//! Exports `/home` to each VM that reports, and takes it away from those that are gone, since the next VM with that
//! address may be anyone's.
//!
//! A live worker whose export is withdrawn fails every job on it. So one listing is never enough, and a VM keeps its
//! export for as long as Slurm has its node in service.

use std::collections::HashSet;
use std::time::Duration;

use oneburst_model::Moment;
use oneburst_model::worker::WorkerState;

use crate::action::Action;
use crate::draft::Draft;
use crate::memory::ExportMemory;
use crate::snapshot::Snapshot;

/// A new worker is given its export some time before it has a node.
const TIME_TO_JOIN: Duration = Duration::from_secs(30);
/// While Slurm cannot be read, the listings alone decide after this long.
const ABSENCE_WITHOUT_SLURM: Duration = Duration::from_secs(60);

/// The address is that of the VM's own connection, and not one that it names.
pub(crate) fn grant(snapshot: &Snapshot, draft: &mut Draft) {
    for (vm, report) in snapshot.current_reports().filter(|_| snapshot.exports_home) {
        let needs_home = !matches!(report.state, WorkerState::StandingBy | WorkerState::Leaving);
        if needs_home && snapshot.exports.get(&vm) != Some(&report.address) {
            draft.step(Action::Export { vm, address: report.address }, "it has connected from there");
        }
    }
}

pub(crate) fn withdraw_unlisted(snapshot: &Snapshot, draft: &mut Draft, now: Moment) {
    draft.memory.exports.retain(|vm, _| snapshot.exports.contains_key(vm));
    let Some(cloud) = snapshot.current_listing(now).filter(|_| !snapshot.exports.is_empty()) else { return };
    let mut listed: HashSet<_> = cloud.roles.values().flat_map(|role| role.vms.iter().copied()).collect();
    listed.extend(snapshot.current_reports().map(|(vm, _)| vm));
    let in_service: Option<HashSet<_>> = snapshot.queue.as_ref().map(|queue| {
        let tags = queue.nodes.iter().filter(|node| !node.state.down).filter_map(|node| node.tag());
        tags.filter(|tag| tag.service == cloud.service).map(|tag| tag.vm).collect()
    });
    for vm in snapshot.exports.keys() {
        let export = draft.memory.exports.entry(*vm).or_insert(ExportMemory { noticed: now, unlisted_at: None });
        if listed.contains(vm) {
            export.unlisted_at = None;
            continue;
        }
        let absence = cloud.read_at.since(*export.unlisted_at.get_or_insert(cloud.read_at));
        let is_gone = match &in_service {
            Some(in_service) => !absence.is_zero() && !in_service.contains(vm),
            None => absence >= ABSENCE_WITHOUT_SLURM,
        };
        let is_overdue = in_service.is_none() && absence + now.since(cloud.read_at) >= ABSENCE_WITHOUT_SLURM;
        draft.read_cloud_soon |= absence.is_zero() || (is_overdue && !is_gone);
        if is_gone && now.since(export.noticed) >= TIME_TO_JOIN {
            let reason = if cloud.abilities.makes_roles { "it is gone" } else { "it is no longer in the service" };
            draft.step(Action::Unexport { vm: *vm }, reason);
        }
    }
}
