//! The settings that `--vary` compares.

use std::str::FromStr;

use oneburst_cluster::Config;

const MAX_COMBINATIONS: usize = 64;
/// The keys of a pool that change what its VMs are like.
const OF_A_VM: [&str; 4] = ["cpus", "memory", "gpus", "price"];
/// The other keys that a replay goes by.
const SCALING: [&str; 5] = ["min", "max", "idle_timeout", "parked", "park_by"];

/// Dotted keys, each with a value.
pub type Combination<'a> = Vec<(&'a str, &'a str)>;

#[derive(Clone)]
pub struct Variation {
    key: String,
    pool: String,
    values: Vec<String>,
}

impl FromStr for Variation {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let form = || "write it as in pools.worker.idle_timeout=1m,5m,15m".to_owned();
        let (key, values) = typed.split_once('=').ok_or_else(form)?;
        let key = key.trim().to_lowercase();
        let ["pools", pool, own] = key.split('.').collect::<Vec<_>>()[..] else { return Err(form()) };
        let values: Vec<_> =
            values.split(',').map(|value| value.trim().to_owned()).filter(|value| !value.is_empty()).collect();
        if !OF_A_VM.contains(&own) && !SCALING.contains(&own) {
            Err(format!("a replay goes only by a pool's {} and {}", SCALING.join(", "), OF_A_VM.join(", ")))
        } else if values.is_empty() {
            Err(form())
        } else {
            Ok(Self { pool: pool.to_owned(), key, values })
        }
    }
}

pub fn combinations<'a>(variations: &'a [Variation], config: &Config) -> anyhow::Result<Vec<Combination<'a>>> {
    let mut all = vec![Combination::new()];
    for Variation { key, pool, values } in variations {
        anyhow::ensure!(config.pool(pool).is_some(), "--vary {key}: the cluster file has no pool {pool}");
        anyhow::ensure!(all[0].iter().all(|(earlier, _)| earlier != key), "--vary has {key} twice");
        anyhow::ensure!(
            all.len() * values.len() <= MAX_COMBINATIONS,
            "--vary gives more than {MAX_COMBINATIONS} combinations"
        );
        let extend = |earlier: Combination<'a>| {
            values.iter().map(move |value| [&earlier[..], &[(key.as_str(), value.as_str())]].concat())
        };
        all = all.into_iter().flat_map(extend).collect();
    }
    Ok(all)
}

pub fn describes_a_vm(key: &str) -> bool {
    key.rsplit('.').next().is_some_and(|own| OF_A_VM.contains(&own))
}

pub fn name(settings: &[(&str, &str)]) -> String {
    let each: Vec<_> =
        settings.iter().map(|(key, value)| format!("{}={value}", key.trim_start_matches("pools."))).collect();
    if each.is_empty() { "as in the file".to_owned() } else { each.join(" ") }
}
