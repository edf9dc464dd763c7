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
        refresh: refresh(dir, pool),
    };
    pools.map(|pool| (pool.clone(), orders(pool))).collect()
}

pub fn set_paused(dir: &Path, pool: &PoolName, paused: bool) -> anyhow::Result<()> {
    set(&path(dir, pool, "paused"), paused.then(Vec::new))
}

/// A refresh that is under way is extended. Its pool may be short of VMs for the moment, and still have old ones that
/// must not mix with the new.
pub fn start_refresh(dir: &Path, pool: &PoolName, new: Refresh) -> anyhow::Result<()> {
    let earlier = refresh(dir, pool).unwrap_or(new);
    let extended = Refresh { size: new.size.max(earlier.size), at_once: new.at_once || earlier.at_once, ..new };
    set(&path(dir, pool, "refresh"), Some(serde_json::to_vec(&extended)?))
}

pub fn end_refresh(dir: &Path, pool: &PoolName) -> anyhow::Result<()> {
    set(&path(dir, pool, "refresh"), None)
}

fn refresh(dir: &Path, pool: &PoolName) -> Option<Refresh> {
    serde_json::from_slice(&std::fs::read(path(dir, pool, "refresh")).ok()?).ok()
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

#[cfg(test)]
mod tests {
    use oneburst_model::VmId;

    use super::*;

    #[test]
    fn a_second_refresh_keeps_the_size_and_the_haste_of_one_that_is_under_way() {
        let (dir, pool) = (tempfile::tempdir().unwrap(), "worker".parse().unwrap());
        let start = |up_to, size, at_once| {
            start_refresh(dir.path(), &pool, Refresh { up_to: VmId(up_to), size, at_once }).unwrap();
            refresh(dir.path(), &pool).map(|it| (it.up_to.0, it.size, it.at_once)).unwrap()
        };
        assert_eq!([start(8, 8, true), start(10, 6, false)], [(8, 8, true), (10, 8, true)]);
        end_refresh(dir.path(), &pool).unwrap();
        assert_eq!([start(12, 4, false), start(13, 3, true)], [(12, 4, false), (13, 4, true)]);
    }
}
