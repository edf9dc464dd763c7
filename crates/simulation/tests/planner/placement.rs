//! VMs that wait in the scheduler's queue, which places one at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_model::cloud::{Cloud, Listing, Place, Placement, VmDetail};
use oneburst_model::{VmId, VmState};
use oneburst_planner::{Action, Memory, Queue, Snapshot, plan};
use oneburst_simulation::cloud::Fault;

use crate::cluster::{Cluster, START, config};
use crate::events::{Event, Submission};
use crate::readings::{DIRECT, clocks, listing};

#[test]
fn with_oneflow_a_slow_queue_loses_no_vm_though_another_pool_waits() {
    for faults in [&[Fault::SlowQueue][..], &[Fault::SlowQueue, Fault::OlderScheduler]] {
        // The eighth VM runs after four times `boot_timeout`.
        let mut world = Cluster::new("pools.cpu = { max = 8, boot_timeout = '1m' }\npools.gpu = { max = 1, gpus = 1 }");
        for _ in 0..30 {
            world.turn();
        }
        world.cloud.faults.extend(faults);
        let job = Submission { copies: 1, nodes: 8, cpus: 1, gpus: 0, seconds: 5, held: false };
        world.undergo(&Event::Submit(job.clone()));
        for second in 0..300 {
            if second == 15 {
                world.undergo(&Event::Submit(Submission { nodes: 1, gpus: 1, ..job.clone() }));
            }
            let plan = world.turn();
            assert!(!plan.steps.iter().any(|step| matches!(step.action, Action::Terminate { .. })), "{:?}", plan.steps);
            assert!(plan.problems.is_empty(), "{:?}", plan.problems);
        }
        assert!(world.slurm.jobs().next().is_none(), "both jobs have run");
    }
}

/// When VM 2 of cloud `home` is first terminated, within an hour. It is pending for that `placement` all along, while the
/// VM `other` is in the state that `state_at` gives for each second.
fn withdrawn_at(clouds: &[&str], placement: Placement, other: u32, state_at: fn(u64) -> VmState) -> Option<u64> {
    let tables: String = clouds.iter().map(|name| format!("[clouds.{name}]\n")).collect();
    let config = config(&format!("pools.w = {{ max = 4, boot_timeout = '10m' }}\n{tables}"));
    let mut memory = Memory::default();
    (0..3600).find(|second| {
        let now = clocks(START + Duration::from_secs(*second));
        let detail = |(id, state): (u32, VmState)| {
            let detail = VmDetail {
                read_at: now.steady,
                state,
                ready: true,
                runs_worker_agent: true,
                is_in_an_operation: false,
                note: (state == VmState::Pending).then(|| "the scheduler's message".to_owned()),
                placement,
                addresses: Vec::new(),
                place: Some(Place { cloud: "home".parse().unwrap(), id: Some(id), is_locked: false }),
            };
            (VmId(id), detail)
        };
        let details = BTreeMap::from([(2, VmState::Pending), (other, state_at(*second))].map(detail));
        let vms: Vec<_> = details.keys().map(|vm| (*vm, "w".parse().unwrap())).collect();
        let clouds = clouds.iter().map(|name| (name.parse().unwrap(), Cloud::default())).collect();
        let listing = Listing { details, clouds, abilities: DIRECT, ..listing(&config, &vms, now) };
        let snapshot = Snapshot {
            cloud: Some(listing),
            pools: Some(config.pools.keys().cloned().collect()),
            queue: Some(Queue { read_at: now.steady, ..Queue::default() }),
            ..Snapshot::default()
        };
        let plan = plan(&snapshot, &config, &memory, now);
        memory = plan.memory;
        plan.steps.iter().any(|step| matches!(step.action, Action::Terminate { vm: VmId(2), .. }))
    })
}

#[test]
fn a_vms_time_to_get_a_host_counts_from_when_the_queue_ahead_of_it_last_moved() {
    let copied_for_500_s = |second| if second < 500 { VmState::Booting } else { VmState::Running };
    let (one, two) = (&["home"][..], &["home", "partner"][..]);
    for (clouds, placement, other, expected) in [
        (two, Placement::Queued, 1, 500 + 120),
        (two, Placement::Unexplained, 1, 500 + 120),
        (two, Placement::TurnedDown, 1, 0),
        (one, Placement::Queued, 1, 500 + 600),
        (one, Placement::Unexplained, 1, 500 + 120),
        (one, Placement::TurnedDown, 1, 120),
        // A later VM has overtaken it.
        (one, Placement::Unexplained, 3, 120),
    ] {
        let at = withdrawn_at(clouds, placement, other, copied_for_500_s);
        assert_eq!(at, Some(expected), "{placement:?} in {clouds:?}, beside VM {other}");
    }
}

#[test]
fn a_copy_that_never_ends_holds_the_vms_behind_it_only_until_it_is_given_up() {
    assert_eq!(withdrawn_at(&["home"], Placement::Unexplained, 1, |_| VmState::Booting), Some(600 + 120));
}
