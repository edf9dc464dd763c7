//! The usage record on disk: one open file, closed ones that never change, and the users' names.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use oneburst_appliance::files::PUBLIC;
use oneburst_appliance::store::Store;
use oneburst_model::{PoolName, ServiceId, Time, VmId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::names::Names;
use super::open_vm::{Gap, OpenVm};
use super::prices::Prices;
use super::rows::Rows;

pub const DIR: &str = "/var/lib/oneburst/usage";
pub const OPEN_FILE: &str = "open.json";
const NAMES_FILE: &str = "names.json";
const VERSION: u32 = 2;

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
    #[serde(default)]
    pub gaps: Vec<Gap<Time>>,
    #[serde(default)]
    pub prices: Prices,
    /// No row before this time is ever added to.
    #[serde(default)]
    pub closed_until: Time,
    pub exhaustion: Option<Exhaustion>,
    /// The latest quarter hour in each closed file, by its number. A file beyond these is one whose closing was cut
    /// off, and its rows are still here.
    pub closed: Vec<Time>,
    pub rows: Rows,
}

/// What each file holds, beside its version.
#[derive(Serialize, Deserialize)]
struct UsageFile<T> {
    usage: T,
}

impl OpenFile {
    /// Without an open file, the closed ones still count.
    pub fn load(dir: &Path) -> anyhow::Result<Self> {
        let lost = || {
            let numbers = (0..).take_while(|number| closed_path(dir, *number).exists());
            let latest = |number| read::<Rows>(&closed_path(dir, number)).ok()??.latest();
            Self { closed: numbers.map(|number| latest(number).unwrap_or_default()).collect(), ..Self::default() }
        };
        Ok(read(&dir.join(OPEN_FILE))?.unwrap_or_else(lost))
    }

    pub fn save(&self, dir: &Path) -> anyhow::Result<()> {
        write(&dir.join(OPEN_FILE), self.clone())
    }

    /// Moves the rows before `time` to a closed file, and returns them. That counts once this file is saved.
    pub fn close_rows(&mut self, dir: &Path, time: Time) -> anyhow::Result<Rows> {
        let rows = self.rows.take_before(time);
        write(&closed_path(dir, self.closed.len()), rows.clone())?;
        self.closed.push(rows.latest().unwrap_or_default());
        Ok(rows)
    }
}

/// For the agent, which goes on without a damaged file.
pub fn set_aside_if_damaged(dir: &Path) -> anyhow::Result<()> {
    store::<OpenFile>(&dir.join(OPEN_FILE)).load_or_set_aside()?;
    store::<Names>(&dir.join(NAMES_FILE)).load_or_set_aside()?;
    Ok(())
}

/// `None` for a record of version 1, which has only user ids.
pub fn load_names(dir: &Path) -> anyhow::Result<Option<Names>> {
    read(&dir.join(NAMES_FILE))
}

pub fn save_names(dir: &Path, names: &Names) -> anyhow::Result<()> {
    write(&dir.join(NAMES_FILE), names.clone())
}

/// Whether only root may see the record. The agent closes its folder as Slurm's `PrivateData` calls for.
pub fn is_private(dir: &Path) -> bool {
    dir.metadata().is_ok_and(|folder| folder.mode() & 0o005 == 0)
}

/// Calls `visit` with each closed file that has rows from `since` on, and returns why any could not be read.
pub fn visit_closed(dir: &Path, closed: &[Time], since: Time, mut visit: impl FnMut(&Rows)) -> Vec<String> {
    let mut errors = Vec::new();
    for (number, _) in closed.iter().enumerate().filter(|(_, latest)| **latest >= since) {
        let path = closed_path(dir, number);
        match read::<Rows>(&path).and_then(|rows| rows.with_context(|| format!("{} is missing", path.display()))) {
            Ok(rows) => visit(&rows),
            Err(error) => errors.push(format!("some usage is not counted: {error:#}")),
        }
    }
    errors
}

/// Copies the record for a backup, while the agent runs. It leaves out the VMs that are still being counted, or a
/// restored controller would charge for them since the backup.
pub fn copy(dir: &Path, to: &Path) -> anyhow::Result<()> {
    // Read first: any file that the agent closes meanwhile holds rows that are still in this one.
    let open = OpenFile::load(dir)?;
    for number in (0..open.closed.len()).filter(|number| closed_path(dir, *number).exists()) {
        std::fs::copy(closed_path(dir, number), closed_path(to, number))?;
    }
    if let Some(names) = load_names(dir)? {
        save_names(to, &names)?;
    }
    OpenFile { service: None, listed_at: None, asked_at: BTreeMap::new(), vms: BTreeMap::new(), ..open }.save(to)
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
