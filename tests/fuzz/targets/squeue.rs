//! squeue's rows are refused, or give jobs that the planner can divide by.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for job in oneburst_slurm::Job::parse_all(&String::from_utf8_lossy(bytes), ";").unwrap_or_default() {
        let request = &job.request;
        assert!(request.min_nodes > 0 && request.tasks > 0 && request.cpus_per_task > 0);
        assert!(request.max_nodes.is_none_or(|most| most >= request.min_nodes));
        assert!(job.array.is_none_or(|tasks| tasks.count > 0));
    }
});
