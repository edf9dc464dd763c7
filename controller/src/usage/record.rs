//! The usage record on disk: rows of VM time by quarter hour, in one open file and in closed ones that never change.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use oneburst_appliance::files::PUBLIC;
use oneburst_appliance::store::Store;
use oneburst_model::{PoolName, ServiceId, Time, VmId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const DIR: &str = "/var/lib/oneburst/usage";
pub const OPEN_FILE: &str = "open.json";
/// Every time zone's midnight falls on a quarter hour.
pub const QUARTER_MS: u64 = 15 * 60 * 1000;
const VERSION: u32 = 1;

/// What a VM's time went to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Use {
    Job { uid: u32, account: String },
    Idle,
    Boot,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// The start of the quarter hour.
    pub at: Time,
    pub pool: PoolName,
    #[serde(rename = "use")]
    pub used_for: Use,
    pub seconds: f64,
    /// At the price of the time.
    pub cost: f64,
}

/// A VM that has not been seen to end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenVm<T> {
    pub pool: PoolName,
    /// The rows hold its time up to here.
    pub counted_until: T,
    /// What it was last seen to do. The shares add up to one.
    pub uses: Vec<(Use, f64)>,
    pub is_leaving: bool,
}

/// The month and the limit for which the budget has run out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exhaustion {
    pub month: Time,
    pub limit: f64,
}

/// The rows and the VMs' marks are written together, so no time is counted twice or lost when the agent is killed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OpenFile {
    pub time_zone: Option<String>,
    pub service: Option<ServiceId>,
    pub listed_at: Option<Time>,
    /// When each pool last asked for VMs.
    pub asked_at: BTreeMap<PoolName, Time>,
    pub vms: BTreeMap<VmId, OpenVm<Time>>,
    pub exhaustion: Option<Exhaustion>,
    /// The time of the last row in each closed file, by its number. A file beyond these is one whose closing was cut
    /// off, and its rows are still here.
    pub closed: Vec<Time>,
    pub rows: Vec<Row>,
}

/// What each file holds, beside its version.
#[derive(Serialize, Deserialize)]
struct UsageFile<T> {
    usage: T,
}

impl OpenFile {
    /// For the agent: like [`load`](Self::load), but it goes on without a damaged file.
    pub fn load_or_set_aside(dir: &Path) -> anyhow::Result<Self> {
        store::<Self>(&dir.join(OPEN_FILE)).load_or_set_aside()?;
        Self::load(dir)
    }

    /// Without an open file, the closed ones still count.
    pub fn load(dir: &Path) -> anyhow::Result<Self> {
        let lost = || {
            let numbers = (0..).take_while(|number| closed_path(dir, *number).exists());
            let last = |number| Some(read::<Vec<Row>>(&closed_path(dir, number)).ok()??.last()?.at);
            Self { closed: numbers.map(|number| last(number).unwrap_or_default()).collect(), ..Self::default() }
        };
        Ok(read(&dir.join(OPEN_FILE))?.unwrap_or_else(lost))
    }

    pub fn save(&self, dir: &Path) -> anyhow::Result<()> {
        write(&dir.join(OPEN_FILE), self.clone())
    }

    /// Moves the rows, which are in the order of time, to a closed file. That counts once this one is saved.
    pub fn close_rows(&mut self, dir: &Path) -> anyhow::Result<()> {
        write(&closed_path(dir, self.closed.len()), self.rows.clone())?;
        self.closed.push(std::mem::take(&mut self.rows).last().map(|row| row.at).unwrap_or_default());
        Ok(())
    }
}

/// Calls `visit` with the closed rows from `since` on, and returns why any file could not be read.
pub fn visit_closed(dir: &Path, closed: &[Time], since: Time, mut visit: impl FnMut(&Row)) -> Vec<String> {
    let mut errors = Vec::new();
    for (number, _) in closed.iter().enumerate().filter(|(_, last)| **last >= since) {
        let path = closed_path(dir, number);
        match read::<Vec<Row>>(&path).and_then(|rows| rows.with_context(|| format!("{} is missing", path.display()))) {
            Ok(rows) => rows.iter().filter(|row| row.at >= since).for_each(&mut visit),
            Err(error) => errors.push(format!("some usage is not counted: {error:#}")),
        }
    }
    errors
}

fn closed_path(dir: &Path, number: usize) -> PathBuf {
    dir.join(format!("{number:06}.json"))
}

fn store<T: Serialize + DeserializeOwned>(path: &Path) -> Store<UsageFile<T>> {
    Store::new(path, VERSION, PUBLIC)
}

fn read<T: Serialize + DeserializeOwned>(path: &Path) -> anyhow::Result<Option<T>> {
    Ok(store(path).load()?.map(|file| file.usage))
}

fn write<T: Serialize + DeserializeOwned>(path: &Path, usage: T) -> anyhow::Result<()> {
    Ok(store(path).save(&UsageFile { usage })?)
}
