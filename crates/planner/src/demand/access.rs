//! A partition's rules on who may run in it, and on the size and length of their jobs.

use oneburst_slurm::Request;

use super::fit::Fit;
use crate::snapshot::Queue;

/// Why the partition will never start this request as things stand.
pub(super) fn partition_refusal(queue: &Queue, fit: Fit) -> Option<&'static str> {
    if fit.partition.up {
        refusal_of_its_owner(queue, fit).or_else(|| refusal_of_its_size(fit))
    } else {
        Some("is down")
    }
}

fn refusal_of_its_owner(queue: &Queue, Fit { request, partition, qos, .. }: Fit) -> Option<&'static str> {
    let (access, Request { owner, submitted_from, .. }) = (&partition.access, request);
    let is_privileged = owner.uid == 0 || owner.uid == queue.scheduling.slurm_uid;
    let is_outsider = |groups: &Vec<String>| !access.groups.iter().any(|allowed| groups.contains(allowed));
    let is_for_other_groups =
        !access.groups.is_empty() && !is_privileged && queue.groups.get(&owner.uid).is_some_and(is_outsider);
    let accounts = queue.accounting_limits.lineage(&owner.account);
    if is_for_other_groups {
        Some("is for other groups than its user's")
    } else if queue.scheduling.enforces_associations && !access.accounts.admits(accounts) {
        Some("does not admit its account")
    } else if !access.qos.admits([qos]) {
        Some("does not admit its QOS")
    } else if !access.submit_hosts.is_empty() && !access.submit_hosts.contains(submitted_from) {
        Some("takes no jobs from the host where it was submitted")
    } else if access.is_root_only && !is_privileged {
        Some("is only for root")
    } else if access.bars_root && owner.uid == 0 {
        Some("takes no jobs of root")
    } else {
        (access.needs_a_reservation && request.reservation.is_none()).then_some("takes only jobs in a reservation")
    }
}

fn refusal_of_its_size(fit: Fit) -> Option<&'static str> {
    let Fit { request, partition, qos_options, .. } = fit;
    let is_too_long = request.least_minutes().zip(partition.max_minutes).is_some_and(|(asked, most)| asked > most);
    if is_too_long && !qos_options.waives_max_time {
        Some("has a shorter time limit than the job")
    } else if fit.partition_max_nodes().is_some_and(|most| request.max_nodes.unwrap_or(request.min_nodes) > most) {
        Some("allows fewer nodes than the job asks for")
    } else if request.min_nodes < partition.min_nodes && !qos_options.waives_min_nodes {
        Some("takes only jobs of more nodes")
    } else {
        fit.asks_too_much_memory().then_some("allows less memory on a node than the job needs")
    }
}
