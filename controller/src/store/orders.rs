//! What the administrator has told pools to do. Each order is a file, so a command and the agent never share one.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Context;
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_model::PoolName;
use oneburst_planner::{Orders, Refresh};

fn path(dir: &Path, pool: &PoolName, order: &str) -> PathBuf {
    dir.join(format!("{pool}.{order}"))
}

pub fn load<'a>(dir: &Path, pools: impl Iterator<Item = &'a PoolName>) -> BTreeMap<PoolName, Orders> {
    let retiring = super::attachment::is_detaching();
    let orders = |pool| Orders {
        retiring,
        paused: !retiring && path(dir, pool, "paused").exists(),
        refresh: std::fs::read(path(dir, pool, "refresh")).ok().and_then(|json| serde_json::from_slice(&json).ok()),
    };
    pools.map(|pool| (pool.clone(), orders(pool))).collect()
}

pub fn set_paused(dir: &Path, pool: &PoolName, paused: bool) -> anyhow::Result<()> {
    set(&path(dir, pool, "paused"), paused.then(Vec::new))
}

pub fn set_refresh(dir: &Path, pool: &PoolName, refresh: Option<Refresh>) -> anyhow::Result<()> {
    set(&path(dir, pool, "refresh"), refresh.as_ref().map(serde_json::to_vec).transpose()?)
}

fn set(path: &Path, content: Option<Vec<u8>>) -> anyhow::Result<()> {
    match content {
        Some(content) => Ok(files::write(path, content, PUBLIC).map(drop)?),
        None => match std::fs::remove_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        },
    }
}
