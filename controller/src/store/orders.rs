//! What the administrator has told pools to do. Each order is a file, so a command and the agent never share one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_appliance::store::Store;
use oneburst_model::PoolName;
use oneburst_planner::{Orders, Refresh};

const REFRESH_VERSION: u32 = 1;

fn pause_mark(dir: &Path, pool: &PoolName) -> PathBuf {
    dir.join(format!("{pool}.paused"))
}

fn refresh_store(dir: &Path, pool: &PoolName) -> Store<Refresh> {
    Store::new(dir.join(format!("{pool}.refresh")), REFRESH_VERSION, PUBLIC)
}

/// A refresh whose file cannot be read waits, and the agent's next start reports it.
pub fn load<'a>(dir: &Path, pools: impl Iterator<Item = &'a PoolName>) -> BTreeMap<PoolName, Orders> {
    let retiring = super::attachment::is_detaching();
    let orders = |pool| Orders {
        retiring,
        paused: !retiring && pause_mark(dir, pool).exists(),
        refresh: refresh_store(dir, pool).load().ok().flatten(),
    };
    pools.map(|pool| (pool.clone(), orders(pool))).collect()
}

pub(super) fn set_aside_damaged(dir: &Path) -> anyhow::Result<()> {
    for entry in std::fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if let Some(Ok(pool)) = name.to_string_lossy().strip_suffix(".refresh").map(str::parse) {
            refresh_store(dir, &pool).load_or_set_aside()?;
        }
    }
    Ok(())
}

pub fn set_paused(dir: &Path, pool: &PoolName, paused: bool) -> anyhow::Result<()> {
    let mark = pause_mark(dir, pool);
    if paused {
        files::write(mark, "", PUBLIC)?;
    } else if mark.exists() {
        std::fs::remove_file(&mark).with_context(|| format!("cannot remove {}", mark.display()))?;
    }
    Ok(())
}

/// A refresh that is under way is extended. Its pool may be short of VMs for the moment, and still have old ones that
/// must not mix with the new.
pub fn start_refresh(dir: &Path, pool: &PoolName, new: Refresh) -> anyhow::Result<()> {
    let store = refresh_store(dir, pool);
    let earlier = store.load_or_set_aside()?.unwrap_or(new);
    let extended = Refresh { size: new.size.max(earlier.size), at_once: new.at_once || earlier.at_once, ..new };
    Ok(store.save(&extended)?)
}

pub fn end_refresh(dir: &Path, pool: &PoolName) -> anyhow::Result<()> {
    Ok(refresh_store(dir, pool).remove()?)
}

#[cfg(test)]
mod tests {
    use oneburst_model::VmId;

    use super::*;

    #[test]
    fn a_second_refresh_keeps_the_size_and_the_haste_of_one_that_is_under_way() {
        let dir = tempfile::tempdir().unwrap();
        let pool = "worker".parse().unwrap();
        let start = |up_to, size, at_once| {
            start_refresh(dir.path(), &pool, Refresh { up_to: VmId(up_to), size, at_once }).unwrap();
            let refresh = refresh_store(dir.path(), &pool).load().unwrap().unwrap();
            (refresh.up_to.0, refresh.size, refresh.at_once)
        };
        assert_eq!([start(8, 8, true), start(10, 6, false)], [(8, 8, true), (10, 8, true)]);
        end_refresh(dir.path(), &pool).unwrap();
        assert_eq!([start(12, 4, false), start(13, 3, true)], [(12, 4, false), (13, 4, true)]);
    }
}
