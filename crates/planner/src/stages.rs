//! The order of the rules. A rule changes the view for those after it: a VM that one lets go counts as leaving for all
//! later ones.
//!
//! Unknown is not empty. So each rule that touches a VM, or removes a node on the cloud's word, needs a current listing.

use std::collections::BTreeSet;

use oneburst_cluster::Config;
use oneburst_model::{Moment, Now, PoolName};

use crate::demand::{self, Demand};
use crate::draft::Draft;
use crate::rules::bookings::{self, Moves};
use crate::rules::grow::{self, Wanted};
use crate::rules::{
    cloud_upkeep, exports, failures, fencing, job_steps, jobs, joining, logins, make_room, named_nodes,
};
use crate::rules::{outdated_agents, parking, placement, pools, preemption, reaper, refresh, results, retry};
use crate::rules::{roll_call, shapes, shrink, silence, terminate, unblock};
use crate::snapshot::Snapshot;
use crate::view::View;
use crate::{Plan, report};

/// Runs every rule, and returns what the plan reports.
pub(crate) fn run(snapshot: &Snapshot, config: &Config, draft: &mut Draft, now: Now) -> Plan {
    let mut plan = Plan::default();
    let pool_names = act_on_single_readings(snapshot, config, draft, now.steady);
    if let Some(mut view) = View::new(snapshot, &pool_names, config, &mut draft.memory, now) {
        let mut moves = Moves::default();
        repair_slurm(&view, draft);
        remove_failed_vms(&mut view, draft);
        let needs = measure_needs(&mut view, &mut moves, draft);
        choose_vms_to_remove(&mut view, &needs, draft);
        prepare_slurm(&view, snapshot, &needs, moves, draft);
        change_the_cloud(&view, &needs, draft);
        plan = describe(&view, &needs, draft);
    }
    conclude(snapshot, draft, now.steady);
    plan.problems.extend(pools::stranded_jobs(snapshot, config));
    plan.problems.extend(results::failing_steps(&draft.memory, snapshot.cloud.as_ref()));
    plan.withdrawn = results::withdrawn(snapshot, draft);
    plan
}

/// What the queue, the bookings and each pool's `min` call for.
struct Needs {
    demand: Demand,
    /// For each subpool of each pool.
    requests: Vec<Vec<Wanted>>,
    /// The new VMs of each pool, in all its clouds together.
    new_vms: Vec<u32>,
}

/// Stage 1 comes first since it must work while Slurm or the cloud cannot be read, and since it chooses the pools that
/// the view is made of. It returns those.
fn act_on_single_readings(snapshot: &Snapshot, config: &Config, draft: &mut Draft, now: Moment) -> BTreeSet<PoolName> {
    results::record(snapshot, &mut draft.memory, now);
    retry::end_back_offs(snapshot, config, draft, now);
    job_steps::note_stray_steps(snapshot, &mut draft.memory, now);
    silence::judge(snapshot, config, draft, now);
    if let Some(queue) = &snapshot.queue {
        draft.memory.opened_since_reading.clear();
        if let Some(slurmctld) = snapshot.slurmctld {
            roll_call::begin(&queue.nodes, snapshot.cloud.as_ref().map(|cloud| cloud.service), slurmctld, draft);
        }
    }
    let mut pool_names = pools::choose(snapshot, config, draft, now);
    pool_names.extend(config.pools.keys().filter(|name| config.is_login(name.as_str())).cloned());
    exports::grant(snapshot, draft);
    exports::withdraw_unlisted(snapshot, draft, now);
    cloud_upkeep::keep_up(snapshot, draft, now);
    pool_names
}

/// Stage 2 mends Slurm's own records of shapes, jobs and stray nodes. It needs the view as it was read, before later
/// stages take VMs out of service.
fn repair_slurm(view: &View, draft: &mut Draft) {
    shapes::learn(view, draft);
    shapes::restore_placeholders(view, draft);
    jobs::note_runs_on_vms(view, draft);
    jobs::cut_requeue_delays(view, draft);
    jobs::release_after_a_failed_launch(view, draft);
    jobs::release_when_a_node_joins(view, draft);
    jobs::free_stranded(view, draft);
    jobs::delete_stand_ins(view, draft);
    jobs::delete_remade_nodes(view, draft);
    job_steps::free_missing_jobs(view, draft);
}

/// Stage 3 gives up on the VMs that are dead, broken or outdated. It comes before demand is measured, so that no job
/// counts on one of them.
fn remove_failed_vms(view: &mut View, draft: &mut Draft) {
    silence::prompt_reading(view, draft);
    fencing::fence_those_given_up(view, draft);
    if view.listing_is_current {
        reaper::reap(view, draft);
        reaper::reap_earlier_deployments(view, draft);
        logins::cancel_jobs_of_lost_nodes(view, draft);
        grow::settle_requests(view, draft);
        parking::follow_progress(view, draft);
        placement::note_moving_queues(view, &mut draft.memory);
        failures::withdraw(view, draft);
        outdated_agents::replace(view, draft);
    }
}

/// Stage 4 packs the queue onto the VMs that are left. Bookings take their nodes first, since other jobs cannot use those.
fn measure_needs<'a>(view: &mut View<'a>, moves: &mut Moves<'a>, draft: &mut Draft) -> Needs {
    bookings::fill(view, moves, &draft.memory);
    let demand = demand::measure(view, &mut draft.memory);
    draft.read_queue_soon |= demand.times_an_array;
    let requests = grow::wanted(view, &demand, &draft.memory);
    let new_vms = requests.iter().map(|of_a_pool| of_a_pool.iter().map(|wanted| wanted.vms).sum()).collect();
    Needs { demand, requests, new_vms }
}

/// Stage 5 drains the sound VMs that are to be restarted, replaced or let go. It needs the demand: a node that a waiting
/// job counts on is not idle, and only a request that waits is worth a restart or a parked VM's end.
fn choose_vms_to_remove(view: &mut View, needs: &Needs, draft: &mut Draft) {
    if view.listing_is_current {
        unblock::unblock(view, &needs.new_vms, draft);
        refresh::replace_outdated(view, draft);
        logins::replace_outdated(view, &mut draft.memory);
        make_room::end_parked_vms(view, &needs.demand, &needs.requests, &mut draft.memory);
    }
    shrink::release_idle(view, &needs.demand, draft);
}

/// Stage 6 comes once it is settled which VMs stay. It brings those into Slurm, and has jobs and reservations let go of
/// the others.
fn prepare_slurm<'a>(view: &View<'a>, snapshot: &Snapshot, needs: &Needs, mut moves: Moves<'a>, draft: &mut Draft) {
    joining::register(view, draft);
    joining::open(view, draft);
    named_nodes::forget_retired(view, draft);
    named_nodes::allow_gpu_vms(&needs.demand, draft);
    preemption::prefer_growing(view, &snapshot.preemptible, &needs.demand, draft);
    if view.listing_is_current {
        bookings::vacate(view, &mut moves);
    }
    moves.add_to(draft);
}

/// Stage 7 ends, parks, wakes and asks for VMs. It comes last of the changes, since it only carries out what the earlier
/// stages have decided.
fn change_the_cloud(view: &View, needs: &Needs, draft: &mut Draft) {
    if view.listing_is_current {
        terminate::terminate_drained(view, draft);
        parking::wake_or_park(view, &needs.requests, draft);
        grow::ask(view, &needs.demand, &needs.requests, draft);
    }
}

/// Stage 8 says why jobs wait and what is wrong, as things stand after this plan's decisions.
fn describe(view: &View, needs: &Needs, draft: &Draft) -> Plan {
    let Needs { demand, new_vms, .. } = needs;
    let explanations = report::explain(view, demand, &draft.memory);
    Plan {
        summary: Some(report::summarise(view, demand, new_vms, draft, &explanations)),
        problems: report::problems(view, demand, new_vms, &draft.memory),
        workers: report::workers(view),
        inspect: view.vms_to_inspect(),
        explanations,
        ..Plan::default()
    }
}

/// Stage 9 needs no view, and yet comes after it: a node that has been drained for another reason meanwhile is not
/// resumed, and one that has been opened is not waited for.
fn conclude(snapshot: &Snapshot, draft: &mut Draft, now: Moment) {
    if let Some((queue, slurmctld)) = snapshot.queue.as_ref().zip(snapshot.slurmctld) {
        roll_call::end(&queue.nodes, slurmctld, draft, now);
        job_steps::keep_drained(&queue.nodes, draft, now);
    }
    joining::note_awaited_nodes(snapshot, draft, now);
}
