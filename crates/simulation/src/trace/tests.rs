use super::*;

const SWF: &str = "; UnixStartTime: 1000000000\n\
                   2 50 -1 20.00 -1 -1 -1 8 600 2048 1 1 1 -1 -1 -1 -1 -1 extra\n\
                   1 1000000010 -1 30 4 -1 -1 -1 -1 -1\n\
                   3 60 -1 -1 4 -1 -1 -1 -1 -1\n\
                   4 70 -1 5 -1\n\
                   totals\n";
const SACCT: &str = "JobID|JobName|Partition|Submit|Eligible|Start|Elapsed|Timelimit|NNodes|NCPUS|AllocTRES\n\
                     7_1|a|gpu|2026-03-01T10:00:00|2026-03-01T10:00:05|1772355610|1-00:00:01|UNLIMITED|2|2K|mem=1.50G,gres/gpu=4\n\
                     7_1.batch|batch||2026-03-01T10:00:00|2026-03-01T10:00:00|2026-03-01T10:00:00|00:01||1|1|\n\
                     8|b|all|2026-03-01T09:00:00|Unknown|2026-03-01T09:00:00|00:02:00|00:01:00|1|1|\n\
                     9|c|all|2026-03-01T10:00:00|Unknown|None|00:00:00|00:01:00|1|1|\n\
                     10|x|y|all|2026-03-01T10:00:00|Unknown|None|00:00:00|00:01:00|1|1|\n";

const RECORD: &str = "JobId=8 UserId=ada(1000) GroupId=ada(1000) Name=wrap JobState=COMPLETED Partition=all TimeLimit=5 \
    StartTime=2026-03-01T10:01:00 EndTime=2026-03-01T10:02:30 NodeList=big-[3-4] NodeCnt=2 ProcCnt=4 WorkDir=/home/ada \
    ReservationName= Tres=cpu=2,mem=1000M,node=2,billing=2 Account= QOS= WcKey= Cluster=unknown \
    SubmitTime=2026-03-01T10:00:00 EligibleTime=2026-03-01T10:00:05 ArrayJobId=7 ArrayTaskId=1 DerivedExitCode=0:0 \
    ExitCode=0:0 \n";

fn job_log() -> String {
    let odd = RECORD.replace("wrap", "a|b ProcCnt=64 Tres=gres/gpu=8").replace("/home/ada", "/my dir NodeCnt=9");
    let cancelled = RECORD.replace("big-[3-4] NodeCnt=2", "(null) NodeCnt=0");
    [RECORD, &odd, &cancelled, &RECORD.replace("wrap", "two\nlines")].concat()
}

fn read(text: &str) -> Trace {
    Trace::read(text.as_bytes(), &"Europe/Berlin".parse().unwrap()).unwrap()
}

fn skipped(trace: &Trace) -> Vec<(&str, &[u32])> {
    trace.skipped.iter().map(|it| (&it.cause[..it.cause.len().min(24)], it.lines.as_slice())).collect()
}

#[test]
fn a_workload_log_has_unknown_fields_extra_columns_and_absolute_times() {
    let trace = read(SWF);
    let job = |line, at, seconds, cpus| TraceJob {
        line,
        arrives: Time::from_secs(at),
        run_time: Duration::from_secs(seconds),
        cpus,
        ..TraceJob::default()
    };
    let limited = TraceJob { limit: Some(Duration::from_secs(600)), memory_mib: 16, ..job(2, 1_000_000_050, 20, 8) };
    assert_eq!(trace.jobs, [job(3, 1_000_000_010, 30, 4), limited]);
    let expected: [(_, &[u32]); 3] =
        [("it is no row of numbers", &[6]), ("its CPUs are unknown", &[5]), ("its run time is unknown", &[4])];
    assert_eq!(skipped(&trace), expected);
}

#[test]
fn saccts_jobs_are_read_and_its_other_rows_are_named() {
    let trace = read(SACCT);
    let [overdue, task] = &trace.jobs[..] else { panic!("{trace:?}") };
    assert_eq!((overdue.arrives.to_string().as_str(), overdue.limit), ("2026-03-01T08:00:00Z", Some(overdue.run_time)));
    let expected = TraceJob {
        line: 2,
        arrives: Time::from_secs(1_772_355_605),
        run_time: Duration::from_secs(86_401),
        limit: None,
        cpus: 2048,
        nodes: Some(2),
        memory_mib: 1536,
        gpus: 4,
        array: Some(7),
        partition: "gpu".to_owned(),
        node_list: String::new(),
    };
    assert_eq!(*task, expected);
    let expected: [(_, &[u32]); 2] = [("it is a step of a job", &[3]), ("it never started", &[5, 6])];
    assert_eq!((skipped(&trace), trace.jobs_lost()), (expected.to_vec(), 0));
}

#[test]
fn a_bar_in_a_name_or_a_constraint_moves_no_column() {
    let mut random = fastrand::Rng::with_seed(1);
    let texts = ["", "plain", "#1", "a|b", "intel|amd|", "|", "[rack1|rack2]&fast", "cat x | wc -l || true"];
    for _ in 0..2000 {
        let mut columns = vec![
            ("JobID", "7"),
            ("Submit", "2026-03-01T10:00:00"),
            ("Elapsed", "00:02:00"),
            ("NCPUS", "4"),
            ("AllocTRES", "mem=2G,node=1"),
        ];
        let plain = columns.clone();
        columns.extend(["JobName", "Constraints", "SubmitLine"].map(|name| (name, random.choice(texts).unwrap())));
        random.shuffle(&mut columns);
        let [jobs, expected] = [&columns, &plain].map(|columns| {
            let (names, cells): (Vec<_>, Vec<_>) = columns.iter().copied().unzip();
            read(&format!("{}\n{}\n", names.join("|"), cells.join("|"))).jobs
        });
        assert!(jobs == expected && jobs.len() == 1, "{columns:?}");
    }
    let trace = read("JobName|Partition|Constraints|Submit|ElapsedRaw|NCPUS\nx|gpu|a|b|1772355610|9|1\n");
    assert_eq!(trace.jobs[0].partition, "gpu");
}

#[test]
fn a_skipped_row_of_saccts_has_its_true_cause() {
    for (row, cause) in [
        ("x|2|4|y|1772355610|1772355610|9|cpu=4", "a `|` in its text leaves it unclear"),
        ("x|4|y|1772355610", "it has fewer columns"),
        ("x|4|y|Ystday 10:00|Ystday 10:01|9|cpu=4", "its submit time is neither"),
        ("x|4|y|1772355610|1772355610|0|", "it never started"),
    ] {
        let trace = read(&format!("JobName|NCPUS|Comment|Submit|Start|ElapsedRaw|AllocTRES\n{row}\n"));
        assert!(trace.skipped[0].cause.starts_with(cause), "{row}: {trace:?}");
    }
}

#[test]
fn gpus_are_counted_once_with_or_without_their_types() {
    let lists = ["gres/gpu:a100=1", "gres/gpu:a100=1,gres/gpu:h100=2", "gres/gpu:a100=2,gres/gpu=2", "gres/gpumem=4G"];
    assert_eq!(lists.map(tres::gpus), [Some(1), Some(3), Some(2), None]);
}

#[test]
fn the_job_log_is_read_whatever_a_job_and_its_folder_are_called() {
    let mut trace = read(&job_log());
    let [plain, odd] = &trace.jobs[..] else { panic!("{trace:?}") };
    let expected = TraceJob {
        line: 1,
        arrives: Time::from_secs(1_772_359_205),
        run_time: Duration::from_secs(90),
        limit: Some(Duration::from_secs(300)),
        cpus: 4,
        nodes: Some(2),
        memory_mib: 1000,
        gpus: 0,
        array: Some(7),
        partition: "all".to_owned(),
        node_list: "big-[3-4]".to_owned(),
    };
    assert_eq!((plain, odd), (&expected, &TraceJob { line: 2, ..expected.clone() }));
    let expected: [(_, &[u32]); 2] = [("it is no whole record, a", &[4, 5]), ("it never started", &[3])];
    assert_eq!(skipped(&trace), expected);

    let config = |file: &str| oneburst_cluster::ClusterFile::parse(file).unwrap().config;
    assert_eq!(trace.assume_gpus(&config("pools.big.max = 2\npools.big_gpu = { max = 2, gpus = 4 }")), 0);
    assert_eq!((trace.assume_gpus(&config("pools.big = { max = 2, gpus = 4 }")), trace.jobs[0].gpus), (2, 2));
}

#[test]
fn a_history_as_an_editor_leaves_it_gives_the_same_jobs() {
    for text in [SWF, SACCT] {
        let edited =
            format!("\u{feff}{}\r\n", text.replace('\n', " \r\n").replace('|', " | ").replace("NCPUS", "ncpus"));
        assert_eq!(read(&edited).jobs, read(text).jobs);
    }
}

#[test]
fn a_listing_without_its_header_and_a_file_of_no_lines_are_refused() {
    let refusal = |text: &str| Trace::read(text.as_bytes(), &Zone::default()).unwrap_err().to_string();
    assert!(refusal(SACCT.split_once('\n').unwrap().1).contains("no column for the submit time"));
    assert!(refusal(&"1 ".repeat(1 << 20)).starts_with("line 1 is longer than"));
}

#[test]
fn whatever_a_row_holds_it_is_either_a_job_or_named() {
    let mut random = fastrand::Rng::with_seed(1);
    let noise = ["-1", "NaN", "inf", "1e300", "99999999999999999999", "é", "", "|", ".", "_", ":", "-", "K", " "];
    let job_log = RECORD.to_owned() + &job_log();
    for text in [SWF, SACCT, &job_log].repeat(2000) {
        let (header, rows) = text.split_once('\n').unwrap();
        let mut rows = rows.to_owned();
        let at = random.usize(1..rows.len() - 1);
        rows.insert_str(at, random.choice(noise).unwrap());
        if let Ok(trace) = Trace::read(format!("{header}\n{rows}").as_bytes(), &Zone::default()) {
            let named: usize = trace.skipped.iter().map(|it| it.lines.len()).sum();
            assert_eq!(trace.jobs.len() + named, 5 + usize::from(text == job_log), "{rows}");
        }
    }
}
