//! The readers, held to output recorded from real Slurm.

use oneburst_slurm::{
    AccountingLimits, ArrayTasks, Constraint, GpuRequest, Job, JobId, Layout, Memory, Node, NodeState, Owner,
    Partition, Request, Reservation, Resources, Version,
};

const VERSIONS: [&str; 2] = ["24.11.5", "26.05.3"];

fn fixture(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn nodes_show_their_state_hardware_and_use() {
    for version in VERSIONS {
        let nodes = Node::parse_all(&fixture(&format!("nodes-{version}.json"))).unwrap();
        let node = |name: &str| nodes.iter().find(|node| node.name.as_str() == name).unwrap();
        assert_eq!((node("w1").state, &*node("w1").extra), (NodeState::default(), r#"{"vm":42}"#));
        assert!(node("w3").state.drain && !node("w3").faulted_by_slurm());
        assert!(node("bad").state.invalid && node("bad").faulted_by_slurm());
        assert!(node("w5").state.down && node("w7").state.completing && node("ghost-1").state.future);
        assert_eq!(node("gpu-1").shape.gpus, [("a100".parse().ok(), 2)]);
        assert_eq!(node("gpu-1").allocated, Resources { cpus: 1, memory_mib: 10, gpus: 1 });
    }
}

#[test]
fn a_reply_with_errors_is_not_an_empty_list() {
    let error =
        Node::parse_all(r#"{"nodes":[],"errors":[{"error":"Unable to contact slurm controller"}]}"#).unwrap_err();
    assert!(error.to_string().contains("Unable to contact"));
}

#[test]
fn partitions_and_reservations_show_their_limits() {
    for version in VERSIONS {
        let partitions = Partition::parse_all(&fixture(&format!("partitions-{version}.txt"))).unwrap();
        let limits: Vec<_> =
            partitions.iter().map(|it| (&*it.name, it.up, it.max_minutes, it.node_sets.concat())).collect();
        assert_eq!(limits, [("main", true, None, "ALL".into()), ("other", true, Some(10), "ALL".into())]);

        let reservations = Reservation::parse_all(&fixture(&format!("reservations-{version}.json"))).unwrap();
        let kinds: Vec<_> = reservations
            .iter()
            .map(|it| (it.nodes.len(), it.has("MAINT"), it.is_blanket(), it.end - it.start))
            .collect();
        assert_eq!(kinds, [(1, false, false, 3600), (14, true, true, 3600)]);
    }
}

#[test]
fn each_option_of_sbatch_is_read_back() {
    let jobs = Job::parse_rows(Version::OLDEST, &fixture("squeue-24.11.5.txt"), ";").unwrap();
    let job = |id| jobs.iter().find(|job| job.id == JobId(id)).unwrap();
    let plain = || Request {
        partitions: vec!["all".into()],
        max_nodes: Some(1),
        memory: Memory::PerNode(500),
        submitted_from: "controller".into(),
        ..Request::default()
    };
    let (none, per_cpu) = (GpuRequest::default, Memory::PerCpu(500));
    for (id, options, expected) in [
        (1, "", plain()),
        (
            2,
            "-N2-4 -n8 --mem=3G -t 1-2:03:04",
            Request {
                min_nodes: 2,
                max_nodes: Some(4),
                tasks: 8,
                memory: Memory::PerNode(3072),
                minutes: Some(1564),
                ..plain()
            },
        ),
        (
            3,
            "-n4 --mem-per-cpu=1G -p w,g",
            Request {
                partitions: vec!["w".into(), "g".into()],
                tasks: 4,
                memory: Memory::PerCpu(1024),
                max_nodes: job(3).request.max_nodes,
                // Slurm shows the time limit of one of its partitions.
                minutes: Some(60),
                ..plain()
            },
        ),
        (4, "--exclusive --mem=0", Request { exclusive: true, memory: Memory::WholeNode, ..plain() }),
        (5, "--gres=gpu", Request { gpus: GpuRequest { per_node: 1, ..none() }, ..plain() }),
        (
            6,
            "--gpus=h100:3 --cpus-per-gpu=2 --mem-per-gpu=1G",
            Request {
                gpus: GpuRequest { kind: "h100".parse().ok(), per_job: 3, cpus_per_gpu: 2, memory_mib: 1024, ..none() },
                memory: Memory::PerGpu(1024),
                max_nodes: Some(2),
                ..plain()
            },
        ),
        (
            7,
            "--gpus-per-task=1 -n3 -c2",
            Request {
                gpus: GpuRequest { per_task: 1, ..none() },
                tasks: 3,
                cpus_per_task: 2,
                min_cpus_per_node: 2,
                memory: per_cpu,
                max_nodes: Some(2),
                ..plain()
            },
        ),
        (
            8,
            "-C [w*2&g*1] -N3",
            Request {
                constraint: Constraint::parse("[w*2&g*1]"),
                min_nodes: 3,
                max_nodes: Some(3),
                tasks: 3,
                ..plain()
            },
        ),
        (
            12,
            "-L foo:2 -x w-spare-[1-2]",
            Request {
                licences: vec![("foo".into(), 2)],
                excluded_nodes: vec!["w-spare-1".into(), "w-spare-2".into()],
                ..plain()
            },
        ),
        (13, "-O -n20", plain()),
        (
            14,
            "-n3 --hint=nomultithread",
            Request {
                tasks: 3,
                one_thread_per_core: true,
                layout: Layout { threads_per_core: Some(1), ..Layout::default() },
                memory: per_cpu,
                ..plain()
            },
        ),
        (
            17,
            "-t 60 --time-min=20 --prefer=w --tmp=2G -A physics",
            Request {
                minutes: Some(60),
                min_minutes: Some(20),
                preference: Constraint::parse("w"),
                tmp_disk_mib: 2048,
                owner: Owner { account: "physics".into(), ..Owner::default() },
                ..plain()
            },
        ),
        (
            18,
            "--sockets-per-node=2 --cores-per-socket=2 --ntasks-per-socket=2 --ntasks-per-core=1",
            Request {
                layout: Layout {
                    min_sockets: Some(2),
                    min_cores_per_socket: Some(2),
                    tasks_per_socket: Some(2),
                    tasks_per_core: Some(1),
                    ..Layout::default()
                },
                ..plain()
            },
        ),
        (
            19,
            "--core-spec=1",
            Request { exclusive: true, layout: Layout { system_cores: Some(1), ..Layout::default() }, ..plain() },
        ),
    ] {
        assert_eq!(Request { recorded_tasks: None, ..Request::clone(&job(id).request) }, expected, "{options}");
    }
    assert_eq!(job(9).array, Some(ArrayTasks { array: JobId(9), first: 1, count: 34, throttle: Some(5) }));
    assert_eq!((job(10).priority, job(11).dependency.as_deref()), (0, Some("afterok:1(unfulfilled)")));
    assert_eq!([job(1).leader, job(15).leader, job(16).leader], [None, Some(JobId(15)), Some(JobId(15))]);
}

#[test]
fn a_change_names_the_number_of_tasks_only_where_slurm_would_make_it_another() {
    let old = Job::parse_rows(Version::OLDEST, &fixture("squeue-24.11.5.txt"), ";").unwrap().remove(0);
    let new = Job::parse_rows(Version::new(26, 5), &fixture("squeue-26.05.5.txt"), ";").unwrap().remove(0);
    for (job, min_nodes, expected) in [(&old, 1, None), (&old, 2, Some(1)), (&new, 2, None)] {
        let request = Request { min_nodes, tasks_per_node: Some(1), ..Request::clone(&job.request) };
        assert_eq!(Job { request: request.into(), ..job.clone() }.handle().tasks_to_keep, expected);
    }
}

#[test]
fn on_26_05_only_a_job_that_asks_for_its_nodes_alone_is_exclusive() {
    let jobs = Job::parse_rows(Version::new(26, 5), &fixture("squeue-26.05.5.txt"), ";").unwrap();
    let read: Vec<_> = jobs.iter().map(|job| (job.request.exclusive, job.request.any_licence)).collect();
    // Submitted with no option, with `--exclusive`, with `-L 'a|b'` and with `-L a,b`.
    assert_eq!(read, [(false, false), (true, false), (false, true), (false, false)]);
}

/// Recorded with `GrpTRES=cpu=10` on the account `users`, `MaxJobs=3` on its one user, and `MaxTRESPU=cpu=6` and
/// `MaxWall=60` on the QOS `normal`.
#[test]
fn accounting_limits_hold_for_those_below_their_association_or_in_their_qos() {
    let limits = AccountingLimits::parse(&fixture("assoc-mgr-24.11.5.txt"));
    let holding = |uid, account: &str, qos: &str| -> Vec<String> {
        let owner = Owner { uid, account: account.into(), qos: qos.into() };
        limits.of_job(&owner, qos, &Partition::default()).iter().map(|limit| limit.in_words()).collect()
    };
    let all = [
        "MaxWallPJ=60 of QOS normal",
        "MaxTRESPU=cpu=6 of QOS normal",
        "MaxJobs=3 of its user in account users",
        "GrpTRES=cpu=10 of account users",
    ];
    assert_eq!(holding(1000, "users", "normal"), all);
    assert_eq!(holding(0, "root", "normal"), all[..2]);
    assert_eq!(holding(0, "root", "other"), all[..0]);
    assert_eq!(limits.lineage("users").collect::<Vec<_>>(), ["users", "root"]);
}

#[test]
fn the_feature_that_keeps_a_job_off_gpus_is_no_part_of_its_own_constraint() {
    let row = fixture("squeue-24.11.5.txt").lines().next().unwrap().to_owned();
    for (shown, own) in [("oneburst_nogpu", Some("")), ("(a|b)&oneburst_nogpu", Some("(a|b)")), ("a", None)] {
        let row = row.replace(";OK;(null);", &format!(";OK;{shown};"));
        let request = Job::parse_rows(Version::OLDEST, &row, ";").unwrap().remove(0).request;
        assert_eq!(request.own_constraint.as_deref(), own);
        assert_eq!(request.constraint, Constraint::parse(own.unwrap_or(shown)));
    }
}

#[test]
fn only_a_running_batch_job_has_a_host_for_its_script() {
    let waiting = fixture("squeue-24.11.5.txt").lines().next().unwrap().to_owned();
    let running = |batch: &str| waiting.replace("PENDING", "RUNNING").replace(";1;n/a;", batch);
    let rows = [waiting.clone(), running(";2;w1;"), running(";0;w1;")];
    let hosts = rows.map(|row| Job::parse_rows(Version::OLDEST, &row, ";").unwrap().remove(0).script_host);
    assert_eq!(hosts, [None, Some("w1".to_owned()), None]);
}

#[test]
fn billing_weights_are_for_one_cpu_and_one_mib() {
    let partition = Partition { billing: "CPU=2.0,Mem=0.5G,GRES/gpu=8".into(), ..Partition::default() };
    let weights = [("cpu", 2.0), ("mem", 0.5 / 1024.0), ("gres/gpu", 8.0)];
    assert_eq!(partition.billing_weights(), weights.map(|(tres, weight)| (tres.to_owned(), weight)));
}
