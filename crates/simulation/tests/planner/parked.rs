//! What parked VMs give up for a job that waits.

use oneburst_model::VmState;
use oneburst_simulation::cloud::{Direct, Fault};

use crate::cluster::{Cluster, provider_mut};
use crate::events::{Event, Submission};

const TWO_CLOUDS: &str = "clouds = { home = {}, partner = {} }\n";
const TWO_POOLS: &str = "clouds.home = {}\npools.cpu = { max = 3, parked = 3, idle_timeout = '3s' }\n\
                         pools.gpu = { max = 2, gpus = 2, idle_timeout = '3s' }";

fn whole_nodes(nodes: u32) -> Submission {
    Submission { nodes, cpus: 4, ..Submission::default() }
}

/// The cloud of each parked VM.
fn parked_in(cluster: &Cluster) -> Vec<&str> {
    let parked = cluster.cloud.vms.values().filter(|vm| vm.is_parked && vm.state != VmState::Done);
    parked.map(|vm| vm.cloud.as_ref().unwrap().as_str()).collect()
}

/// VMs are numbered in the order in which they were made.
fn newest_vm(cluster: &Cluster) -> u32 {
    cluster.cloud.vms.keys().last().unwrap().0
}

fn starts(cluster: &mut Cluster, event: Event) -> bool {
    cluster.undergo(&event);
    (0..25).any(|_| {
        cluster.turn();
        !cluster.slurm.running.is_empty()
    })
}

#[test]
fn a_job_for_another_cloud_gets_the_places_in_max_of_just_as_many_parked_vms_as_it_needs() {
    for (max, parked, left) in [(2, 1, 0), (3, 2, 1), (3, 3, 1), (4, 2, 2)] {
        let pool = format!("pools.cpu = {{ max = {max}, parked = {parked}, idle_timeout = '3s' }}");
        let mut cluster = Cluster::settled(&format!("{TWO_CLOUDS}{pool}"));
        assert!(starts(&mut cluster, Event::Submit(whole_nodes(parked))));
        cluster.run(60);
        assert_eq!(parked_in(&cluster), vec!["home"; parked as usize]);
        assert!(starts(&mut cluster, Event::SubmitToThePartner(whole_nodes(2))), "{pool}");
        assert_eq!(parked_in(&cluster).len(), left, "{pool}");
    }
}

#[test]
fn idle_vms_that_min_keeps_give_their_places_to_a_job_for_another_cloud_and_no_vm_boots_in_vain() {
    for (min, max, nodes, kept_at_home) in [(1, 1, 1, 0), (1, 2, 2, 0), (2, 2, 2, 0), (3, 3, 2, 1), (2, 4, 2, 2)] {
        let pool = format!("pools.cpu = {{ min = {min}, max = {max}, idle_timeout = '1h' }}");
        let mut cluster = Cluster::settled(&format!("{TWO_CLOUDS}{pool}"));
        let before = newest_vm(&cluster);
        assert!(starts(&mut cluster, Event::SubmitToThePartner(whole_nodes(nodes))), "{pool}");
        assert_eq!(newest_vm(&cluster) - before, nodes, "{pool}");
        let live = cluster.cloud.vms.values().filter(|vm| vm.state != VmState::Done);
        assert_eq!(live.filter(|vm| vm.cloud.as_ref().unwrap().as_str() == "home").count(), kept_at_home, "{pool}");
    }
}

#[test]
fn no_vm_gives_its_place_to_a_job_that_is_larger_than_max() {
    let mut cluster = Cluster::settled(&format!("{TWO_CLOUDS}pools.cpu = {{ min = 2, max = 2 }}"));
    let before = newest_vm(&cluster);
    assert!(!starts(&mut cluster, Event::SubmitToThePartner(whole_nodes(3))));
    assert_eq!(newest_vm(&cluster), before);
}

#[test]
fn a_vm_that_is_parked_in_a_later_cloud_is_woken_first_and_keeps_no_job_from_new_vms_there() {
    let mut cluster =
        Cluster::settled(&format!("{TWO_CLOUDS}pools.cpu = {{ max = 9, parked = 2, idle_timeout = '3s' }}"));
    assert!(starts(&mut cluster, Event::SubmitToThePartner(whole_nodes(1))));
    cluster.run(60);
    assert_eq!(parked_in(&cluster), ["home", "partner"]);

    assert!(starts(&mut cluster, Event::Submit(Submission { copies: 3, ..whole_nodes(1) })));
    cluster.run(10);
    let clouds: Vec<_> = cluster.cloud.vms.values().map(|vm| vm.cloud.as_ref().unwrap().as_str()).collect();
    assert_eq!(clouds, ["home", "partner", "home"]);
    cluster.run(60);

    assert_eq!(parked_in(&cluster), ["home", "partner"]);
    assert!(starts(&mut cluster, Event::SubmitToThePartner(whole_nodes(3))));
    assert_eq!(parked_in(&cluster), ["home"]);
}

fn with_three_parked_cpu_vms() -> Cluster {
    let mut cluster = Cluster::settled(TWO_POOLS);
    assert!(starts(&mut cluster, Event::Submit(whole_nodes(3))));
    cluster.run(60);
    assert_eq!((parked_in(&cluster).len(), cluster.vms("gpu")), (3, 0));
    cluster
}

fn gpu_job(nodes: u32) -> Event {
    Event::Submit(Submission { nodes, gpus: 1, ..Submission::default() })
}

#[test]
fn another_pools_job_gets_as_much_of_the_quota_as_it_needs_unless_the_pool_is_paused() {
    let mut cluster = with_three_parked_cpu_vms();
    provider_mut::<Direct>(&mut cluster).unwrap().quota = Some(4);
    cluster.undergo(&Event::Pause(0));
    assert!(!starts(&mut cluster, gpu_job(2)));
    assert!(starts(&mut cluster, Event::Pause(0)));
    assert_eq!(parked_in(&cluster).len(), 2);
}

#[test]
fn a_parked_vm_gives_up_its_host_and_is_kept_through_trouble_that_its_end_would_not_mend() {
    for (fault, left) in [(Fault::NoCapacity, 2), (Fault::BootFailure, 3), (Fault::NoQuota, 3)] {
        let mut cluster = with_three_parked_cpu_vms();
        cluster.undergo(&Event::Start(fault));
        assert!(!starts(&mut cluster, gpu_job(1)));
        assert_eq!(parked_in(&cluster).len(), left, "{fault:?}");
    }
}
