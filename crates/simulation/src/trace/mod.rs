//! Reads a job history: a cluster's `jobs.log`, what `sacct --parsable2` prints, or the Standard Workload Format.

mod columns;
mod job_log;
mod sacct;
mod swf;
mod tres;

use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::time::Duration;

use oneburst_cluster::{Config, Zone};
use oneburst_model::{Time, VmId};
use serde::Serialize;

pub const MOST_ROWS: usize = 5_000_000;
const LONGEST_LINE: u64 = 1 << 20;
const LONGEST_RUN: Duration = Duration::from_secs(366 * 24 * 3600);
/// The start of the year 2200.
const LATEST_ARRIVAL: Time = Time(7_258_118_400_000);

// The causes for skipping a row that lose no work.
const A_STEP: &str = "it is a step of a job";
const A_HEADER: &str = "it repeats the header";
const NEVER_STARTED: &str = "it never started";

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error(transparent)]
    Unreadable(#[from] std::io::Error),
    #[error("it has more than {MOST_ROWS} lines: replay a part of it")]
    TooLong,
    #[error("line {0} is longer than {LONGEST_LINE} bytes, so this is no job history")]
    LongLine(u32),
    #[error("its header has no column for {0}. Use the header that this prints: {command}", command = sacct::COMMAND)]
    MissingColumn(&'static str),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TraceJob {
    /// Its line in the file, by which messages name it.
    pub line: u32,
    /// When it could first have started.
    pub arrives: Time,
    pub run_time: Duration,
    pub limit: Option<Duration>,
    pub cpus: u32,
    /// `None` if its CPUs may be spread over any number.
    pub nodes: Option<u32>,
    pub memory_mib: u64,
    pub gpus: u32,
    /// The id of the array that it is a task of.
    pub array: Option<u32>,
    pub partition: String,
    /// The nodes that it ran on, in a history that may not record GPUs. Otherwise empty.
    pub node_list: String,
}

#[derive(Debug, Default)]
pub struct Trace {
    /// In order of arrival.
    pub jobs: Vec<TraceJob>,
    pub skipped: Vec<Skipped>,
}

/// The rows that were not used for one cause.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Skipped {
    pub cause: &'static str,
    pub lines: Vec<u32>,
}

impl Skipped {
    pub(crate) fn list(lines_by_cause: BTreeMap<&'static str, Vec<u32>>) -> Vec<Self> {
        let skipped = |(cause, mut lines): (_, Vec<u32>)| {
            lines.sort();
            Self { cause, lines }
        };
        lines_by_cause.into_iter().map(skipped).collect()
    }
}

/// A row's job, or why it has none.
type Row = Result<TraceJob, &'static str>;

/// A history is taken for the Standard Workload Format until, before its first job, a line shows another.
enum Format {
    Swf(swf::Reader),
    Sacct(sacct::Reader),
    JobLog,
}

impl Trace {
    /// `zone` is that of sacct's times.
    pub fn read(mut input: impl BufRead, zone: &Zone) -> Result<Self, TraceError> {
        let (mut jobs, mut skipped) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let mut format = Format::Swf(swf::Reader::default());
        let mut bytes = Vec::new();
        for line in 1.. {
            bytes.clear();
            match input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes)? as u64 {
                0 => break,
                LONGEST_LINE => return Err(TraceError::LongLine(line)),
                _ if line as usize > MOST_ROWS => return Err(TraceError::TooLong),
                _ => {}
            }
            let text = String::from_utf8_lossy(&bytes);
            let text = text.trim_start_matches('\u{feff}').trim();
            let row = match &mut format {
                // A row of sacct's may begin with a job's name.
                Format::Sacct(sacct) if text.contains('|') => sacct.row(text, zone),
                _ if text.is_empty() || text.starts_with('#') => continue,
                Format::Sacct(sacct) => sacct.row(text, zone),
                Format::JobLog => job_log::row(text),
                Format::Swf(swf) if text.starts_with(';') => {
                    swf.take_comment(text);
                    continue;
                }
                Format::Swf(_) if jobs.is_empty() && text.starts_with(job_log::START) => {
                    format = Format::JobLog;
                    job_log::row(text)
                }
                Format::Swf(_) if jobs.is_empty() && text.contains('|') => {
                    format = Format::Sacct(sacct::Reader::new(text)?);
                    continue;
                }
                Format::Swf(swf) => swf.row(text),
            };
            match row.and_then(within_limits) {
                Ok(job) => jobs.push(TraceJob { line, ..job }),
                Err(cause) => skipped.entry(cause).or_default().push(line),
            }
        }
        jobs.sort_by_key(|job| job.arrives);
        Ok(Self { jobs, skipped: Skipped::list(skipped) })
    }

    /// How many of the skipped rows may be jobs that have run.
    pub fn jobs_lost(&self) -> usize {
        let lost = self.skipped.iter().filter(|rows| ![A_STEP, A_HEADER, NEVER_STARTED].contains(&rows.cause));
        lost.map(|rows| rows.lines.len()).sum()
    }

    /// Without accounting, Slurm logs no job's GPUs. So in a log that has none, a job that ran in a pool with GPUs is
    /// taken to have had one on each node. Returns how many such jobs there are.
    pub fn assume_gpus(&mut self, config: &Config) -> usize {
        if self.jobs.iter().any(|job| job.gpus > 0) {
            return 0;
        }
        let mut pools = Vec::new();
        for (name, pool) in config.worker_pools() {
            pools.push((name.node_name(VmId(0)).trim_end_matches('0').to_owned(), pool.gpus > 0));
        }
        let mut assumed = 0;
        for job in &mut self.jobs {
            let pools = pools.iter().filter(|(prefix, _)| job.node_list.starts_with(prefix));
            if pools.max_by_key(|(prefix, _)| prefix.len()).is_some_and(|(_, has_gpus)| *has_gpus) {
                job.gpus = job.nodes.unwrap_or(1);
                assumed += 1;
            }
        }
        assumed
    }
}

fn within_limits(job: TraceJob) -> Row {
    if job.run_time > LONGEST_RUN {
        Err("it ran for more than a year")
    } else if job.arrives > LATEST_ARRIVAL {
        Err("its submit time is centuries ahead")
    } else {
        // A job that outlasted its limit was given more time.
        let limit = job.limit.filter(|limit| *limit <= LONGEST_RUN).map(|limit| limit.max(job.run_time));
        Ok(TraceJob { limit, ..job })
    }
}

#[cfg(test)]
mod tests;
