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
    };
    assert_eq!(*task, expected);
    let expected: [(_, &[u32]); 3] =
        [("it has other columns tha", &[6]), ("it is a step of a job", &[3]), ("it never started", &[5])];
    assert_eq!(skipped(&trace), expected);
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
    for text in [SWF, SACCT].repeat(2000) {
        let (header, rows) = text.split_once('\n').unwrap();
        let mut rows = rows.to_owned();
        let at = random.usize(1..rows.len() - 1);
        rows.insert_str(at, random.choice(noise).unwrap());
        if let Ok(trace) = Trace::read(format!("{header}\n{rows}").as_bytes(), &Zone::default()) {
            let named: usize = trace.skipped.iter().map(|it| it.lines.len()).sum();
            assert_eq!(trace.jobs.len() + named, 5, "{rows}");
        }
    }
}
