use std::sync::Arc;

use oneburst_cluster::ClusterFile;
use oneburst_model::cloud::{Intake, Listing, Role};
use oneburst_model::{ServiceId, VmId};
use oneburst_planner::{Queue, Summary, WorkerState, WorkerSummary};
use oneburst_slurm::{Job, JobState, Owner, Request};
use tempfile::TempDir;

use super::record::{OPEN_FILE, Row, Use};
use super::*;

/// One pool whose VMs cost 1 a second, ten minutes before a month ends in Berlin.
struct Cluster {
    dir: TempDir,
    meter: Meter,
    config: Config,
    now: Now,
    vms: Vec<(u32, WorkerState)>,
    /// The uid and the CPUs of each job on the first VM.
    jobs: Vec<(u32, u32)>,
}

impl Cluster {
    fn new() -> Self {
        let config = ClusterFile::parse("time_zone = 'Europe/Berlin'\npools.w.price = 3600").unwrap().config;
        let wall = config.time_zone.read_time("2026-01-31 23:50").unwrap();
        let dir = TempDir::new().unwrap();
        let now = Now { wall, steady: Moment(wall.0) };
        Self { meter: Meter::open(dir.path(), now), dir, config, now, vms: Vec::new(), jobs: Vec::new() }
    }

    /// A turn of the agent, so many seconds after the last.
    fn turn(&mut self, seconds: u64) -> Spending {
        self.now = self.now + Duration::from_secs(seconds);
        let role = |vms| Role { vms, ..Role::default() };
        let workers = role(self.vms.iter().map(|(id, _)| VmId(*id)).collect());
        let listing = Listing {
            read_at: self.now.steady,
            service: ServiceId(1),
            source: "the cloud",
            complete: true,
            roles: [("w".to_owned(), workers), ("storage".to_owned(), role(vec![VmId(99)]))].into(),
            details: [].into(),
            intake: Intake::Open { requests_at_once: 1 },
            abilities: Default::default(),
            leftovers: Vec::new(),
            state_name: String::new(),
            clouds: [].into(),
        };
        let job = |&(uid, tasks): &(u32, u32)| {
            let request = Request { tasks, owner: Owner { uid, ..Owner::default() }, ..Request::default() };
            Job { state: JobState::Running, nodes: vec!["n1".into()], request: Arc::new(request), ..Job::default() }
        };
        let queue = Queue { jobs: self.jobs.iter().map(job).collect(), ..Queue::default() };
        let pools = Some(self.config.pools.keys().cloned().collect());
        let snapshot = Snapshot { cloud: Some(listing), queue: Some(queue), pools, ..Snapshot::default() };
        let worker = |&(id, state): &(u32, WorkerState)| WorkerSummary {
            vm: VmId(id),
            place: None,
            pool: "w".parse().unwrap(),
            node: format!("n{id}").parse().ok(),
            state,
            condition: None,
            jobs: 0,
            cpus: 4,
            busy_cpus: 0,
            remark: None,
        };
        let workers = self.vms.iter().map(worker).collect();
        let spending = self.meter.count(&snapshot, &self.config, self.now);
        let plan = Plan { summary: Some(Summary::default()), workers, ..Plan::default() };
        self.meter.follow(&plan, &snapshot, &self.config, false, self.now);
        spending
    }

    fn restart(&mut self) {
        self.now.steady = Moment(self.now.wall.0);
        self.meter = Meter::open(self.dir.path(), self.now);
    }

    /// What the files hold.
    fn seconds(&self, picks: impl Fn(&Use) -> bool) -> f64 {
        let file = OpenFile::load(self.dir.path()).unwrap();
        let mut sum = 0.0;
        let mut add = |row: &Row| sum += if picks(&row.used_for) { row.seconds } else { 0.0 };
        file.rows.iter().for_each(&mut add);
        assert_eq!(record::visit_closed(self.dir.path(), &file.closed, Time(0), add), [""; 0]);
        sum.round()
    }
}

#[test]
fn a_vm_s_life_is_split_into_boot_jobs_and_idleness_and_a_role_that_is_no_pool_is_free() {
    let mut cluster = Cluster::new();
    cluster.vms = vec![(1, WorkerState::Booting)];
    cluster.turn(0);
    (cluster.vms[0].1, cluster.jobs) = (WorkerState::Busy, vec![(7, 3), (8, 1)]);
    cluster.turn(60);
    (cluster.vms[0].1, cluster.jobs) = (WorkerState::Idle, Vec::new());
    cluster.turn(200);
    cluster.vms.clear();
    assert_eq!(cluster.turn(20).month_cost.round(), 270.0);
    let job = |uid| Use::Job { uid, account: String::new() };
    let seconds = [Use::Boot, job(7), job(8), Use::Idle].map(|wanted| cluster.seconds(|used_for| *used_for == wanted));
    assert_eq!(seconds, [60.0, 150.0, 50.0, 10.0]);
}

#[test]
fn the_agent_s_outage_is_counted_once_and_a_step_of_the_clock_is_not() {
    let mut cluster = Cluster::new();
    cluster.vms = vec![(1, WorkerState::Idle), (2, WorkerState::Leaving)];
    cluster.turn(0);
    cluster.turn(3);
    cluster.now = cluster.now + Duration::from_secs(97);
    cluster.restart();
    cluster.vms.pop();
    cluster.turn(0);
    assert_eq!(cluster.seconds(|_| true), 105.0);
    cluster.now.wall = cluster.now.wall + Duration::from_secs(7200);
    cluster.turn(10);
    assert_eq!(cluster.seconds(|_| true), 115.0);
}

#[test]
fn the_budget_warns_runs_out_and_stays_so_until_it_is_raised_or_the_month_ends() {
    let mut cluster = Cluster::new();
    (cluster.config.budget.monthly, cluster.vms) = (Some(100.0), vec![(1, WorkerState::Idle)]);
    cluster.turn(0);
    assert_eq!(cluster.turn(79).warning(), None);
    assert!(cluster.turn(2).warning().is_some() && !cluster.turn(16).over_budget && cluster.turn(2).over_budget);
    cluster.vms.clear();
    cluster.turn(0);
    cluster.restart();
    let spending = cluster.turn(1);
    assert!(spending.month_cost < 100.0 && spending.problem().is_some() && spending.warning().is_none());
    cluster.config.budget.monthly = Some(101.0);
    assert!(!cluster.turn(1).over_budget);
    cluster.config.budget.monthly = Some(50.0);
    assert!(cluster.turn(490).over_budget);
    assert_eq!(cluster.turn(10), Spending { month_cost: 0.0, monthly_budget: Some(50.0), over_budget: false });
}

#[test]
fn closed_rows_count_once_after_a_closing_that_was_cut_off_and_outlive_a_damaged_open_file() {
    const WEEK: u64 = 7 * 24 * 3600;
    let mut cluster = Cluster::new();
    cluster.vms = vec![(1, WorkerState::Idle)];
    cluster.turn(600);
    let open = cluster.dir.path().join(OPEN_FILE);
    let before = std::fs::read(&open).unwrap();
    cluster.turn(WEEK);
    std::fs::write(&open, before).unwrap();
    cluster.restart();
    cluster.turn(0);
    assert_eq!(cluster.turn(10).month_cost.round(), WEEK as f64 + 10.0);
    assert_eq!(cluster.seconds(|_| true), WEEK as f64 + 10.0);

    std::fs::write(&open, "{").unwrap();
    cluster.restart();
    assert_eq!(cluster.turn(0).month_cost.round(), WEEK as f64);
    assert!(crate::store::damage::find_in([cluster.dir.path()]).problems[0].contains("open.json was damaged"));
}

#[test]
fn version_1_opens_and_a_later_one_is_left_as_it_is() {
    let mut cluster = Cluster::new();
    let open = cluster.dir.path().join(OPEN_FILE);
    let version_1 = r#"{"version":1,"usage":{"time_zone":"UTC","service":1,"listed_at":1769899800000,"asked_at":{"w":5},
        "vms":{"1":{"pool":"w","counted_until":1769899790000,"uses":[["idle",1.0]],"is_leaving":false}},"exhaustion":null,
        "closed":[],"rows":[{"at":1769899500000,"pool":"w","use":{"job":{"uid":7,"account":"a"}},"seconds":9.0,"cost":2.0}]}}"#;
    std::fs::write(&open, version_1).unwrap();
    cluster.restart();
    assert_eq!(cluster.turn(0).month_cost.round(), 7.0);

    std::fs::write(&open, r#"{"version":2,"usage":0}"#).unwrap();
    cluster.restart();
    cluster.turn(60);
    assert!(cluster.meter.problems().any(|problem| problem.text.contains("later release")));
    assert_eq!(std::fs::read_to_string(&open).unwrap(), r#"{"version":2,"usage":0}"#);
}
