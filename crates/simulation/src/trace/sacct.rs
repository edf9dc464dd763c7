//! What `sacct --parsable2` prints: a header, and a row for each job and each step.

use std::collections::HashMap;
use std::time::Duration;

use oneburst_cluster::Zone;
use oneburst_model::Time;

use super::{A_HEADER, A_STEP, NEVER_STARTED, Row, TraceError, TraceJob, columns, tres};

pub(super) const COMMAND: &str = "sacct --allusers --allocations --parsable2 --starttime 2026-01-01 \
                                  --format JobID,Partition,Submit,Eligible,Start,Elapsed,Timelimit,NNodes,NCPUS,AllocTRES";

const ARRIVAL: &[&str] = &["eligible", "submit"];
const CPUS: &[&str] = &["alloccpus", "ncpus", "reqcpus"];
const NODES: &[&str] = &["allocnodes", "nnodes", "reqnodes"];
const RESOURCES: &[&str] = &["alloctres", "reqtres"];

pub(super) struct Reader {
    /// The columns' names, in lower case.
    names: Vec<String>,
    places: HashMap<String, usize>,
    header: String,
}

impl Reader {
    pub fn new(header: &str) -> Result<Self, TraceError> {
        let names: Vec<_> = header.split('|').map(|name| name.trim().to_lowercase()).collect();
        let places: HashMap<_, _> = names.iter().cloned().zip(0..).collect();
        let has_any = |names: &[&str]| names.iter().any(|name| places.contains_key(*name));
        let needs = [
            (has_any(ARRIVAL), "the submit time"),
            (has_any(&["elapsed", "elapsedraw"]) || (has_any(&["start"]) && has_any(&["end"])), "the run time"),
            (has_any(CPUS) || has_any(RESOURCES), "the CPUs"),
        ];
        match needs.into_iter().find(|(is_met, _)| !is_met) {
            Some((_, lacking)) => Err(TraceError::MissingColumn(lacking)),
            None => Ok(Self { names, places, header: header.to_owned() }),
        }
    }

    pub fn row(&self, text: &str, zone: &Zone) -> Row {
        let cells: Vec<_> = text.split('|').map(str::trim).collect();
        if text == self.header {
            return Err(A_HEADER);
        } else if cells.len() < self.names.len() {
            return Err("it has fewer columns than the header, as when a job's name has a line break");
        } else if cells.len() == self.names.len() {
            return self.job(&cells, zone);
        }
        let readings = columns::readings(&self.names, &cells).ok_or("it has more columns than the header")?;
        let [likelier, other] = readings.map(|cells| self.job(&cells, zone));
        // A partition that is misread only lets the job run in any pool.
        let without_partition = |row: &Row| row.clone().map(|job| TraceJob { partition: String::new(), ..job });
        if without_partition(&likelier) == without_partition(&other) {
            likelier
        } else {
            Err("a `|` in its text leaves it unclear which column is which")
        }
    }

    fn job(&self, cells: &[&str], zone: &Zone) -> Row {
        let cell = |name: &str| self.places.get(name).map(|place| cells[*place]);
        let any_of = |names: &'static [&str]| names.iter().filter_map(|name| cell(name));
        let time = |text: &str| text.parse().ok().map(Time::from_secs).or_else(|| zone.read_time(text));

        let id = cell("jobid").or(cell("jobidraw")).unwrap_or_default();
        let has_no_start = cell("start").is_some_and(is_unset);
        if id.contains('.') {
            return Err(A_STEP);
        } else if has_no_start || cell("state") == Some("PENDING") || cell("nodelist") == Some("None assigned") {
            return Err(NEVER_STARTED);
        }
        let start_to_end = || Some(time(cell("end")?)?.since(time(cell("start")?)?));
        let raw = |name, unit: u64| Some(Duration::from_secs(u64::from(cell(name)?.parse::<u32>().ok()?) * unit));
        let run_time = raw("elapsedraw", 1).or(cell("elapsed").and_then(duration)).or_else(start_to_end);
        if run_time == Some(Duration::ZERO) && (cell("alloctres") == Some("") || cell("alloccpus") == Some("0")) {
            return Err(NEVER_STARTED);
        }
        let no_arrival = if any_of(ARRIVAL).all(is_unset) {
            "its submit time is unknown"
        } else {
            "its submit time is neither a Unix time nor like 2026-03-14T09:30:00; unset SLURM_TIME_FORMAT for sacct"
        };
        let cpus = any_of(CPUS).find_map(tres::count).or_else(|| any_of(RESOURCES).find_map(tres::cpus));
        Ok(TraceJob {
            line: 0,
            arrives: any_of(ARRIVAL).find_map(time).ok_or(no_arrival)?,
            run_time: run_time.ok_or("its run time is unknown")?,
            limit: raw("timelimitraw", 60).or(cell("timelimit").and_then(duration)).filter(|limit| !limit.is_zero()),
            cpus: cpus.ok_or("its CPUs are unknown")?,
            nodes: any_of(NODES).find_map(tres::count).or_else(|| any_of(RESOURCES).find_map(tres::nodes)),
            memory_mib: any_of(RESOURCES).find_map(tres::memory_mib).unwrap_or(0),
            gpus: any_of(RESOURCES).find_map(tres::gpus).unwrap_or(0),
            array: id.split_once('_').and_then(|(array, _)| array.parse().ok()),
            partition: cell("partition").unwrap_or_default().to_owned(),
            node_list: String::new(),
        })
    }
}

fn is_unset(time: &str) -> bool {
    ["", "None", "Unknown"].contains(&time)
}

/// From `[days-][hours:]minutes:seconds`.
fn duration(text: &str) -> Option<Duration> {
    let fields = text.split('.').next()?.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds = fields.map(|(field, unit)| Some(u64::from(field.parse::<u32>().ok()?) * unit));
    seconds.sum::<Option<u64>>().filter(|_| text.contains(':')).map(Duration::from_secs)
}
