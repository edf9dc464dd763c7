//! A cluster's `jobs.log`, which Slurm's `jobcomp/filetxt` writes: a line of `Key=value` words for each run of a job.
//!
//! Nothing in it is quoted, and a job's name and folder may hold spaces and `=`. So the words that are read are found
//! by their order.

use std::time::Duration;

use oneburst_cluster::Zone;

use super::{NEVER_STARTED, Row, TraceJob, tres};

pub(super) const START: &str = "JobId=";
/// The keys that follow the job's name, up to its folder.
const AFTER_THE_NAME: [&str; 9] = [
    "JobState=",
    "Partition=",
    "TimeLimit=",
    "StartTime=",
    "EndTime=",
    "NodeList=",
    "NodeCnt=",
    "ProcCnt=",
    "WorkDir=",
];
const AFTER_THE_FOLDER: &str = " ReservationName=";
const NOT_WHOLE: &str = "it is no whole record, as when the log is cut or a job's name has a line break";

pub(super) fn row(text: &str) -> Row {
    let is_whole = |(_, tail): &(&str, &str)| text.starts_with(START) && tail.contains(" ExitCode=");
    let (head, tail) = text.rsplit_once(AFTER_THE_FOLDER).filter(is_whole).ok_or(NOT_WHOLE)?;
    let words: Vec<_> = head.split(' ').collect();
    let values = words.windows(AFTER_THE_NAME.len()).rev().find_map(|words| {
        let values = words.iter().zip(AFTER_THE_NAME).map(|(word, key)| word.strip_prefix(key));
        <[&str; 9]>::try_from(values.collect::<Option<Vec<_>>>()?).ok()
    });
    let [_, partition, limit, start, end, node_list, nodes, cpus, _] = values.ok_or(NOT_WHOLE)?;
    let later = |key: &str| tail.split(' ').rev().find_map(|word| word.strip_prefix(key));
    if ["", "(null)"].contains(&node_list) || start == "Unknown" {
        return Err(NEVER_STARTED);
    }
    // The times are the controller's own, whatever the cluster file's `time_zone`.
    let time = |text: &str| Zone::default().read_time(text);
    let started = time(start).ok_or("its start time cannot be read")?;
    let ended = time(end).ok_or("its end time cannot be read")?;
    // A job that is requeued may already have the times of its next run.
    let mut arrivals = ["EligibleTime=", "SubmitTime="].into_iter().filter_map(|key| time(later(key)?));
    let resources = later("Tres=").unwrap_or_default();
    let minutes = limit.parse::<u32>().ok().filter(|minutes| *minutes > 0);
    Ok(TraceJob {
        line: 0,
        arrives: arrivals.find(|at| *at <= started).unwrap_or(started),
        run_time: ended.since(started),
        limit: minutes.map(|minutes| Duration::from_secs(u64::from(minutes) * 60)),
        cpus: tres::count(cpus).or(tres::cpus(resources)).ok_or("its CPUs are unknown")?,
        nodes: tres::count(nodes).or(tres::nodes(resources)),
        memory_mib: tres::memory_mib(resources).unwrap_or(0),
        gpus: tres::gpus(resources).unwrap_or(0),
        array: later("ArrayJobId=").and_then(|array| array.parse().ok()),
        partition: partition.to_owned(),
        node_list: node_list.to_owned(),
    })
}
