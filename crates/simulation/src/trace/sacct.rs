//! What `sacct --parsable2` prints: a header, and a row for each job and each step.

use std::collections::HashMap;
use std::time::Duration;

use oneburst_cluster::Zone;
use oneburst_model::Time;

use super::{Row, TraceError, TraceJob};

pub(super) const COMMAND: &str = "sacct --allusers --allocations --parsable2 --starttime 2026-01-01 \
                                  --format JobID,Partition,Submit,Eligible,Start,Elapsed,Timelimit,NNodes,NCPUS,AllocTRES";

const ARRIVAL: &[&str] = &["eligible", "submit"];
const CPUS: &[&str] = &["alloccpus", "ncpus", "reqcpus"];
const NODES: &[&str] = &["allocnodes", "nnodes", "reqnodes"];
const RESOURCES: &[&str] = &["alloctres", "reqtres"];

pub(super) struct Reader {
    /// The place of each column, by its name in lower case.
    columns: HashMap<String, usize>,
    header: String,
}

impl Reader {
    pub fn new(header: &str) -> Result<Self, TraceError> {
        let columns: HashMap<_, _> = header.split('|').map(|name| name.trim().to_lowercase()).zip(0..).collect();
        let has_any = |names: &[&str]| names.iter().any(|name| columns.contains_key(*name));
        let needs = [
            (has_any(ARRIVAL), "the submit time"),
            (has_any(&["elapsed", "elapsedraw"]) || (has_any(&["start"]) && has_any(&["end"])), "the run time"),
            (has_any(CPUS) || has_any(RESOURCES), "the CPUs"),
        ];
        match needs.into_iter().find(|(is_met, _)| !is_met) {
            Some((_, lacking)) => Err(TraceError::MissingColumn(lacking)),
            None => Ok(Self { columns, header: header.to_owned() }),
        }
    }

    pub fn row(&self, text: &str, zone: &Zone) -> Row {
        let cells: Vec<_> = text.split('|').map(str::trim).collect();
        if text == self.header {
            return Err("it repeats the header");
        } else if cells.len() != self.header.split('|').count() {
            return Err("it has other columns than the header, as when a job's name has a `|`");
        }
        let cell = |name: &str| self.columns.get(name).map(|place| cells[*place]);
        let any_of = |names: &'static [&str]| names.iter().filter_map(|name| cell(name));
        let resource =
            |name: &str| any_of(RESOURCES).flat_map(|list| list.split(',')).find_map(|it| it.strip_prefix(name));
        let time = |text: &str| text.parse().ok().map(Time::from_secs).or_else(|| zone.read_time(text));
        let first_count = |names, name| any_of(names).chain(resource(name)).find_map(count);

        let id = cell("jobid").or(cell("jobidraw")).unwrap_or_default();
        let has_no_start = cell("start").is_some_and(|start| time(start).is_none());
        if id.contains('.') {
            return Err("it is a step of a job");
        } else if has_no_start || cell("state") == Some("PENDING") || cell("nodelist") == Some("None assigned") {
            return Err("it never started");
        }
        let start_to_end = || Some(time(cell("end")?)?.since(time(cell("start")?)?));
        let raw = |name, unit: u64| Some(Duration::from_secs(u64::from(cell(name)?.parse::<u32>().ok()?) * unit));
        Ok(TraceJob {
            line: 0,
            arrives: any_of(ARRIVAL).find_map(time).ok_or("its submit time is unknown")?,
            run_time: raw("elapsedraw", 1)
                .or(cell("elapsed").and_then(duration))
                .or_else(start_to_end)
                .ok_or("its run time is unknown")?,
            limit: raw("timelimitraw", 60).or(cell("timelimit").and_then(duration)).filter(|limit| !limit.is_zero()),
            cpus: first_count(CPUS, "cpu=").ok_or("its CPUs are unknown")?,
            nodes: first_count(NODES, "node="),
            memory_mib: resource("mem=").and_then(|size| scaled(size, "MGT")).unwrap_or(0),
            gpus: resource("gres/gpu=").and_then(count).unwrap_or(0),
            array: id.split_once('_').and_then(|(array, _)| array.parse().ok()),
            partition: cell("partition").unwrap_or_default().to_owned(),
        })
    }
}

/// sacct shortens 2,048 to `2K`.
fn count(text: &str) -> Option<u32> {
    scaled(text, " KM").and_then(|number| number.try_into().ok()).filter(|number| *number > 0)
}

/// Each of the `units` is 1,024 times the one before, and the first is also that of a plain number.
fn scaled(text: &str, units: &str) -> Option<u64> {
    let power = text.chars().last().and_then(|unit| units.find(unit.to_ascii_uppercase()));
    let number: f64 = text[..text.len() - usize::from(power.is_some())].parse().ok()?;
    Some((number * 1024_f64.powi(power.unwrap_or(0) as i32)).round() as u64)
}

/// From `[days-][hours:]minutes:seconds`.
fn duration(text: &str) -> Option<Duration> {
    let fields = text.split('.').next()?.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds = fields.map(|(field, unit)| Some(u64::from(field.parse::<u32>().ok()?) * unit));
    seconds.sum::<Option<u64>>().filter(|_| text.contains(':')).map(Duration::from_secs)
}
