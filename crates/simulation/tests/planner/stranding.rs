//! The waiting jobs that removing a pool or a cloud would strand.

use std::sync::Arc;

use oneburst_planner::{Queue, jobs_stranded_by};
use oneburst_slurm::{Constraint, GpuRequest, Job, JobId, Partition, Request};

use crate::cluster::{START, config};
use crate::readings::{clocks, partition_of_all, shapes};

const CLOUDS: &str = "clouds = { home = {}, partner = {} }\n";
const CPU: &str = "pools.cpu.max = 2\n";
const BIG: &str = "pools.big = { max = 2, cpus = 16 }\n";

/// The ids of the jobs below that are stranded if the file becomes `new`.
fn stranded(new: &str, removed: &[&str]) -> Vec<u32> {
    let old = config(&format!("{CLOUDS}{CPU}{BIG}"));
    let of_a_pool = |name: &str| Partition {
        name: name.into(),
        up: true,
        node_sets: vec![format!("pool.{name}")],
        ..Partition::default()
    };
    let one = Request::default;
    let requests = [
        ("all", one()),
        ("big", one()),
        ("big,cpu", one()),
        ("all", Request { cpus_per_task: 16, ..one() }),
        ("all", Request { constraint: Constraint::parse("partner"), ..one() }),
        ("all", Request { gpus: GpuRequest { per_node: 1, ..GpuRequest::default() }, ..one() }),
    ];
    // They are all held, and the last could never run.
    let jobs = requests.into_iter().zip(1..).map(|((partitions, request), id)| {
        let partitions = partitions.split(',').map(str::to_owned).collect();
        Job { id: JobId(id), request: Arc::new(Request { partitions, ..request }), ..Job::default() }
    });
    let partitions = [partition_of_all(), vec![of_a_pool("big"), of_a_pool("cpu")]].concat();
    let queue = Queue { jobs: jobs.collect(), partitions, ..Queue::default() };
    let removed: Vec<_> = removed.iter().map(|name| name.parse().unwrap()).collect();
    let stranded = jobs_stranded_by(&old, &config(new), &removed, &queue, &shapes(&old), clocks(START));
    stranded.into_iter().map(|job| job.0).collect()
}

#[test]
fn a_job_is_stranded_if_only_what_goes_could_run_it() {
    assert_eq!(stranded(&format!("{CLOUDS}{CPU}"), &["big"]), [2, 4]);
    assert_eq!(stranded(&format!("{CLOUDS}{BIG}"), &["cpu"]), [0; 0]);
    assert_eq!(stranded(&format!("clouds.home = {{}}\n{CPU}{BIG}"), &[]), [5]);
}

#[test]
fn a_pool_under_a_new_name_strands_only_the_jobs_of_its_old_partition() {
    assert_eq!(stranded(&format!("{CLOUDS}{CPU}{}", BIG.replace("big", "large")), &["big"]), [2]);
}
