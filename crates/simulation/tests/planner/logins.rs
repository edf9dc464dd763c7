//! Login nodes that are outdated or lost.

use oneburst_model::{VmId, VmState};
use oneburst_simulation::cloud::{Agent, Fault};

use crate::cluster::Cluster;
use crate::events::{Event, Submission};

/// The login nodes are the VMs 2 and 3.
const TWO_LOGIN_NODES: &str = "clouds.home = {}\nlogin.count = 2\npools.worker.max = 1";

fn login_nodes(cluster: &Cluster) -> Vec<u32> {
    let live = cluster.cloud.vms.iter().filter(|(_, vm)| vm.pool.as_str() == "login" && vm.state == VmState::Running);
    live.map(|(id, _)| id.0).collect()
}

fn set_in_use(cluster: &mut Cluster, vm: u32, is_in_use: bool) {
    cluster.cloud.vms.get_mut(&VmId(vm)).unwrap().guest.is_in_use = is_in_use;
}

#[test]
fn a_refresh_replaces_one_login_node_at_a_time_and_waits_for_the_one_in_use() {
    let mut cluster = Cluster::settled(TWO_LOGIN_NODES);
    cluster.undergo(&Event::Refresh(0));
    for _ in 0..60 {
        cluster.turn();
        assert!(!login_nodes(&cluster).is_empty());
    }
    let second = login_nodes(&cluster);
    assert!(second.len() == 2 && second[0] > 3, "{second:?}");

    set_in_use(&mut cluster, second[0], true);
    cluster.undergo(&Event::Refresh(0));
    cluster.run(600);
    assert!(login_nodes(&cluster)[0] == second[0] && login_nodes(&cluster)[1] > second[1]);
    set_in_use(&mut cluster, second[0], false);
    cluster.run(30);
    assert!(login_nodes(&cluster)[0] > second[1]);
    assert!(!cluster.turn().summary.unwrap().login.unwrap().refreshing);
}

#[test]
fn only_a_refresh_at_once_ends_a_login_node_that_is_in_use_or_silent() {
    let mut cluster = Cluster::settled(TWO_LOGIN_NODES);
    set_in_use(&mut cluster, 2, true);
    cluster.cloud.vms.get_mut(&VmId(3)).unwrap().guest.agent = Agent::Absent;
    cluster.undergo(&Event::Refresh(0));
    assert_eq!(cluster.run(100), [""; 0]);
    cluster.undergo(&Event::Upgrade(0));
    assert_eq!(cluster.run(1).len(), 2);
}

#[test]
fn a_login_node_is_kept_if_someone_logs_in_before_its_terminate_is_sent() {
    let mut cluster = Cluster::settled(TWO_LOGIN_NODES);
    [Event::Start(Fault::SlowActions), Event::Refresh(0)].iter().for_each(|event| cluster.undergo(event));
    cluster.run(1);
    cluster.undergo(&Event::LogIn(true));
    assert_eq!(cluster.run(100), [""; 0]);
}

#[test]
fn a_successor_that_is_not_ready_holds_the_refresh_up() {
    let mut cluster = Cluster::settled(TWO_LOGIN_NODES);
    [Event::Start(Fault::BootHang), Event::Refresh(0)].iter().for_each(|event| cluster.undergo(event));
    cluster.run(300);
    assert_eq!(login_nodes(&cluster)[0], 3);
}

#[test]
fn the_interactive_jobs_of_a_login_node_are_cancelled_when_its_processes_have_ended_and_only_then() {
    for (event, is_lost) in [
        (Event::Kill(0), true),
        (Event::Crash(0), true),
        (Event::PowerOff(0), true),
        (Event::Reboot(0), true),
        (Event::SuspendVm(0), false),
        (Event::StopAgent(0), false),
    ] {
        let mut cluster = Cluster::settled(TWO_LOGIN_NODES);
        cluster.undergo(&Event::Submit(Submission { seconds: 600, ..Submission::default() }));
        cluster.run(20);
        cluster.undergo(&event);
        let mut cancels = cluster.run(30);
        cancels.retain(|step| step.starts_with("cancel"));
        cancels.dedup();
        let expected = Vec::from_iter(is_lost.then_some("cancel any job whose srun or salloc ran on login-2"));
        assert_eq!(cancels, expected, "{event:?}");
    }
}
