//! The parsers, on generated input.

use oneburst_slurm::{
    AccountingLimits, ConfLine, Constraint, Job, NodeName, Owner, Partition, Shape, Version, hostlist,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const ROWS: &str = include_str!("fixtures/squeue-24.11.5.txt");

#[test]
fn a_list_past_the_limit_is_refused_before_it_is_built() {
    for list in ["n[0-99999999999]", "n[1-300][1-300]", "a[1-40000],b[1-40000]"] {
        assert!(hostlist::expand(list).unwrap_err().to_string().contains("too many names"), "{list}");
    }
    assert_eq!(Constraint::parse(&"(".repeat(100_000)), None);
    assert_eq!(Constraint::parse(&("a&b|".repeat(100_000) + "c")), None);
}

#[test]
fn a_name_is_never_more_than_one_node() {
    for name in ["ALL", "all", "a,b", "n[1-2]", "a b", "a\nb", "-x", ""] {
        assert!(name.parse::<NodeName>().is_err(), "{name}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_range_expands_to_its_padded_numbers(stem in "[a-z-]{1,9}", first in 0..120_u32, more in 0..30_u32, width in 1..5_usize) {
        let last = first + more;
        let mut expected: Vec<_> = (first..=last).chain([7]).map(|n| format!("{stem}{n:0width$}x")).collect();
        expected.push("other".into());
        prop_assert_eq!(hostlist::expand(&format!("{stem}[{first:0width$}-{last},{:0width$}]x,other", 7)).unwrap(), expected);
    }

    #[test]
    fn no_text_expands_to_a_name_with_a_bracket(list in r"[a0-9,\[\]-]{0,14}") {
        let names = hostlist::expand(&list).unwrap_or_default();
        prop_assert!(names.len() <= 65_536 && names.iter().all(|name| !name.contains(['[', ']', ','])));
    }

    #[test]
    fn a_constraint_is_read_from_left_to_right(terms in prop::collection::vec((any::<bool>(), 0..4_usize), 1..9), has in any::<[bool; 4]>()) {
        let features: Vec<_> = (0..4).filter(|index| has[*index]).map(|index| format!("f{index}")).collect();
        let text: String = terms.iter().map(|(or, index)| format!("{}f{index}", if *or { '|' } else { '&' })).collect();
        let truth = terms[1..].iter().fold(has[terms[0].1], |left, (or, index)| if *or { left || has[*index] } else { left && has[*index] });
        prop_assert_eq!(Constraint::parse(&text[1..]).unwrap().allows(&features), truth);
    }

    #[test]
    fn rows_that_are_cut_short_are_refused_and_not_half_read(length in 0..ROWS.len()) {
        let rows = &ROWS[..length];
        let is_whole = rows.is_empty() || rows.ends_with('\n') || ROWS[length..].starts_with('\n');
        prop_assert_eq!(Job::parse_rows(Version::OLDEST, rows, ";").ok().map(|jobs| jobs.len()), is_whole.then(|| rows.lines().count()));
    }

    #[test]
    fn odd_text_in_one_column_spoils_no_other_job(column in 1..50_usize, text in "[^;]{0,20}|[0-9:%,=*/-]{0,24}") {
        let (first, rest) = ROWS.split_once('\n').unwrap();
        let mut columns: Vec<_> = first.split(';').collect();
        columns[column] = &text;
        match Job::parse_rows(Version::OLDEST, &format!("{}\n{rest}", columns.join(";")), ";") {
            Ok(jobs) => prop_assert_eq!(&jobs[1..], Job::parse_rows(Version::OLDEST, rest, ";").unwrap()),
            // A job whose nodes cannot be read must not pass for one that has none.
            Err(_) => prop_assert_eq!(column, 6),
        }
    }

    #[test]
    fn a_partitions_limits_are_read_or_its_line_is_refused(days in 0..400_u64, nodes in 0..9999_u32, length in 1..200_usize) {
        let line = include_str!("fixtures/partitions-24.11.5.txt").lines().next().unwrap();
        let limits = format!("MaxNodes={nodes} MaxTime={days}-01:02:00 MinNodes={nodes}");
        let line = line.replace("MaxNodes=UNLIMITED MaxTime=UNLIMITED MinNodes=0", &limits);
        let read = Partition::parse_all(&line).unwrap().remove(0);
        prop_assert_eq!((read.min_nodes, read.max_nodes, read.max_minutes), (nodes, Some(nodes), Some(days * 1440 + 62)));
        prop_assert!(Partition::parse_all(&line[..length]).is_err());
    }

    #[test]
    fn an_associations_comment_changes_no_limit(comment in "(GrpJobs=1|QOS=x|Lineage=/a/|[ -~]){0,12}") {
        let records = include_str!("fixtures/assoc-mgr-24.11.5.txt");
        let commented = records.replace("Comment=(null)", &format!("Comment={comment}"));
        prop_assert_eq!(AccountingLimits::parse(&commented), AccountingLimits::parse(records));
    }

    #[test]
    fn a_users_limit_is_read_with_that_users_own_usage(most in any::<u32>(), used in any::<[u32; 2]>()) {
        let of_user = |uid: usize| format!("      u{uid}({uid})\n        MaxTRESPU=cpu=N(1),gres/gpu:a100={most}({})\n", used[uid]);
        let limits = AccountingLimits::parse(&format!("QOS=q(1)\n    User Limits\n{}{}", of_user(0), of_user(1)));
        for (uid, used) in (0..).zip(used.into_iter().chain([0])) {
            let own = limits.of_job(&Owner { uid, ..Owner::default() }, "q", &Partition::default());
            let read: Vec<_> = own.iter().map(|it| (it.limit.tres.as_str(), it.amount, it.used)).collect();
            prop_assert_eq!(read, [("gres/gpu:a100", u64::from(most), u64::from(used))]);
        }
    }

    #[test]
    fn a_shape_is_read_as_it_was_written(counts in [1..9_u32, 1..99, 1..3], memory_mib in 1..1_u64 << 40, gpus in 0..9_u32) {
        let [sockets, cores_per_socket, threads_per_core] = counts;
        let gpus = Vec::from_iter((gpus > 0).then(|| ("h100".parse().ok(), gpus)));
        let shape = Shape { sockets, cores_per_socket, threads_per_core, memory_mib, gpus, tmp_disk_mib: memory_mib % 3 };
        prop_assert_eq!(shape.to_string().parse::<Shape>().unwrap(), shape);
    }

    #[test]
    fn a_value_never_leaves_its_line_or_its_quotes(value in any::<String>(), odd in "[ \n\"#\\\\]{0,3}") {
        let line = ConfLine::new("Key", format!("{odd}{value}{odd}")).to_string();
        let inner = line.strip_prefix("Key=").unwrap().trim_matches('"');
        prop_assert!(!inner.contains(['\n', '"']) && !inner.replace(r"\#", "").contains(['#', '\\']));
        prop_assert!(!inner.contains(' ') || line.ends_with('"'));
    }
}
