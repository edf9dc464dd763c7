//! The Standard Workload Format: a row of numbers for each job, in which -1 stands for "unknown".

use std::time::Duration;

use oneburst_model::Time;

use super::{NEVER_STARTED, Row, TraceJob};

/// The places of the fields that are read.
const SUBMIT_TIME: usize = 1;
const RUN_TIME: usize = 3;
const ALLOCATED_PROCESSORS: usize = 4;
const REQUESTED_PROCESSORS: usize = 7;
const REQUESTED_TIME: usize = 8;
const REQUESTED_KIB_PER_PROCESSOR: usize = 9;
const STATUS: usize = 10;
const CANCELLED: f64 = 5.0;

/// A submit time past these ten years counts from 1970, and not from the start of the log.
const LONGEST_LOG: f64 = 3e8;
/// For a log that does not say when it starts: a Monday's midnight in UTC.
const SOME_MONDAY: u64 = 1_767_571_200;

#[derive(Default)]
pub(super) struct Reader {
    /// The header's `UnixStartTime`.
    start: Option<u64>,
}

impl Reader {
    pub fn take_comment(&mut self, text: &str) {
        let (key, value) = text.trim_start_matches(';').split_once(':').unwrap_or_default();
        if key.trim().eq_ignore_ascii_case("UnixStartTime") {
            self.start = value.trim().parse().ok().filter(|start| *start > 0);
        }
    }

    pub fn row(&self, text: &str) -> Row {
        let fields = text.split_whitespace().take(STATUS + 1).map(str::parse::<f64>);
        let fields: Vec<_> = fields.collect::<Result<_, _>>().map_err(|_| "it is no row of numbers")?;
        let known = |place: usize| fields.get(place).copied().filter(|number| (0.0..1e12).contains(number));
        let positive = |place| known(place).filter(|number| *number >= 1.0);

        if known(STATUS) == Some(CANCELLED) && positive(RUN_TIME).or(positive(ALLOCATED_PROCESSORS)).is_none() {
            return Err(NEVER_STARTED);
        }
        let submitted = known(SUBMIT_TIME).ok_or("its submit time is unknown")?;
        let run_time = known(RUN_TIME).ok_or("its run time is unknown")?;
        let cpus = positive(ALLOCATED_PROCESSORS).or(positive(REQUESTED_PROCESSORS)).ok_or("its CPUs are unknown")?;
        let start = if submitted > LONGEST_LOG { 0 } else { self.start.unwrap_or(SOME_MONDAY) };
        Ok(TraceJob {
            arrives: Time::from_secs(start) + Duration::from_secs_f64(submitted),
            run_time: Duration::from_secs_f64(run_time),
            limit: positive(REQUESTED_TIME).map(Duration::from_secs_f64),
            cpus: cpus as u32,
            memory_mib: (known(REQUESTED_KIB_PER_PROCESSOR).unwrap_or(0.0) * cpus / 1024.0) as u64,
            ..TraceJob::default()
        })
    }
}
