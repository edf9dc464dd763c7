//! What the administrator has told pools to do. Each order is a file, so a command and the agent never share one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use aws_lc_rs::digest::{SHA256, digest};
use oneburst_appliance::files::{self, PRIVATE, PUBLIC};
use oneburst_appliance::store::Store;
use oneburst_model::PoolName;
use oneburst_model::software::Software;
use oneburst_planner::{Orders, Refresh};

const REFRESH_VERSION: u32 = 1;

fn pause_mark(dir: &Path, pool: &PoolName) -> PathBuf {
    dir.join(format!("{pool}.paused"))
}

fn retry_mark(dir: &Path, pool: &PoolName) -> PathBuf {
    dir.join(format!("{pool}.retry"))
}

/// Holds a digest of the software that the pool's VMs were last known to be given.
fn software_mark(dir: &Path, pool: &PoolName) -> PathBuf {
    dir.join(format!("{pool}.software"))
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
        retry: is_retry_due(dir, pool),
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
    set_mark(&pause_mark(dir, pool), paused)
}

/// `oneburst pool retry` sets it, and the agent takes it away once it has ended the back-off.
pub fn set_retry(dir: &Path, pool: &PoolName, is_due: bool) -> anyhow::Result<()> {
    set_mark(&retry_mark(dir, pool), is_due)
}

pub fn is_retry_due(dir: &Path, pool: &PoolName) -> bool {
    retry_mark(dir, pool).exists()
}

fn set_mark(mark: &Path, is_set: bool) -> anyhow::Result<()> {
    if is_set {
        files::write(mark, "", PUBLIC)?;
    } else if mark.exists() {
        std::fs::remove_file(mark).with_context(|| format!("cannot remove {}", mark.display()))?;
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

/// Notes what the pool's VMs install now. If that has changed, `refresh` is started first, so that an agent which dies
/// in between starts it again.
pub fn follow_software(
    dir: &Path,
    pool: &PoolName,
    software: Option<&Software>,
    refresh: Option<Refresh>,
) -> anyhow::Result<()> {
    let installed = serde_json::json!(software.map(|software| (&software.packages, &software.script)));
    let sum = digest(&SHA256, installed.to_string().as_bytes());
    let mark = software_mark(dir, pool);
    let has_changed = std::fs::read(&mark).is_ok_and(|earlier| earlier != sum.as_ref());
    if let Some(refresh) = refresh.filter(|_| has_changed) {
        start_refresh(dir, pool, refresh)?;
    }
    files::write(mark, sum, PRIVATE)?;
    Ok(())
}

pub fn end_refresh(dir: &Path, pool: &PoolName) -> anyhow::Result<()> {
    Ok(refresh_store(dir, pool).remove()?)
}

#[cfg(test)]
mod tests {
    use oneburst_model::VmId;

    use super::*;

    #[test]
    fn only_a_change_of_the_packages_or_the_script_starts_a_refresh() {
        let dir = tempfile::tempdir().unwrap();
        let pool = "worker".parse().unwrap();
        let starts_one = |script: Option<&str>, seconds| {
            let software = script.map(|text| Software { packages: Vec::new(), script: Some(text.into()), seconds });
            let refresh = Refresh { up_to: VmId(3), size: 1, at_once: true };
            end_refresh(dir.path(), &pool).unwrap();
            follow_software(dir.path(), &pool, software.as_ref(), Some(refresh)).unwrap();
            refresh_store(dir.path(), &pool).load().unwrap().is_some()
        };
        let started = [(Some("a"), 1), (Some("a"), 2), (Some("b"), 2), (Some("b"), 2), (None, 2), (None, 2)]
            .map(|(script, seconds)| starts_one(script, seconds));
        assert_eq!(started, [false, false, true, false, true, false]);
    }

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
