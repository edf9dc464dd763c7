//! Reads a job history, in the Standard Workload Format or as `sacct --parsable2` prints it.

mod sacct;
mod swf;

use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::time::Duration;

use oneburst_cluster::Zone;
use oneburst_model::Time;
use serde::Serialize;

pub const MOST_ROWS: usize = 5_000_000;
const LONGEST_LINE: u64 = 1 << 20;
const LONGEST_RUN: Duration = Duration::from_secs(366 * 24 * 3600);
/// The start of the year 2200.
const LATEST_ARRIVAL: Time = Time(7_258_118_400_000);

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

/// A row's job, or why it has none.
type Row = Result<TraceJob, &'static str>;

impl Trace {
    /// `zone` is that of times which have no offset.
    pub fn read(mut input: impl BufRead, zone: &Zone) -> Result<Self, TraceError> {
        let (mut jobs, mut skipped) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let (mut swf, mut sacct) = (swf::Reader::default(), None);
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
            let row = match &sacct {
                _ if text.is_empty() || text.starts_with('#') => continue,
                Some(sacct) => sacct::Reader::row(sacct, text, zone),
                None if text.starts_with(';') => {
                    swf.take_comment(text);
                    continue;
                }
                None if jobs.is_empty() && text.contains('|') => {
                    sacct = Some(sacct::Reader::new(text)?);
                    continue;
                }
                None => swf.row(text),
            };
            match row.and_then(within_limits) {
                Ok(job) => jobs.push(TraceJob { line, ..job }),
                Err(cause) => skipped.entry(cause).or_default().push(line),
            }
        }
        jobs.sort_by_key(|job| job.arrives);
        Ok(Self { jobs, skipped: skipped.into_iter().map(|(cause, lines)| Skipped { cause, lines }).collect() })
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
