//! When preemption is switched on although a pool could grow.

use std::sync::Arc;
use std::time::Duration;

use oneburst_model::{NodeTag, VmId};
use oneburst_planner::{Action, Memory, Plan, Queue, Snapshot, plan};
use oneburst_simulation::cloud::SERVICE;
use oneburst_simulation::slurm;
use oneburst_slurm::{Job, JobId, JobState, Licence, Partition, Request, Scheduling};

use crate::cluster::{START, config};
use crate::readings::{clocks, listing, partition_of_all, shape, shapes};

fn with_licences(count: u32) -> Request {
    Request { licences: vec![("solver".into(), count)], ..Request::default() }
}

/// The plans, ten seconds apart, for a pool with one node `n`, which `low` fills. There is no free licence.
fn plans(low: Request, urgent: Request, reclaims_licences: bool) -> Vec<Plan> {
    let config = config("pools.w.max = 9");
    let tag = NodeTag { service: SERVICE, vm: VmId(2), pool: "w".parse().unwrap() };
    let mut node = slurm::node("n", tag.to_string(), shape(&config, &tag.pool), START.secs());
    node.allocated = node.shape.resources();
    let job = |id, partition: &str, request: Request| {
        let request = Arc::new(Request { partitions: vec![partition.into()], ..request });
        Job { id: JobId(id), priority: 1, request, ..Job::default() }
    };
    let mut partitions = partition_of_all();
    partitions.push(Partition { name: "urgent".into(), priority_tier: 9, ..partitions[0].clone() });
    let queue = Queue {
        nodes: vec![node],
        jobs: vec![
            Job { state: JobState::Running, nodes: vec!["n".into()], ..job(1, "all", low) },
            job(2, "urgent", urgent),
        ],
        partitions,
        licences: vec![Licence { name: "solver".into(), free: 0, reserved: 0 }],
        scheduling: Scheduling { reclaims_licences, ..Scheduling::default() },
        ..Queue::default()
    };
    let mut memory = Memory::default();
    let plan_after = |seconds| {
        let now = clocks(START + Duration::from_secs(seconds));
        let snapshot = Snapshot {
            cloud: Some(listing(&config, &[(tag.vm, tag.pool.clone())], now)),
            pools: Some([tag.pool.clone()].into()),
            queue: Some(Queue { read_at: now.steady, ..queue.clone() }),
            shapes: shapes(&config),
            preemptible: [("all".into(), "requeue".into())].into(),
            ..Snapshot::default()
        };
        let plan = plan(&snapshot, &config, &memory, now);
        memory = plan.memory.clone();
        plan
    };
    (0..60).step_by(10).map(plan_after).collect()
}

fn preempts(plan: &Plan) -> bool {
    plan.steps.iter().any(|step| matches!(&step.action, Action::SetPreemptMode { mode, .. } if mode == "requeue"))
}

#[test]
fn a_job_is_preempted_for_what_no_vm_could_give() {
    let on_the_node = Request { required_nodes: vec!["n".into()], ..Request::default() };
    let reserved = || Request { reservation: Some("r".into()), ..Request::default() };
    for (low, urgent, reclaims_licences, expected) in [
        (with_licences(1), with_licences(1), true, true),
        (with_licences(1), with_licences(1), false, false),
        (with_licences(1), with_licences(2), true, false),
        (Request::default(), with_licences(1), true, false),
        (with_licences(1), Request::default(), true, false),
        (Request::default(), on_the_node, false, true),
        (reserved(), reserved(), false, true),
        (Request::default(), reserved(), false, false),
    ] {
        let plans = plans(low.clone(), urgent.clone(), reclaims_licences);
        assert!(plans.iter().all(|plan| preempts(plan) == expected), "{low:?} {urgent:?} {reclaims_licences}");
    }
}

#[test]
fn a_job_that_could_have_the_licences_gets_vms_only_if_preemption_alone_does_not_start_it() {
    let plans = plans(with_licences(1), with_licences(1), true);
    let wanted: Vec<_> = plans.iter().map(|plan| plan.summary.as_ref().unwrap().pools[0].wanted).collect();
    assert_eq!((wanted[0], wanted[1], wanted[5]), (0, 0, 1));
}
