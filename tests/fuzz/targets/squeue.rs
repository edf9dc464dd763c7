//! squeue's rows are refused, or give jobs that the planner can divide by.
#![no_main]

use oneburst_slurm::{Job, Version};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let rows = String::from_utf8_lossy(bytes);
    let read_as = |version| Job::parse_rows(version, &rows, ";").unwrap_or_default();
    for job in [Version::OLDEST, Version::new(26, 5)].into_iter().flat_map(read_as) {
        let request = &job.request;
        assert!(request.min_nodes > 0 && request.tasks > 0 && request.cpus_per_task > 0);
        assert!(request.max_nodes.is_none_or(|most| most >= request.min_nodes));
        assert!(job.array.is_none_or(|tasks| tasks.count > 0));
    }
});
