//! The eight invariants of the design, judged by what is true in the model and not by what the planner saw. Each
//! assertion begins with the number of its invariant.

use oneburst_model::worker::WorkerState;
use oneburst_model::{Mark, VmId, VmState};
use oneburst_onegate::ServiceState;
use oneburst_planner::{Action, Plan, Step};
use oneburst_simulation::World;
use oneburst_simulation::cloud::{Agent, Direct, Vm};
use oneburst_simulation::slurm::{Host, NEVER, NOWHERE, Queued};
use oneburst_slurm::{Job, NodeName};

use crate::cluster::{Cluster, host_of, own_vm, provider};
use crate::events::ADMINISTRATORS_REASON;
use crate::oneflow::OneFlow;

/// Every kind of action, as events name it. [`check_step`] has an arm for each.
pub const KINDS: [&str; 33] = [
    "cancel-interactive",
    "delete",
    "discard",
    "down",
    "drain",
    "end-back-off",
    "end-refresh",
    "evict",
    "export",
    "fence",
    "forget-nodes",
    "free",
    "grow",
    "hasten",
    "learn",
    "mark-ready",
    "move-reservation",
    "open",
    "park",
    "power-off",
    "power-on",
    "register",
    "release",
    "requeue",
    "restore-placeholder",
    "resume",
    "set-pools",
    "set-preempt-mode",
    "suspend",
    "terminate",
    "unexport",
    "update-record",
    "wake",
];

/// The VM behind the node, if its guest still runs in the boot that registered the node.
fn live_vm<'a>(world: &'a World, host: &Host) -> Option<&'a Vm> {
    let (id, booted_at) = host.machine?;
    world.cloud.vms.get(&id).filter(|vm| vm.guest_runs() && vm.guest.booted_at == booted_at)
}

fn is_closed(world: &World) -> bool {
    world.snapshot.over_budget || world.snapshot.is_stopping
}

fn is_connected(world: &World, vm: VmId) -> bool {
    world.snapshot.reports.as_ref().unwrap().vms.get(&vm).is_some_and(|report| report.silent_since.is_none())
}

pub fn check_step(world: &World, step: &Step) {
    let action = &step.action;
    let snapshot = &world.snapshot;
    let is_blind = snapshot.cloud_failed || snapshot.cloud.as_ref().is_none_or(|listing| !listing.complete);
    let needs_the_cloud = || assert!(!is_blind, "1: {step}, on a failed or partial reading");
    let own_host = |name: &NodeName| {
        let host = world.slurm.host(name.as_str()).unwrap_or_else(|| panic!("{step}, which Slurm does not have"));
        assert!(own_vm(&host.record).is_some(), "3: {step}, which is not of this cluster");
        host
    };
    let own_job = |is_it: &dyn Fn(&Job) -> bool| {
        let job = world.slurm.jobs().find(|job| is_it(&job.record));
        assert!(job.is_none_or(|job| job.record.request.partitions != ["batch"]), "3: {step}, which is the site's");
        job
    };
    match action {
        Action::Drain { node, mark } => {
            if !matches!(mark, Mark::RollCall | Mark::Clearing) {
                needs_the_cloud();
            }
            check_drain(world, own_host(node), *mark, step);
        }
        Action::Resume { node } | Action::Open { node, .. } => check_opening(world, own_host(node), step),
        Action::Down { node } | Action::Evict { node, .. } => {
            if matches!(action, Action::Down { .. }) {
                needs_the_cloud();
            }
            let host = own_host(node);
            assert!(!is_in_service(world, host), "1: {step}, whose VM runs");
            check_requeue(world, host, step);
            if let Action::Evict { reason, .. } = action {
                assert!(host.record.reason != ADMINISTRATORS_REASON || reason == ADMINISTRATORS_REASON, "3: {step}");
            }
        }
        Action::Delete { node } => {
            let host = world.slurm.host(node.as_str()).unwrap_or_else(|| panic!("{step}, which Slurm does not have"));
            let is_a_stand_in = host.record.extra.is_empty() && host.record.address == NOWHERE;
            assert!(is_a_stand_in || own_vm(&host.record).is_some(), "3: {step}, which is not of this cluster");
            let is_being_parked = live_vm(world, host).is_some_and(|vm| vm.is_parked);
            assert!(!is_in_service(world, host) || (is_being_parked && host.jobs == 0), "1: {step}, whose VM runs");
            // Only the word of a VM that has booted again stands in for the cloud's.
            if host.machine.is_some_and(|(vm, _)| !is_connected(world, vm)) {
                needs_the_cloud();
            }
            assert!(!world.slurm.is_reserved(node), "6: {step} purges a reservation");
            assert!(!world.slurm.is_required(node), "2: {step} fails a job that requires it");
        }
        Action::RestorePlaceholder { node } => {
            assert!(
                world.config.pools.keys().any(|pool| pool.placeholder_number(node.as_str()).is_some()),
                "3: {step}"
            );
        }
        Action::MoveReservation { reservation, nodes } => {
            let own = world.slurm.reservations.iter().find(|it| it.name == *reservation).unwrap();
            assert_eq!(nodes.len(), own.nodes.len(), "6: {step} changes its size");
        }
        Action::Hasten { job } | Action::ForgetNodes { job, .. } => drop(own_job(&|it| it.handle() == *job)),
        Action::Release { job } => {
            let job = own_job(&|it| it.handle() == *job);
            assert!(job.is_some_and(|job| &*job.record.reason != "JobHeldUser"), "3: {step}, which its user holds");
        }
        Action::Free { job } => drop(own_job(&|it| it.id == *job)),
        Action::Requeue { job, .. } => {
            assert!(own_job(&|it| it.id == *job).is_some_and(|job| job.ends == NEVER), "2: {step}, which runs");
        }
        Action::CancelInteractive { host, submitted_by } => {
            needs_the_cloud();
            let had_users = |(id, vm): (&VmId, &Vm)| {
                vm.pool.node_name(*id) == host.as_str()
                    && vm.guest_runs()
                    && vm.guest.booted_at + world.cloud.timing.boot <= *submitted_by
            };
            assert!(!world.cloud.vms.iter().any(had_users), "2: {step}, where such a command may still run");
        }
        Action::EndBackOff { pool } => assert!(snapshot.orders[pool].retry, "{step}, unasked"),
        Action::SetPreemptMode { partition, .. } => assert!(snapshot.preemptible.contains_key(partition), "3: {step}"),
        Action::Learn { pool, learned, .. } => assert_eq!(learned.shape, *world.hardware.shape_of(pool), "{step}"),
        Action::EndRefresh { .. } => needs_the_cloud(),
        Action::SetPools { pools } => {
            needs_the_cloud();
            let has_a_role = |pool| provider::<OneFlow>(world).is_none_or(|oneflow| oneflow.roles.contains(pool));
            let mut configured = world.config.worker_pools().map(|(name, _)| name).filter(|pool| has_a_role(pool));
            assert!(configured.all(|pool| pools.contains(pool)), "1: {step}");
            assert!(pools.is_disjoint(&world.cloud.foreign_roles), "3: {step}");
        }
        Action::Export { vm, .. } => {
            assert!(is_connected(world, *vm), "3: {step}, which has not called");
            assert!(!is_fenced(world, *vm), "8: {step}, which may still run requeued jobs");
        }
        Action::Unexport { vm } => {
            needs_the_cloud();
            assert!(!world.cloud.vms.get(vm).is_some_and(Vm::guest_runs), "1: {step}, which runs");
        }
        Action::Fence { vm } => {
            assert!(
                !world.cloud.vms.get(vm).is_some_and(Vm::guest_runs) || is_lost(world, *vm),
                "2: {step}, which runs"
            );
        }
        Action::Register { vm } => {
            let guest = &world.cloud.vms[vm].guest;
            if guest.state == WorkerState::Preparing {
                assert!(!is_closed(world), "4: {step}, past the budget or during a stop");
                assert!(
                    host_of(world, *vm).is_none_or(|host| host.jobs == 0 || host.record.state.rebooting),
                    "{step}, under a record that has jobs"
                );
            }
        }
        Action::Grow { pool, from, to, .. } => {
            needs_the_cloud();
            assert!(
                !is_closed(world) || world.config.is_login(pool.as_str()),
                "4: {step}, past the budget or during a stop"
            );
            assert!(to > from, "{step} would switch the watchdog off, or end the oldest VMs");
        }
        Action::Discard { cloud, id } => {
            let direct = provider::<Direct>(world).unwrap();
            assert!(direct.leftovers.iter().any(|it| (&it.cloud, it.id) == (cloud, *id)), "3: {step}, which is in use");
        }
        Action::MarkReady { vm }
        | Action::UpdateRecord { vm }
        | Action::Terminate { vm, .. }
        | Action::PowerOff { vm }
        | Action::PowerOn { vm }
        | Action::Park { vm }
        | Action::Suspend { vm }
        | Action::Wake { vm } => {
            needs_the_cloud();
            if let Some(truth) = world.cloud.vms.get(vm) {
                check_action_on_a_vm(world, *vm, truth, step);
            }
        }
    }
}

/// Whether the slurmd that registered the node still runs.
fn has_slurmd(world: &World, host: &Host) -> bool {
    live_vm(world, host).is_some_and(|vm| vm.guest.state == WorkerState::Running)
}

fn is_fenced(world: &World, vm: VmId) -> bool {
    world.snapshot.reports.as_ref().unwrap().fenced.contains(&vm)
}

/// Whether the VM may be given up although its guest runs.
fn is_lost(world: &World, id: VmId) -> bool {
    let vm = &world.cloud.vms[&id];
    let timeout = world.config.pools.get(&vm.pool).cloned().unwrap_or_default().silence_timeout;
    is_fenced(world, id)
        || (!vm.is_migrating && vm.cut_off_since.is_some_and(|since| world.now.since(since) >= timeout))
}

fn is_in_service(world: &World, host: &Host) -> bool {
    has_slurmd(world, host) && host.machine.is_some_and(|(vm, _)| !is_lost(world, vm))
}

/// A job that Slurm has started since the VM fell silent never arrived there.
fn check_requeue(world: &World, host: &Host, step: &Step) {
    let Some((id, booted_at)) = host.machine else { return };
    let Some(vm) = world.cloud.vms.get(&id).filter(|vm| vm.guest.booted_at == booted_at) else { return };
    let silent_since = match vm.state {
        VmState::Lost | VmState::Parked => vm.since,
        VmState::Running => vm.cut_off_since.unwrap_or(world.now),
        _ => return,
    };
    let is_there =
        |job: &Queued| job.started < silent_since && job.record.nodes.contains(&host.record.name.to_string());
    let is_harmless = is_fenced(world, id) && !world.snapshot.exports.contains_key(&id);
    assert!(is_harmless || !world.slurm.running.iter().any(is_there), "8: {step}, whose VM may go on with its jobs");
}

fn check_drain(world: &World, host: &Host, mark: Mark, step: &Step) {
    let may_overrule = is_closed(world) && mark == Mark::Terminating;
    assert!(
        may_overrule || host.record.reason != ADMINISTRATORS_REASON,
        "3: {step} overwrites an administrator's reason"
    );
    if mark == Mark::Outdated && step.reason.contains("earlier release") {
        assert!(host.machine.is_some_and(|(vm, _)| !is_connected(world, vm)), "{step}, although it has reported");
    }
    if mark == Mark::Idle {
        let pool = host.record.tag().unwrap().pool;
        let stays = |other: &&Host| {
            other.node_set == host.node_set
                && (other.record.reason.is_empty()
                    || matches!(other.record.mark(), Some(Mark::RollCall | Mark::Clearing)))
        };
        let left = world.slurm.hosts.values().filter(stays).count() as u32 - 1;
        let is_replaced = step.reason.contains("other settings") || step.reason.contains("in another cloud");
        assert!(
            left >= world.config.pools[&pool].min || is_closed(world) || is_replaced,
            "4: {step} takes its pool under min"
        );
    }
}

fn check_opening(world: &World, host: &Host, step: &Step) {
    let node = &host.record;
    assert!(node.reason.starts_with("oneburst:"), "3: {step}");
    assert!(node.mark() != Some(Mark::Terminating), "2: {step}, whose VM may be shutting down");
    assert!(node.address != NOWHERE, "{step}, which Slurm cannot reach");
    if matches!(step.action, Action::Open { .. }) {
        assert!(has_slurmd(world, host) && !is_closed(world), "{step}, which cannot take jobs");
    }
    let is_known = |job| {
        world.slurm.running.iter().any(|it| it.record.id == job && it.record.nodes.contains(&node.name.to_string()))
    };
    let has_a_stray = host.stray.is_some_and(|(job, _)| !is_known(job)) && is_connected(world, host.machine.unwrap().0);
    assert!(
        !has_a_stray || !has_slurmd(world, host),
        "2: {step}, whose slurmd still kills the steps of a forgotten job"
    );
}

fn check_action_on_a_vm(world: &World, id: VmId, vm: &Vm, step: &Step) {
    assert!(!world.cloud.foreign_roles.contains(&vm.pool), "3: {step}, which is of no pool");
    let host = host_of(world, id).filter(|host| is_in_service(world, host) && host.record.address != NOWHERE);
    match step.action {
        Action::MarkReady { .. } => {
            assert!(!matches!(vm.state, VmState::Pending | VmState::Booting), "{step} could wedge OneFlow");
        }
        Action::Terminate { .. } | Action::PowerOff { .. } | Action::Suspend { .. } | Action::Park { .. } => {
            if let Some(host) = host {
                assert!(host.jobs == 0, "2: {step}, which has a job");
                assert!(host.record.state.drain, "2: {step}, which could still get a job");
                assert!(host.record.reason != ADMINISTRATORS_REASON, "3: {step}, which an administrator drained");
            }
            let shown = world.snapshot.cloud.as_ref().and_then(|cloud| cloud.details.get(&id)).map(|vm| vm.state);
            let needs_its_host = !matches!(step.action, Action::Terminate { .. });
            assert!(!needs_its_host || shown != Some(VmState::Lost), "{step}, whose host is known to be lost");
            if vm.is_parked && needs_its_host {
                assert!(vm.guest.state != WorkerState::Running, "{step}, which would wake with its node and key");
            }
            if vm.guest.state == WorkerState::ServingLogins && vm.state == VmState::Running {
                let refresh = world.snapshot.orders.get(&vm.pool).and_then(|orders| orders.refresh);
                let is_in_use = is_connected(world, id) && world.snapshot.reports.as_ref().unwrap().vms[&id].is_in_use;
                assert!(refresh.is_some_and(|it| it.at_once || !is_in_use), "2: {step} ends people's sessions unasked");
            }
        }
        _ => {}
    }
}

pub fn check_world(world: &World) {
    for (name, pool) in &world.config.pools {
        assert!(world.cloud.live(name) <= pool.max.unwrap_or(pool.min), "4: pool {name} is past its max");
    }
}

/// For a cluster that has had no fault and no new job for long enough.
pub fn check_settled(cluster: &mut Cluster) {
    for _ in 0..3 {
        assert_eq!(cluster.turn().steps, [], "7: a settled cluster plans nothing");
    }
    let Plan { problems, explanations, workers, read_cloud_soon, .. } = cluster.turn();
    let context = || format!("{explanations:?} {problems:?} {workers:?}");
    let World { config, cloud, slurm, snapshot, .. } = &**cluster;
    assert!(slurm.jobs().all(|job| job.record.priority == 0), "7: a job never ran: {}", context());
    assert!(!read_cloud_soon, "7: the cloud gets no rest: {}", context());
    if let Some(oneflow) = provider::<OneFlow>(cluster) {
        assert_eq!(oneflow.state(), ServiceState::Running, "7: status names no way out: {}", context());
    }
    assert!(provider::<Direct>(cluster).is_none_or(|direct| direct.leftovers.is_empty()), "5: leftover VMs leak");
    for (name, pool) in config.pools.iter().filter(|(_, pool)| pool.max.is_some()) {
        let parked =
            cloud.vms.values().filter(|vm| vm.pool == *name && vm.is_parked && !vm.is_paid_for()).count() as u32;
        assert!(parked <= pool.parked, "5: pool {name} has too many VMs parked");
        assert_eq!(cloud.live(name) - parked, pool.min, "5: pool {name} is not back at its min: {}", context());
    }
    let reports_unjoined = problems.iter().any(|problem| problem.text.contains("is scaled by hand"));
    for (id, vm) in cloud.vms.iter().filter(|(_, vm)| vm.guest_runs()) {
        assert!(!vm.has_stale_record, "the record of VM {id} is stale");
        let is_by_hand = config.pools[&vm.pool].max.is_none();
        let is_sound = match host_of(cluster, *id) {
            Some(host) => {
                let node = &host.record;
                vm.guest.agent == Agent::Current && node.reason.is_empty()
            }
            None => vm.guest.state == WorkerState::ServingLogins,
        };
        // A pool that is scaled by hand keeps and reports a VM that runs and cannot join.
        let is_kept = is_by_hand && vm.guest.agent != Agent::Current && reports_unjoined;
        assert!(is_sound || is_kept, "5: VM {id} leaks: {}", context());
        assert!(is_kept || snapshot.exports.contains_key(id) == snapshot.exports_home, "VM {id} lacks /home");
    }
    for host in slurm.hosts.values().filter(|host| host.machine.is_some() || host.record.address == NOWHERE) {
        assert!(live_vm(cluster, host).is_some(), "node {} has outlived its VM: {}", host.record.name, context());
    }
    for vm in snapshot.exports.keys() {
        assert!(cloud.vms.contains_key(vm), "the export to VM {vm} has outlived it");
    }
}
