//! No VM boots for a job that Slurm would not start on it, and `why` names the cause.

use std::sync::Arc;
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::cloud::{Allowance, Cloud, Offer};
use oneburst_model::{NodeTag, PoolName, Time, VmId};
use oneburst_planner::{Action, Memory, Plan, Queue, Snapshot, plan};
use oneburst_simulation::cloud::SERVICE;
use oneburst_simulation::slurm;
use oneburst_slurm::{
    AccountingLimits, ArrayTasks, Job, JobHandle, JobId, JobState, Owner, Partition, QosOptions, Request,
};

use crate::cluster::{START, config};
use crate::readings::{clocks, listing, partition_of_all, shape, shapes};

/// The account `physics` is below `science`. `{science}`, `{user}`, `{normal}` and `{part}` stand for limits.
const RECORDS: &str = "ClusterName=one Account=science UserName= Partition=\n Lineage=/science/ {science}\n\
                       ClusterName=one Account=physics UserName= Partition=\n Lineage=/science/physics/\n\
                       ClusterName=one Account=physics UserName=ada(1000) Partition=\n {user}\n\
                       QOS=normal(1)\n ada(1000)\n {normal}\nQOS=part(2)\n ada(1000)\n {part}\n";

/// A cluster in which nothing happens but what a test does. Its VMs have four CPUs, and 8 GiB.
struct Cluster {
    config: Config,
    now: Time,
    memory: Memory,
    vms: Vec<(VmId, PoolName)>,
    vms_made: u32,
    queue: Queue,
}

impl Cluster {
    fn new(cluster_file: &str) -> Self {
        let mut queue = Queue { partitions: partition_of_all(), ..Queue::default() };
        queue.partitions[0].qos = Some("part".into());
        queue.scheduling.enforces_associations = true;
        queue.scheduling.enforces_limits = true;
        Self {
            config: config(cluster_file),
            now: START,
            memory: Memory::default(),
            vms: Vec::new(),
            vms_made: 1,
            queue,
        }
    }

    /// Each limit is given with its holder's name in [`RECORDS`], and as scontrol prints it.
    fn limited(limits: &[(&str, &str)]) -> Self {
        let fill = |text: String, (holder, limit): &(&str, &str)| text.replace(&format!("{{{holder}}}"), limit);
        let mut cluster = Self::new("pools.a = { max = 9, idle_timeout = '10s' }");
        cluster.queue.accounting_limits = AccountingLimits::parse(&limits.iter().fold(RECORDS.to_owned(), fill));
        cluster
    }

    fn submit(&mut self, request: Request) -> &mut Job {
        let owner = Owner { uid: 1000, account: "physics".into(), qos: "normal".into() };
        let request = Arc::new(Request { partitions: vec!["all".into()], owner, ..request });
        let jobs = &mut self.queue.jobs;
        jobs.push(Job { id: JobId(jobs.len() as u32 + 1), priority: 1, request, ..Job::default() });
        jobs.last_mut().unwrap()
    }

    /// An array of six tasks, each of which needs a node of its own for ten minutes.
    fn submit_six_tasks(&mut self) {
        let job = self.submit(Request { exclusive: true, minutes: Some(10), ..Request::default() });
        job.array = Some(ArrayTasks { array: job.id, first: 1, count: 6, throttle: None });
    }

    fn boot(&mut self, pool: &str) -> NodeTag {
        self.vms_made += 1;
        let tag = NodeTag { service: SERVICE, vm: VmId(self.vms_made), pool: pool.parse().unwrap() };
        self.vms.push((tag.vm, tag.pool.clone()));
        tag
    }

    fn join(&mut self, tag: &NodeTag) {
        let shape = shape(&self.config, &tag.pool);
        self.queue.nodes.push(slurm::node(&format!("n{}", tag.vm), tag.to_string(), shape, self.now.secs()));
    }

    fn snapshot_after(&mut self, seconds: u64) -> Snapshot {
        self.now = self.now + Duration::from_secs(seconds);
        let now = clocks(self.now);
        Snapshot {
            cloud: Some(listing(&self.config, &self.vms, now)),
            pools: Some(self.config.pools.keys().cloned().collect()),
            queue: Some(Queue { read_at: now.steady, ..self.queue.clone() }),
            shapes: shapes(&self.config),
            ..Snapshot::default()
        }
    }

    fn plan_of(&mut self, snapshot: &Snapshot) -> Plan {
        let plan = plan(snapshot, &self.config, &self.memory, clocks(self.now));
        self.memory = plan.memory.clone();
        plan
    }

    fn plan_after(&mut self, seconds: u64) -> Plan {
        let snapshot = self.snapshot_after(seconds);
        self.plan_of(&snapshot)
    }

    fn wanted(&mut self) -> u32 {
        self.plan_after(0).summary.unwrap().pools.iter().map(|pool| pool.wanted).sum()
    }

    fn why(&mut self, job: u32) -> String {
        self.plan_after(0).explanations.of(JobId(job)).unwrap().to_owned()
    }
}

#[test]
fn each_limit_lets_just_the_tasks_boot_that_slurm_will_start() {
    for (limits, expected) in [
        (&[][..], 6),
        (&[("normal", "MaxJobsPU=2(0)")], 2),
        (&[("normal", "MaxJobsPU=3(2)")], 1),
        (&[("normal", "MaxJobsPA=3(0)")], 3),
        (&[("user", "MaxJobs=1(0)")], 1),
        (&[("science", "GrpJobs=5(1)")], 4),
        (&[("science", "GrpTRES=cpu=13(0),mem=N(0)")], 3),
        (&[("part", "MaxTRESPU=node=2(0)")], 2),
        (&[("part", "GrpTRES=billing=8(0)")], 2),
        (&[("user", "GrpTRESRunMins=cpu=200(40)")], 4),
        (&[("user", "GrpTRESMins=cpu=100(99)")], 6),
        (&[("user", "GrpTRESMins=cpu=100(100)")], 0),
        (&[("science", "GrpWall=60(61.50)")], 0),
        (&[("user", "MaxWallPJ=5")], 0),
        (&[("user", "MaxTRESPN=cpu=2")], 0),
        (&[("normal", "MaxTRESMinsPJ=cpu=39")], 0),
        (&[("normal", "MinTRESPJ=cpu=4")], 6),
        (&[("normal", "MinTRESPJ=gres/gpu=1")], 0),
        // A QOS replaces the same limit of the association, and the partition's QOS that of the job's.
        (&[("user", "MaxJobs=1(0)"), ("normal", "MaxJobsPU=4(0)")], 4),
        (&[("normal", "MaxJobsPU=1(0)"), ("part", "MaxJobsPU=5(0)")], 5),
        (&[("normal", "GrpJobs=2(0)"), ("part", "MaxJobsPU=5(0)")], 2),
    ] {
        let mut cluster = Cluster::limited(limits);
        cluster.submit_six_tasks();
        assert_eq!(cluster.wanted(), expected, "{limits:?}");
    }
}

#[test]
fn the_options_of_a_qos_and_safe_limits_change_what_a_limit_allows() {
    let wanted = |limits: &[(&str, &str)], options: &str, is_safe: bool| {
        let mut cluster = Cluster::limited(limits);
        cluster.queue.accounting_limits.qos_options = QosOptions::parse_all(options);
        cluster.queue.scheduling.starts_only_safe_jobs = is_safe;
        cluster.submit_six_tasks();
        cluster.wanted()
    };
    assert_eq!(
        wanted(&[("normal", "MaxJobsPU=1(0)"), ("part", "MaxJobsPU=5(0)")], "normal|OverPartQOS|1.0|", false),
        1
    );
    assert_eq!(wanted(&[("user", "GrpTRES=cpu=8(0)")], "normal||1.0|2.000000", false), 4);
    assert_eq!(wanted(&[("user", "GrpTRESRunMins=cpu=160(0)")], "normal|UsageFactorSafe|2.0|", false), 2);
    assert_eq!(wanted(&[("user", "GrpTRESMins=cpu=200(40) GrpTRESRunMins=cpu=N(40)")], "", true), 3);
}

#[test]
fn a_limit_holds_whether_or_not_a_node_exists_and_ends_as_soon_as_it_is_raised() {
    let mut cluster = Cluster::limited(&[("user", "MaxTRESPJ=node=3")]);
    cluster.submit(Request { min_nodes: 5, ..Request::default() });
    assert_eq!(cluster.wanted(), 0);
    let tag = cluster.boot("a");
    cluster.join(&tag);
    assert_eq!(cluster.wanted(), 0);
    assert_eq!(
        cluster.why(1),
        "Cannot start, and boots nothing: it is outside the limit MaxTRESPJ=node=3 of its user in account physics."
    );
    cluster.queue.jobs[0].reason = "AssocMaxNodePerJobLimit".into();
    cluster.queue.accounting_limits = AccountingLimits::default();
    assert_eq!(cluster.wanted(), 4);
}

#[test]
fn a_job_with_no_time_limit_is_outside_any_limit_on_cpu_minutes_but_not_one_on_time() {
    for (limit, expected) in [("GrpTRESRunMins=cpu=9000(0)", 0), ("MaxWallPJ=5", 1)] {
        let mut cluster = Cluster::limited(&[("user", limit)]);
        cluster.submit(Request::default());
        assert_eq!(cluster.wanted(), expected, "{limit}");
    }
}

#[test]
fn a_limit_on_nodes_counts_a_shared_node_once() {
    let mut cluster = Cluster::limited(&[("normal", "MaxTRESPU=node=1(1)")]);
    let tag = cluster.boot("a");
    cluster.join(&tag);
    cluster.queue.nodes[0].allocated.cpus = 1;
    let running = cluster.submit(Request::default());
    running.state = JobState::Running;
    running.nodes = vec![format!("n{}", tag.vm)];
    for _ in 0..4 {
        cluster.submit(Request::default());
    }
    assert!(cluster.why(4).starts_with("There are free nodes"));
    assert_eq!(
        cluster.why(5),
        "Waits for its limit, and boots nothing: other jobs leave too little of MaxTRESPU=node=1 of QOS normal."
    );
}

#[test]
fn the_next_job_waits_for_the_node_of_one_that_is_in_its_epilog() {
    let mut cluster = Cluster::limited(&[("user", "MaxJobs=1(0)")]);
    let now = cluster.now.secs();
    let ended = cluster.submit(Request::default());
    ended.state = JobState::Passing;
    ended.ends = Some(now);
    cluster.submit(Request::default());
    assert_eq!(cluster.wanted(), 0);
    cluster.plan_after(60);
    assert_eq!(cluster.wanted(), 1, "a job that never completes holds no other back");
}

#[test]
fn each_rule_of_access_keeps_a_job_from_booting_vms() {
    for (rule, refusal) in [
        ("AllowAccounts=science", None),
        ("AllowAccounts=biology", Some("does not admit its account")),
        ("DenyAccounts=biology,science", Some("does not admit its account")),
        ("AllowQos=normal,high", None),
        ("AllowQos=high", Some("does not admit its QOS")),
        ("DenyQos=normal", Some("does not admit its QOS")),
        ("AllowGroups=staff", None),
        ("AllowGroups=admins", Some("is for other groups than its user's")),
        ("AllocNodes=login[1-2]", None),
        ("AllocNodes=head", Some("takes no jobs from the host where it was submitted")),
        ("RootOnly=YES", Some("is only for root")),
        ("DisableRootJobs=YES", None),
        ("ReqResv=YES", Some("takes only jobs in a reservation")),
    ] {
        let mut cluster = Cluster::limited(&[]);
        let line = format!("PartitionName=all {rule} State=UP NodeSets=ALL MaxTime=UNLIMITED MinNodes=0 MaxNodes=9");
        cluster.queue.partitions = Partition::parse_all(&line).unwrap();
        cluster.queue.groups.insert(1000, vec!["staff".into()]);
        cluster.submit(Request { submitted_from: "login2".into(), ..Request::default() });
        assert_eq!(cluster.wanted(), u32::from(refusal.is_none()), "{rule}");
        if let Some(refusal) = refusal {
            assert_eq!(cluster.why(1), format!("Cannot start, and boots nothing: partition all {refusal}."));
        }
    }
}

/// Gives the cluster every VM that it asks for, and takes away those that it drains. Returns how many it has got.
fn run_without_starting_jobs(cluster: &mut Cluster, hours: u64, features: &[String]) -> u32 {
    let before = cluster.vms_made;
    let mut booting: Vec<NodeTag> = Vec::new();
    for _ in 0..hours * 720 {
        let plan = cluster.plan_after(5);
        for tag in std::mem::take(&mut booting) {
            cluster.join(&tag);
            cluster.queue.nodes.last_mut().unwrap().features = features.to_vec();
        }
        for step in plan.steps {
            match step.action {
                Action::Grow { from, to, .. } => booting.extend((from..to).map(|_| cluster.boot("a"))),
                Action::Drain { node, mark } => {
                    let node = cluster.queue.nodes.iter_mut().find(|it| it.name == node).unwrap();
                    node.state.drain = true;
                    node.reason = mark.reason().to_owned();
                }
                Action::Terminate { vm, .. } => {
                    cluster.vms.retain(|(id, _)| *id != vm);
                    cluster.queue.nodes.retain(|node| node.tag().unwrap().vm != vm);
                }
                _ => {}
            }
        }
    }
    cluster.vms_made - before
}

#[test]
fn a_job_that_slurm_never_starts_gets_vms_three_times_and_again_only_after_a_release() {
    let mut cluster = Cluster::limited(&[]);
    cluster.submit(Request::default()).reason = "Resources".into();
    assert_eq!(run_without_starting_jobs(&mut cluster, 4, &[]), 3 * 4);
    assert!(cluster.why(1).starts_with("It has had VMs 3 times, and Slurm has not started it (Resources)"));
    assert!(cluster.plan_after(0).problems.iter().any(|problem| problem.text.contains("job 1 is set aside")));
    assert_eq!(cluster.vms, []);

    cluster.queue.jobs[0].eligible = Some(cluster.now.secs());
    assert_eq!(cluster.wanted(), 1);
}

#[test]
fn a_job_that_never_fits_the_vms_that_come_for_it_does_not_get_them_for_ever() {
    let mut cluster = Cluster::limited(&[]);
    cluster.submit(Request { constraint: oneburst_slurm::Constraint::parse("a"), ..Request::default() });
    let booted = run_without_starting_jobs(&mut cluster, 1, &["other".to_owned()]);
    assert!((3..=9).contains(&booted), "{booted}");
    assert!(cluster.why(1).starts_with("It has had VMs 3 times"));
    assert_eq!(cluster.vms, []);
}

#[test]
fn a_job_is_let_onto_gpu_vms_only_if_no_other_pool_can_run_it() {
    let mut cluster = Cluster::new("pools.a = { max = 1 }\npools.g = { max = 2, gpus = 1 }");
    let tag = cluster.boot("g");
    cluster.join(&tag);
    let kept_off = |min_nodes| Request { min_nodes, own_constraint: Some(String::new()), ..Request::default() };
    for min_nodes in [1, 2, 9] {
        cluster.submit(kept_off(min_nodes));
    }
    let plan = cluster.plan_after(0);
    let changes: Vec<_> =
        plan.steps.iter().map(|step| step.what.as_str()).filter(|what| what.contains("job")).collect();
    assert_eq!(changes, ["let job 2 run on VMs with GPUs"]);
    assert!(plan.explanations.of(JobId(1)).unwrap().starts_with("Needs 1 new VM of pool a"));
}

#[test]
fn a_job_whose_dependency_has_failed_is_told_that_it_cannot_start() {
    let mut cluster = Cluster::limited(&[]);
    for (dependency, beginning) in [
        ("afterok:7(failed)", "Cannot start"),
        ("afterok:7(unfulfilled),afterok:8(failed)", "Cannot start"),
        ("afterok:7(failed)?afterok:8(failed)", "Cannot start"),
        ("afterok:7(failed)?afterok:8(unfulfilled)", "Waits for other jobs"),
    ] {
        cluster.queue.jobs.clear();
        cluster.submit(Request::default()).dependency = Some(dependency.into());
        assert!(cluster.why(1).starts_with(beginning), "{dependency}");
    }
}

#[test]
fn a_job_that_lacks_only_a_drained_node_is_told_so() {
    let mut cluster = Cluster::new("pools.a = { max = 1 }");
    let tag = cluster.boot("a");
    cluster.join(&tag);
    cluster.queue.nodes[0].state.drain = true;
    cluster.queue.nodes[0].reason = "a bad disk".into();
    cluster.submit(Request::default());
    assert!(cluster.why(1).ends_with("without the 1 VM that an administrator has drained."));
}

#[test]
fn no_change_to_a_waiting_job_alters_its_number_of_tasks() {
    let mut cluster = Cluster::limited(&[]);
    let now = cluster.now.secs();
    for (is_held, tasks) in [(false, 3), (false, 4), (true, 3), (true, 4)] {
        let two_nodes = Request { min_nodes: 2, tasks_per_node: Some(2), ..Request::default() };
        let job = cluster.submit(Request { tasks, recorded_tasks: Some(tasks), ..two_nodes });
        job.restarts = 1;
        job.submitted = now;
        job.eligible = Some(now + 121);
        if is_held {
            job.priority = 0;
            job.reason = "launch failed requeued held".into();
        }
    }
    let steps = cluster.plan_after(1).steps.into_iter().map(|step| step.action);
    let changes: Vec<_> = steps.filter(|it| matches!(it, Action::Hasten { .. } | Action::Release { .. })).collect();
    assert_eq!(
        changes,
        [
            Action::Hasten { job: JobHandle { tasks_to_keep: Some(3), .."1".into() } },
            Action::Hasten { job: "2".into() },
            Action::Release { job: "4".into() }
        ]
    );
}

#[test]
fn a_quota_is_named_in_place_of_an_outage_that_has_ended() {
    let mut cluster = Cluster::new("pools.a = { max = 9 }\n[clouds.home]");
    let outage = serde_json::json!({ "rounds": 5, "at": START, "retry_at": START + Duration::from_secs(600), "cause": "oned is down" });
    let stored = serde_json::json!({ "pools": { "a@home": { "failure": outage } } });
    cluster.memory = Memory::from_stored(serde_json::from_value(stored).unwrap(), clocks(START));
    cluster.submit(Request::default());
    assert!(cluster.why(1).contains("oned is down"));
    for seconds in [1, 600] {
        let mut snapshot = cluster.snapshot_after(seconds);
        let offer = Offer {
            allowance: Some(Allowance { vms: 0, cause: "its quota is used up".into(), shared_with: Vec::new() }),
            changed_after: None,
        };
        let home = Cloud { error: None, offers: [("a".parse().unwrap(), offer)].into() };
        snapshot.cloud.as_mut().unwrap().clouds.insert("home".parse().unwrap(), home);
        let plan = cluster.plan_of(&snapshot);
        let why = plan.explanations.of(JobId(1)).unwrap();
        assert!(why.ends_with("can have no more VMs, because its quota is used up."), "{why}");
    }
}
