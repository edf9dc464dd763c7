use std::sync::Arc;

use oneburst_cluster::ClusterFile;
use oneburst_model::cloud::{Abilities, Intake, Leftover, Listing, Place, Placement, Role, VmDetail};
use oneburst_model::{PoolName, ServiceId, VmId, VmState};
use oneburst_planner::{Queue, Summary, WorkerState, WorkerSummary};
use oneburst_slurm::{Job, JobState, Owner, Request};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::record::OPEN_FILE;
use super::rows::Use;
use super::statement::{Grouping, Query, Statement};
use super::*;
use crate::provider::Lifetime;

const HOUR: u64 = 3600;
const WEEK: u64 = 7 * 24 * HOUR;

/// One pool, `w`, whose VMs cost 1 a second, ten minutes before a month ends in Berlin.
struct Cluster {
    dir: TempDir,
    meter: Meter,
    config: Config,
    now: Now,
    service: ServiceId,
    /// Whether the provider is the direct one, whose cloud can be asked about a VM.
    is_direct: bool,
    is_cloud_down: bool,
    vms: Vec<(u32, WorkerState)>,
    abandoned_vms: Vec<u32>,
    /// Whether the parked VMs have been told to wake.
    are_waking: bool,
    /// The uid and the CPUs of each job on the first VM.
    jobs: Vec<(u32, u32)>,
}

fn config_with(keys: &str) -> Config {
    ClusterFile::parse(&format!("time_zone = 'Europe/Berlin'\n{keys}")).unwrap().config
}

fn pool() -> PoolName {
    "w".parse().unwrap()
}

fn job_of(uid: u32) -> Use {
    Use::Job { uid, account: String::new() }
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

impl Cluster {
    fn new() -> Self {
        let config = config_with("pools.w.price = 3600");
        let wall = config.time_zone.read_time("2026-01-31 23:50").unwrap();
        let dir = TempDir::new().unwrap();
        let now = Now { wall, steady: Moment(wall.0) };
        Self {
            meter: Meter::open(dir.path(), now),
            dir,
            config,
            now,
            service: ServiceId(1),
            is_direct: false,
            is_cloud_down: false,
            vms: Vec::new(),
            abandoned_vms: Vec::new(),
            are_waking: false,
            jobs: Vec::new(),
        }
    }

    /// With these VMs and jobs, which the agent has seen once.
    fn with(is_direct: bool, vms: &[(u32, WorkerState)], jobs: &[(u32, u32)]) -> Self {
        let mut cluster = Self { is_direct, vms: vms.to_vec(), jobs: jobs.to_vec(), ..Self::new() };
        cluster.turn(0);
        cluster
    }

    fn listing(&self) -> Listing {
        let parked = self.vms.iter().filter(|(_, state)| *state == WorkerState::Parked && !self.are_waking);
        let parked = parked.map(|(id, _)| VmId(*id));
        let role = |vms| Role { vms, ..Role::default() };
        let workers = Role { parked: parked.collect(), ..role(self.vms.iter().map(|(id, _)| VmId(*id)).collect()) };
        let detail = |&(id, state): &(u32, WorkerState)| {
            let detail = VmDetail {
                read_at: self.now.steady,
                state: if state == WorkerState::Parked { VmState::Parked } else { VmState::Running },
                ready: true,
                runs_worker_agent: true,
                is_in_an_operation: false,
                note: None,
                placement: Placement::Queued,
                place: Some(Place { cloud: "home".parse().unwrap(), id: Some(id), is_locked: false }),
                addresses: Vec::new(),
            };
            (VmId(id), detail)
        };
        let leftover = |id: &u32| Leftover { cloud: "home".parse().unwrap(), id: *id, reason: "it is abandoned" };
        Listing {
            read_at: self.now.steady,
            service: self.service,
            source: "the cloud",
            complete: true,
            roles: [("w".to_owned(), workers), ("storage".to_owned(), role(vec![VmId(99)]))].into(),
            details: if self.is_direct { self.vms.iter().map(detail).collect() } else { [].into() },
            intake: Intake::Open { requests_at_once: 1 },
            abilities: Abilities { numbers_vms: self.is_direct, makes_roles: self.is_direct },
            leftovers: self.abandoned_vms.iter().map(leftover).collect(),
            state_name: String::new(),
            clouds: [].into(),
        }
    }

    /// A turn of the agent, so many seconds after the last.
    fn turn(&mut self, seconds: u64) -> Spending {
        self.now = self.now + Duration::from_secs(seconds);
        let job = |&(uid, tasks): &(u32, u32)| {
            let request = Request { tasks, owner: Owner { uid, ..Owner::default() }, ..Request::default() };
            Job { state: JobState::Running, nodes: vec!["n1".into()], request: Arc::new(request), ..Job::default() }
        };
        let snapshot = Snapshot {
            cloud: Some(self.listing()),
            cloud_failed: self.is_cloud_down,
            queue: Some(Queue { jobs: self.jobs.iter().map(job).collect(), ..Queue::default() }),
            pools: Some([pool()].into()),
            ..Snapshot::default()
        };
        let worker = |&(id, state): &(u32, WorkerState)| WorkerSummary {
            vm: VmId(id),
            place: None,
            pool: pool(),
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
        self.restart_after(0);
    }

    fn restart_after(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds);
        self.now.steady = Moment(self.now.wall.0);
        self.meter = Meter::open(self.dir.path(), self.now);
    }

    /// The cloud says this of every VM that it is asked about.
    fn cloud_answers(&mut self, lifetime: Option<Lifetime>) {
        let lifetimes: Lifetimes = self.meter.tally.vms_with_gaps().into_iter().map(|vm| (vm, lifetime)).collect();
        assert!(!lifetimes.is_empty(), "the cloud is asked");
        self.meter.tally.fill_gaps(&lifetimes, self.now.steady, self.now);
        self.turn(0);
    }

    /// The directory says this of the users.
    fn directory_answers(&mut self, names: &[(u32, Option<&str>)]) {
        self.meter.take_names(names.iter().map(|(uid, name)| (*uid, name.map(str::to_owned))).collect(), self.now);
        self.turn(10);
    }

    /// What the files hold.
    fn seconds(&self, picks: impl Fn(&Use) -> bool) -> f64 {
        let file = OpenFile::load(self.dir.path()).unwrap();
        let mut sum = 0.0;
        let mut add = |rows: &Rows| {
            for (_, quarters) in rows.since(Time(0)).filter(|(item, _)| picks(&item.used_for)) {
                sum += quarters.map(|(_, seconds)| seconds).sum::<f64>();
            }
        };
        add(&file.rows);
        assert_eq!(record::visit_closed(self.dir.path(), &file.closed, Time(0), add), [""; 0]);
        sum.round()
    }

    fn statement(&self, since: &str, by: Grouping) -> Statement {
        let query = Query { since: Some(since.to_owned()), by };
        block_on(statement::draw_up(self.dir.path().to_owned(), query, 0, self.now.wall)).unwrap()
    }

    /// Each row's name and cost.
    fn bill(&self, since: &str, by: Grouping) -> String {
        let rows = self.statement(since, by).rows;
        Vec::from_iter(rows.iter().map(|row| format!("{} {:.0}", row.name, row.cost))).join(", ")
    }

    fn cost(&self) -> f64 {
        self.statement("2026-01", Grouping::Pool).total.cost.round()
    }

    fn cost_of_january(&self) -> f64 {
        self.cost() - self.statement("2026-02", Grouping::Pool).total.cost.round()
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
    let seconds =
        [Use::Boot, job_of(7), job_of(8), Use::Idle].map(|wanted| cluster.seconds(|used_for| *used_for == wanted));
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
    let mut cluster = Cluster::new();
    cluster.vms = vec![(1, WorkerState::Idle)];
    cluster.turn(600);
    let open = cluster.dir.path().join(OPEN_FILE);
    let before = std::fs::read(&open).unwrap();
    cluster.turn(WEEK);
    std::fs::write(&open, before).unwrap();
    cluster.restart();
    cluster.turn(0);
    assert_eq!(OpenFile::load(cluster.dir.path()).unwrap().closed.len(), 1);
    assert_eq!(cluster.turn(10).month_cost.round(), WEEK as f64 + 10.0);
    assert_eq!(cluster.seconds(|_| true), WEEK as f64 + 10.0);

    std::fs::write(&open, "{").unwrap();
    cluster.restart();
    assert_eq!(cluster.turn(0).month_cost.round(), WEEK as f64);
    assert!(crate::store::damage::find_in([cluster.dir.path()]).problems[0].contains("open.json was damaged"));
}

#[test]
fn a_cluster_that_is_deployed_again_after_a_week_pays_until_its_vms_ended_and_at_the_old_price() {
    let mut cluster = Cluster::with(true, &[(1, WorkerState::Busy)], &[(70_007, 1)]);
    let made_at = cluster.now.wall;
    cluster.turn(100);
    let ended_at = Some(cluster.now.wall + Duration::from_secs(200));
    cluster.restart_after(WEEK);
    cluster.config = config_with("pools.w.price = 7200");
    (cluster.vms, cluster.jobs) = (Vec::new(), Vec::new());
    cluster.turn(0);
    assert_eq!((cluster.cost(), cluster.statement("2026-01", Grouping::Pool).warnings.len()), (100.0, 1));

    cluster.restart();
    cluster.cloud_answers(Some(Lifetime { made_at, ended_at }));
    assert_eq!(cluster.bill("2026-01", Grouping::User), "70007 300");
    assert_eq!((cluster.cost_of_january(), cluster.statement("2026-01", Grouping::Pool).warnings.len()), (300.0, 0));
}

#[test]
fn a_vm_of_whose_end_no_cloud_can_tell_is_charged_a_minute_more_at_most() {
    for (is_direct, service, expected) in [(true, 1, 160.0), (false, 1, 160.0), (false, 2, 105.0)] {
        let mut cluster = Cluster::with(is_direct, &[(1, WorkerState::Idle)], &[]);
        cluster.turn(100);
        cluster.restart_after(WEEK);
        (cluster.vms, cluster.service) = (Vec::new(), ServiceId(service));
        cluster.turn(0);
        if is_direct {
            cluster.cloud_answers(None);
        }
        assert_eq!(cluster.cost(), expected);
    }
}

#[test]
fn a_vm_that_began_unseen_is_charged_from_when_the_cloud_made_it_and_a_wrong_clock_there_adds_nothing() {
    for (made_after, expected) in [(400, 600.0), (5000, 0.0)] {
        let mut cluster = Cluster::with(true, &[(1, WorkerState::Parked)], &[]);
        let made_at = cluster.now.wall + Duration::from_secs(made_after);
        cluster.restart_after(1000);
        cluster.vms.push((2, WorkerState::Idle));
        cluster.turn(0);
        cluster.cloud_answers(Some(Lifetime { made_at, ended_at: Some(made_at + Duration::from_secs(WEEK)) }));
        assert_eq!(cluster.cost(), expected);
    }
}

#[test]
fn after_a_long_outage_of_the_agent_only_those_whose_jobs_have_lasted_pay_for_it() {
    let mut cluster = Cluster::with(true, &[(1, WorkerState::Busy)], &[(70_007, 3), (70_008, 1)]);
    cluster.restart_after(4000);
    cluster.jobs.pop();
    cluster.turn(0);
    cluster.turn(10);
    assert_eq!(cluster.bill("2026-01", Grouping::User), "70007 3010, (idle) 1000");
}

#[test]
fn an_outage_of_the_cloud_is_shared_among_all_the_jobs_that_ran_in_it() {
    let mut cluster = Cluster::with(true, &[(1, WorkerState::Busy)], &[(70_007, 1)]);
    (cluster.is_cloud_down, cluster.jobs) = (true, vec![(70_008, 1)]);
    cluster.turn(200);
    cluster.is_cloud_down = false;
    cluster.turn(50);
    assert_eq!(cluster.bill("2026-01", Grouping::User), "70007 200, 70008 50");
}

#[test]
fn the_vms_of_a_pool_that_is_removed_or_renamed_keep_its_price_across_a_restart() {
    let mut cluster = Cluster::with(true, &[(1, WorkerState::Idle)], &[]);
    cluster.config = config_with("pools.renamed.price = 5");
    cluster.turn(100);
    cluster.restart();
    cluster.turn(100);
    assert_eq!(cluster.bill("2026-01", Grouping::Pool), "w 200");
}

#[test]
fn a_vm_that_is_abandoned_on_a_lost_host_costs_until_the_cloud_ends_it() {
    let mut cluster = Cluster::with(true, &[(1, WorkerState::Idle)], &[]);
    (cluster.vms, cluster.abandoned_vms) = (Vec::new(), vec![1]);
    cluster.turn(100);
    cluster.abandoned_vms.clear();
    cluster.turn(2);
    cluster.turn(100);
    assert_eq!(cluster.cost(), 101.0);
}

#[test]
fn a_parked_vm_costs_its_pool_s_parked_price_and_its_hours_are_shown_apart() {
    let mut cluster = Cluster::with(true, &[(1, WorkerState::Idle)], &[]);
    cluster.config = config_with("pools.w = { price = 3600, parked_price = 360 }");
    cluster.turn(0);
    cluster.turn(9);
    cluster.vms[0].1 = WorkerState::Parked;
    cluster.turn(2);
    cluster.turn(HOUR - 12);
    cluster.are_waking = true;
    cluster.turn(10);
    cluster.vms[0].1 = WorkerState::Booting;
    cluster.turn(2);
    assert_eq!(cluster.bill("2026-01", Grouping::Account), "(idle) 10, (boot) 1, (parked) 360");
    let total = cluster.statement("2026-01", Grouping::Pool).total;
    assert_eq!([total.vm_hours, total.parked_hours].map(|hours| (hours * 3600.0).round()), [11.0, 3600.0]);
    assert_eq!(cluster.turn(0).month_cost.round(), 302.0, "the budget counts February's part");
}

#[test]
fn time_that_comes_to_light_after_its_month_has_closed_is_charged_to_the_next() {
    let mut cluster = Cluster::with(true, &[(1, WorkerState::Idle)], &[]);
    cluster.turn(100);
    cluster.is_cloud_down = true;
    cluster.turn(900);
    assert_eq!(cluster.cost_of_january(), 100.0);
    cluster.restart();
    cluster.is_cloud_down = false;
    cluster.turn(0);
    assert_eq!((cluster.cost_of_january(), cluster.cost()), (100.0, 1000.0));
}

#[test]
fn a_past_month_keeps_the_names_of_users_who_are_renamed_or_removed_or_whose_ids_are_given_out() {
    let mut cluster = Cluster::with(false, &[(1, WorkerState::Busy)], &[(70_007, 3), (70_008, 2), (70_009, 1)]);
    cluster.directory_answers(&[(70_007, Some("ada")), (70_008, Some("grace")), (70_009, None)]);
    cluster.turn(290);
    cluster.jobs.clear();
    cluster.turn(300);
    cluster.vms.clear();
    cluster.turn(0);
    cluster.turn(HOUR);
    let january = "ada 300, grace 200, 70009 100";
    assert_eq!(cluster.bill("2026-01", Grouping::User), january);

    cluster.restart();
    cluster.directory_answers(&[(70_007, Some("lovelace")), (70_008, None), (70_009, Some("edsger"))]);
    assert_eq!(cluster.bill("2026-01", Grouping::User), january);
    (cluster.vms, cluster.jobs) = (vec![(1, WorkerState::Busy)], vec![(70_007, 1)]);
    cluster.turn(0);
    cluster.turn(50);
    assert_eq!(cluster.bill("2026-01", Grouping::User), format!("{january}, lovelace 50"));
}

#[test]
fn one_call_looks_up_thousands_of_users_of_whom_some_are_gone() {
    let found = block_on(names::look_up((4_000_000..4_002_000).chain([0]).collect()));
    assert_eq!((found.len(), Vec::from_iter(found.into_values().flatten())), (2001, vec!["root".to_owned()]));
}

#[test]
fn with_600_users_at_once_the_record_grows_by_about_a_megabyte_a_day_and_no_closed_file_is_read_again() {
    let jobs = Vec::from_iter((70_000..70_600).map(|uid| (uid, 1)));
    let mut cluster = Cluster::with(true, &[(1, WorkerState::Busy)], &jobs);
    // A minute of saves as the agent makes them, the rest of the month, and then eight hours in longer steps.
    for seconds in [10; 6].into_iter().chain([540]).chain([HOUR; 8]) {
        cluster.turn(seconds);
        // After so long, the time is charged once Slurm has shown the jobs again.
        cluster.turn(0);
    }
    let closed: Vec<_> = ["000000.json", "000001.json"].map(|name| cluster.dir.path().join(name)).into();
    let bytes: u64 = closed.iter().map(|path| path.metadata().unwrap().len()).sum();
    assert!(bytes < 400_000 && std::fs::read_dir(cluster.dir.path()).unwrap().count() == 3, "{bytes}");

    closed.iter().for_each(|path| std::fs::remove_file(path).unwrap());
    cluster.jobs.clear();
    cluster.turn(0);
    cluster.turn(WEEK);
    assert!(cluster.dir.path().join("000002.json").exists());
    assert_eq!(cluster.turn(10).month_cost.round(), (8 * HOUR + WEEK + 10) as f64);
    assert_eq!(cluster.meter.problems().count(), 0);
}

#[test]
fn a_copy_for_a_backup_has_the_rows_and_the_names_and_no_vm() {
    let mut cluster = Cluster::with(true, &[(1, WorkerState::Busy)], &[(70_007, 1)]);
    cluster.directory_answers(&[(70_007, Some("ada"))]);
    cluster.turn(WEEK);
    cluster.turn(10);
    let mut restored = Cluster { now: cluster.now, ..Cluster::new() };
    record::copy(cluster.dir.path(), restored.dir.path()).unwrap();
    restored.restart_after(WEEK);
    restored.turn(0);
    assert_eq!(restored.bill("2026-01", Grouping::User), format!("ada {}", WEEK + 20));
}

#[test]
fn version_1_opens_whole_and_a_later_one_is_left_as_it_is() {
    let mut cluster = Cluster::new();
    let open = cluster.dir.path().join(OPEN_FILE);
    let closed = r#"{"version":1,"usage":[{"at":1769898600000,"pool":"old","use":{"job":{"uid":0,"account":"b"}},"seconds":7.0,"cost":30.0},
        {"at":1769898600000,"pool":"old","use":"boot","seconds":0.0,"cost":0.0}]}"#;
    let version_1 = r#"{"version":1,"usage":{"time_zone":"UTC","service":1,"listed_at":1769899800000,"asked_at":{"w":5},
        "vms":{"1":{"pool":"w","counted_until":1769899790000,"uses":[["idle",1.0]],"is_leaving":false}},"exhaustion":null,
        "closed":[1769898600000],"rows":[{"at":1769899500000,"pool":"w","use":{"job":{"uid":70007,"account":"a"}},"seconds":9.0,"cost":18.0}]}}"#;
    std::fs::write(cluster.dir.path().join("000000.json"), closed).unwrap();
    std::fs::write(&open, version_1).unwrap();
    assert_eq!(cluster.bill("2026-01", Grouping::User), "root 30, 70007 18, (boot) 0");

    // The pool has been removed too, so its VM's last five seconds have the price that its rows show.
    cluster.config = config_with("");
    cluster.restart();
    assert_eq!(cluster.turn(0).month_cost.round(), 58.0);
    assert_eq!(cluster.bill("2026-01", Grouping::Account), "b 30, a 18, (idle) 10, (boot) 0");
    let found = block_on(cluster.meter.name_lookup(cluster.now).unwrap());
    assert_eq!(found, Found::from([(0, Some("root".to_owned())), (70_007, None)]));
    cluster.meter.take_names(found, cluster.now);
    assert!(cluster.meter.name_lookup(cluster.now).is_none());

    std::fs::write(&open, r#"{"version":3,"usage":0}"#).unwrap();
    cluster.restart();
    cluster.turn(60);
    assert!(cluster.meter.problems().any(|problem| problem.text.contains("later release")));
    assert_eq!(std::fs::read_to_string(&open).unwrap(), r#"{"version":3,"usage":0}"#);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn each_second_is_charged_once_at_the_price_of_its_time_whatever_is_down(
        turns in proptest::collection::vec((10..12 * HOUR, 0..4u64, any::<bool>(), any::<bool>()), 1..12),
    ) {
        let mut cluster = Cluster::with(true, &[(1, WorkerState::Idle)], &[]);
        let (mut expected, mut cost_a_second) = (0, 1);
        for (seconds, next_cost, is_cloud_down, restarts) in turns {
            expected += seconds * std::mem::replace(&mut cost_a_second, next_cost);
            cluster.config = config_with(&format!("pools.w.price = {}", next_cost * 3600));
            cluster.is_cloud_down = is_cloud_down;
            cluster.turn(seconds);
            if restarts {
                cluster.restart();
            }
        }
        cluster.is_cloud_down = false;
        cluster.turn(10);
        prop_assert_eq!(cluster.cost(), (expected + 10 * cost_a_second) as f64);
    }
}
