use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use oneburst_appliance::firewall::Rules;
use oneburst_appliance::guest::record::UsersAndMounts;
use oneburst_model::cloud::{Intake, Listing, Placement, Role as ListedRole, VmDetail};
use oneburst_model::{Moment, ServiceId, VmId, VmState};
use oneburst_planner::WorkerReport;
use oneburst_protocol::{Report, Role, WorkerState};
use oneburst_slurm::{Node, Shape};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Connection, Desired, Hosts, Table};
use crate::workers::{Cluster, FirewallPolicy, News};

const NOW: Moment = Moment(1000);
const AFTER_NAME_TIMEOUT: Moment = Moment(NOW.0 + 3000);

pub fn cluster(munge_key: &str) -> Cluster {
    Cluster {
        munge_key: munge_key.to_owned(),
        slurm_release: (24, 11),
        slurmd_paths: Default::default(),
        site_slurm: None,
        controllers: None,
        pools: Default::default(),
    }
}

pub fn listing(service: ServiceId, vms: &[u32]) -> Listing {
    let role = ListedRole { vms: vms.iter().copied().map(VmId).collect(), ..ListedRole::default() };
    Listing {
        read_at: NOW,
        service,
        source: "a test",
        complete: true,
        roles: [("worker".to_owned(), role)].into(),
        details: Default::default(),
        intake: Intake::Open { requests_at_once: 1 },
        state_name: String::new(),
        clouds: Default::default(),
        abilities: Default::default(),
        leftovers: Vec::new(),
    }
}

fn listed(vms: &[u32]) -> Listing {
    listing(ServiceId(9), vms)
}

fn at(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 0, host)
}

fn node(name: &str, host: u8, vm: u32) -> Node {
    let shape =
        Shape { sockets: 1, cores_per_socket: 1, threads_per_core: 1, memory_mib: 1, gpus: vec![], tmp_disk_mib: 0 };
    let node = oneburst_simulation::slurm::node(name, format!("oneburst/9/{vm}/worker"), shape, vm.into());
    Node { address: at(host).to_string(), ..node }
}

/// A table that has all but the cloud's listing and Slurm's nodes.
fn configured(mut table: Table) -> Table {
    table.start_listening(NOW);
    table.set_policy(&FirewallPolicy { other_vms: Some(Rules::default()), ..FirewallPolicy::default() });
    table.set_cluster(cluster("key"));
    table.set_services(UsersAndMounts::default());
    table
}

fn table_with(vms: &[u32], nodes: &[Node]) -> Table {
    let mut table = configured(Table::default());
    table.follow_cloud(&listed(&[]));
    table.follow_cloud(&listed(vms));
    table.follow_slurm(nodes.iter());
    begin_revision(&mut table);
    table.finish_revision();
    table
}

fn begin_revision(table: &mut Table) {
    let draft = table.draft_revision().unwrap();
    table.begin_revision(draft);
}

fn hosts(table: &mut Table) -> String {
    let hosts = table.draft_revision().unwrap().hosts;
    hosts.iter().map(|(name, address)| format!("{name}={}", address.octets()[3])).collect::<Vec<_>>().join(" ")
}

fn members(table: &mut Table) -> String {
    table.draft_revision().unwrap().members.keys().map(IpAddr::to_string).collect::<Vec<_>>().join(" ")
}

fn report_of(table: &Table, vm: u32) -> WorkerReport {
    table.reports().unwrap().vms[&VmId(vm)].clone()
}

/// Stands for a worker agent and its session.
struct Worker {
    connection: Connection,
    report: Report,
}

impl Worker {
    fn connect(table: &mut Table, vm: u32, host: u8, name: &str) -> Self {
        let connection = Connection::new(VmId(vm), at(host));
        table.accept(&connection);
        let addresses = [at(host).into()].into();
        let report = Report { name: name.parse().ok(), addresses, is_healthy: true, ..Report::default() };
        table.take_report(&connection, report.clone(), NOW);
        Self { connection, report }
    }

    /// Takes its next assignment, and acknowledges it.
    fn follow(&mut self, table: &mut Table) -> Desired {
        self.report.generation += 1;
        let desired = table.assign(&self.connection, self.report.generation, NOW).unwrap().unwrap();
        table.take_report(&self.connection, self.report.clone(), NOW);
        desired
    }

    fn enter(&mut self, table: &mut Table, state: WorkerState) {
        self.report.state = state;
        table.take_report(&self.connection, self.report.clone(), NOW);
    }
}

#[test]
fn nothing_is_given_out_until_both_slurm_and_the_cloud_have_been_read() {
    let mut table = configured(Table::default());
    table.follow_slurm([node("a", 1, 1)].iter());
    assert!(table.draft_revision().is_none());

    let mut table = configured(Table::default());
    table.follow_cloud(&listed(&[1]));
    let worker = Worker::connect(&mut table, 1, 1, "a");
    assert!(table.draft_revision().is_none() && table.assign(&worker.connection, 1, NOW).unwrap().is_none());
}

#[test]
fn a_node_may_be_opened_only_once_every_other_vm_has_its_name() {
    let mut table = table_with(&[1, 2], &[node("a", 1, 1)]);
    let mut old = Worker::connect(&mut table, 1, 1, "a");
    old.follow(&mut table);
    let mut new = Worker::connect(&mut table, 2, 2, "b");
    assert!(new.follow(&mut table).assignment.register);
    new.enter(&mut table, WorkerState::Running);
    begin_revision(&mut table);
    assert!(!new.follow(&mut table).assignment.register, "the order is given once");
    assert_eq!(Vec::from_iter(table.awaited()), [VmId(1)]);
    assert!(!report_of(&table, 2).may_open);

    table.take_news();
    assert_eq!(old.follow(&mut table).revision.hosts[&"b".parse().unwrap()], at(2));
    assert_eq!(table.finish_revision(), []);
    assert!(report_of(&table, 2).may_open);
    assert_eq!(table.take_news(), News { joins: true, ..News::default() });

    new.report.is_healthy = false;
    new.follow(&mut table);
    assert!(!report_of(&table, 2).may_open);
}

#[test]
fn a_vm_that_does_not_answer_holds_up_one_join_and_not_the_next() {
    let mut down = node("c", 3, 3);
    down.state.down = true;
    let mut table = configured(Table::default());
    table.follow_cloud(&listed(&[1, 3, 4]));
    table.follow_slurm([node("a", 1, 1), down].iter());
    begin_revision(&mut table);
    assert_eq!(table.finish_revision(), [VmId(1)]);

    Worker::connect(&mut table, 4, 4, "d").follow(&mut table);
    begin_revision(&mut table);
    assert_eq!(Vec::from_iter(table.awaited()), [VmId(4)]);
}

#[test]
fn a_vm_with_a_record_from_before_its_boot_registers_only_when_the_planner_says_so() {
    let mut table = table_with(&[1], &[node("a", 1, 1)]);
    let mut worker = Worker::connect(&mut table, 1, 1, "a");
    table.take_news();
    assert!(!worker.follow(&mut table).assignment.register);
    assert!(table.take_news().reports && !report_of(&table, 1).may_register);
    table.order_registration(VmId(1), NOW);
    assert!(worker.follow(&mut table).assignment.register && report_of(&table, 1).may_register);
}

#[test]
fn a_name_is_refused_while_another_living_machine_has_it() {
    let foreign = Node { extra: String::new(), ..node("nas", 8, 8) };
    let mut table = table_with(&[1, 2, 3, 4, 5], &[node("a", 1, 1), node("dead", 7, 7), foreign]);
    Worker::connect(&mut table, 1, 1, "a").follow(&mut table);
    let mut name_for =
        |vm: u8, asked| Worker::connect(&mut table, vm.into(), vm, asked).follow(&mut table).assignment.name;
    let names = [(2, "a"), (3, "nas"), (4, "slurm-one-controller"), (5, "dead"), (1, "dead")];
    let names = names.map(|(vm, asked)| name_for(vm, asked).to_string());
    assert_eq!(names, ["worker-2", "worker-3", "worker-4", "dead", "worker-1"]);
}

#[test]
fn a_vm_that_asks_for_a_silent_ones_name_waits_a_moment_for_the_cloud_to_say_whether_that_has_ended() {
    let mut table = table_with(&[1, 2, 3, 4], &[node("a", 1, 1), node("b", 2, 2)]);
    let mut successor = Worker::connect(&mut table, 3, 3, "a");
    let rival = Worker::connect(&mut table, 4, 4, "b");
    assert!(table.assign(&successor.connection, 1, NOW).unwrap().is_none() && table.take_news().cloud);
    table.follow_cloud(&listed(&[2, 3, 4]));
    assert_eq!(successor.follow(&mut table).assignment.name.as_str(), "a");
    assert_eq!(
        table.assign(&rival.connection, 1, AFTER_NAME_TIMEOUT).unwrap().unwrap().assignment.name.as_str(),
        "worker-4"
    );
}

#[test]
fn a_successor_takes_a_name_or_an_address_at_once_though_slurm_still_has_the_dead_vm() {
    let mut table = table_with(&[2, 3, 4], &[node("a", 1, 1), node("b", 2, 2)]);
    Worker::connect(&mut table, 3, 3, "a").follow(&mut table);
    Worker::connect(&mut table, 4, 2, "c").follow(&mut table);
    assert_eq!(hosts(&mut table), "a=3 c=2");
}

#[test]
fn a_name_goes_only_when_both_slurm_and_the_cloud_have_lost_it() {
    let mut table = table_with(&[1, 2, 3], &[node("a", 1, 1), node("b", 2, 2), node("c", 3, 3)]);
    table.follow_slurm([node("a", 1, 1)].iter());
    table.follow_cloud(&listed(&[2]));
    assert_eq!(hosts(&mut table), "a=1 b=2");
}

#[test]
fn a_parked_vm_keeps_its_name_and_leaves_the_firewall_and_joins_anew_when_it_is_woken() {
    let mut table = table_with(&[1], &[]);
    let mut worker = Worker::connect(&mut table, 1, 1, "a");
    worker.report.addresses.insert("fd00::1".parse().unwrap());
    worker.follow(&mut table);
    assert_eq!(members(&mut table), "10.0.0.1 fd00::1");

    let mut parked = listed(&[1]);
    parked.roles.values_mut().for_each(|role| role.parked = [VmId(1)].into());
    table.follow_cloud(&parked);
    worker.enter(&mut table, WorkerState::StandingBy);
    assert_eq!(report_of(&table, 1).state, WorkerState::Preparing, "it has not heard of this parking");
    assert_eq!(worker.follow(&mut table).assignment.role, Role::Parked);
    assert_eq!(report_of(&table, 1).state, WorkerState::StandingBy);

    table.take_news();
    table.disconnect(&worker.connection, NOW);
    assert!(!table.take_news().cloud, "its silence is expected");
    assert_eq!((hosts(&mut table).as_str(), members(&mut table).as_str()), ("a=1", ""));
    table.follow_cloud(&listed(&[1]));
    assert!(Worker::connect(&mut table, 1, 1, "a").follow(&mut table).assignment.register);
}

#[test]
fn vms_of_an_earlier_release_keep_their_names_and_their_places_in_the_firewall() {
    let earlier_hosts: Hosts = [("login-0".parse().unwrap(), at(2))].into();
    let mut table = configured(Table::new(None, earlier_hosts));
    let mut first = listed(&[1, 2, 3]);
    // The third is on a DHCP network, where its lease is not its address.
    for (vm, leases) in [(1, vec![at(1), at(101)]), (2, vec![at(2)]), (3, vec![at(203)])] {
        let detail = VmDetail {
            read_at: NOW,
            state: VmState::Running,
            ready: true,
            runs_worker_agent: true,
            is_in_an_operation: false,
            note: None,
            placement: Placement::Queued,
            place: None,
            addresses: leases.into_iter().map(IpAddr::V4).collect(),
        };
        first.details.insert(VmId(vm), detail);
    }
    table.follow_cloud(&first);
    table.set_exports([(VmId(3), at(3))].into());
    let before_slurm_is_read = table.addresses(None);
    table.follow_slurm([node("a", 1, 1)].iter());
    assert_eq!(hosts(&mut table), "a=1 login-0=2 worker-3=3");
    assert_eq!(members(&mut table), "10.0.0.1 10.0.0.2 10.0.0.3 10.0.0.101");
    assert_eq!(before_slurm_is_read, table.addresses(None));
}

#[test]
fn a_controller_that_starts_while_the_cloud_is_down_knows_its_vms() {
    let mut table = table_with(&[], &[]);
    table.admit(VmId(1), "login".parse().unwrap(), "digest".to_owned(), Moment(NOW.0 + 1));
    table.follow_cloud(&listed(&[]));
    Worker::connect(&mut table, 1, 1, "a").follow(&mut table);
    let saved = serde_json::to_string(table.roster().unwrap()).unwrap();

    let mut table = configured(Table::new(serde_json::from_str(&saved).unwrap(), Hosts::new()));
    table.follow_slurm([].iter());
    assert!(table.knows_token(VmId(1), "digest") && !table.knows_token(VmId(1), "another"));
    assert_eq!((hosts(&mut table).as_str(), members(&mut table).as_str()), ("a=1", "10.0.0.1"));
    table.follow_cloud(&listed(&[]));
    assert!(!table.knows_token(VmId(1), "digest"));
}

#[test]
fn the_end_of_a_replaced_connection_is_no_silence() {
    let mut table = table_with(&[1], &[]);
    let old = Worker::connect(&mut table, 1, 1, "a");
    let mut new = Worker::connect(&mut table, 1, 1, "a");
    assert!(table.assign(&old.connection, 1, NOW).is_err());
    table.disconnect(&old.connection, NOW);
    new.follow(&mut table);
    assert_eq!((report_of(&table, 1).silent_since, table.take_news().cloud), (None, false));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_address_ever_has_two_names_and_the_latest_vm_has_its_own(
        joins in prop::collection::vec((0..6u8, 0..6u8, prop::collection::vec(0..6u8, 6)), 1..20),
    ) {
        let mut table = table_with(&[], &[]);
        for (vm, (name, host, stale_hosts)) in (1..).zip(joins) {
            table.follow_cloud(&listed(&Vec::from_iter(vm.max(4) - 3..=vm)));
            let worker = Worker::connect(&mut table, vm, host, &format!("n{name}"));
            let name = table.assign(&worker.connection, 1, AFTER_NAME_TIMEOUT).unwrap().unwrap().assignment.name;
            let stale = (0..).zip(stale_hosts).map(|(number, host)| node(&format!("n{number}"), host, 500 + number));
            table.follow_slurm(stale.collect::<Vec<_>>().iter());
            let hosts = table.draft_revision().unwrap().hosts;
            prop_assert_eq!(hosts[&name], at(host));
            prop_assert_eq!(hosts.values().collect::<BTreeSet<_>>().len(), hosts.len());
        }
    }
}
