//! How a pool's growth is divided among its clouds.

use std::sync::Arc;
use std::time::Duration;

use oneburst_model::cloud::{Allowance, Cloud, Listing, Offer};
use oneburst_model::{CloudName, PoolName};
use oneburst_planner::{Action, Memory, Queue, Snapshot, plan};
use oneburst_slurm::{Constraint, Job, JobId, Request};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::cluster::{START, config};
use crate::readings::{DIRECT, clocks, listing, partition_of_all, shapes};

const CLOUDS: [&str; 3] = ["home", "near", "far"];
const MAX: u32 = 10;

/// How many VMs a cloud has room for, or `None` if it cannot be read.
type Room = Option<u32>;
/// How many whole nodes a job needs, and the cloud that it must have them in.
type Need = (u32, Option<usize>);

/// The VMs that an empty pool asks of each cloud.
fn asked(rooms: [Room; 3], jobs: &[Need]) -> [u32; 3] {
    let config = config(&format!("pools.w.max = {MAX}\n[clouds.home]\n[clouds.near]\n[clouds.far]"));
    let pool: PoolName = "w".parse().unwrap();
    let cloud = |(name, room): (&str, Room)| {
        let allowance = room.map(|vms| Allowance { vms, cause: "quota".into(), shared_with: Vec::new() });
        let offer = Offer { allowance, changed_after: None };
        let error = room.is_none().then(|| "down".to_owned());
        (name.parse::<CloudName>().unwrap(), Cloud { error, offers: [(pool.clone(), offer)].into() })
    };
    let job = |(index, &(nodes, cloud)): (usize, &Need)| {
        let constraint = Constraint::parse(cloud.map_or("", |nth| CLOUDS[nth]));
        let request = Request {
            partitions: vec!["all".into()],
            min_nodes: nodes,
            tasks: nodes,
            exclusive: true,
            constraint,
            ..Request::default()
        };
        Job { id: JobId(index as u32 + 1), priority: 1, request: Arc::new(request), ..Job::default() }
    };
    let (mut memory, mut asked) = (Memory::default(), [0; 3]);
    // The first plan waits to see whether more jobs follow.
    for second in 0..2 {
        let now = clocks(START + Duration::from_secs(second));
        let clouds = CLOUDS.into_iter().zip(rooms).map(cloud).collect();
        let listing = Listing { clouds, abilities: DIRECT, ..listing(&config, &[], now) };
        let partitions = partition_of_all();
        let jobs = jobs.iter().enumerate().map(job).collect();
        let snapshot = Snapshot {
            cloud: Some(listing),
            pools: Some([pool.clone()].into()),
            queue: Some(Queue { read_at: now.steady, jobs, partitions, ..Queue::default() }),
            shapes: shapes(&config),
            ..Snapshot::default()
        };
        let plan = plan(&snapshot, &config, &memory, now);
        for step in &plan.steps {
            if let Action::Grow { cloud: Some(cloud), from, to, .. } = &step.action {
                asked[CLOUDS.iter().position(|name| *name == cloud.as_str()).unwrap()] += to - from;
            }
        }
        if asked != [0; 3] {
            break;
        }
        memory = plan.memory;
    }
    asked
}

#[test]
fn clouds_are_taken_in_order_and_a_job_is_split_only_when_none_has_room_for_it() {
    let (roomy, tight) = ([Some(9); 3], [Some(2), Some(3), Some(1)]);
    assert_eq!(asked(roomy, &[(4, None)]), [4, 0, 0]);
    assert_eq!(asked([None, Some(9), Some(9)], &[(4, None)]), [0, 4, 0]);
    assert_eq!(asked(roomy, &[(2, Some(2)), (1, None)]), [1, 0, 2]);
    assert_eq!(asked(tight, &[(1, None); 4]), [2, 2, 0]);
    assert_eq!(asked(tight, &[(3, None)]), [0, 3, 0]);
    assert_eq!(asked(tight, &[(4, None)]), [2, 2, 0]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_cloud_is_asked_for_more_than_it_has_or_than_the_jobs_can_use_there(
        rooms in prop::array::uniform3(prop::option::weighted(0.8, 0..7_u32)),
        jobs in prop::collection::vec((1..5_u32, prop::option::weighted(0.3, 0..3_usize)), 1..6),
    ) {
        let asked = asked(rooms, &jobs);
        let total: u32 = asked.iter().sum();
        for nth in 0..3 {
            let usable = jobs.iter().filter(|(_, cloud)| cloud.is_none_or(|only| only == nth)).map(|(nodes, _)| nodes).sum();
            prop_assert!(asked[nth] <= rooms[nth].unwrap_or(0).min(usable), "{asked:?}");
        }
        prop_assert!(total <= MAX.min(jobs.iter().map(|(nodes, _)| nodes).sum()), "{asked:?}");
        let (nodes, cloud) = jobs[0];
        let room: u32 = (0..3).filter(|nth| cloud.is_none_or(|only| only == *nth)).filter_map(|nth| rooms[nth]).sum();
        prop_assert!(room < nodes || total >= nodes, "the first job could have had its VMs: {asked:?}");
    }
}
