//! The message that a login shows: the partitions, their sizes, and where to ask why a job waits.

use comfy_table::{Table, presets};
use oneburst_appliance::GREETING_FILE;
use oneburst_appliance::files::{self, PUBLIC, PUBLIC_DIR};
use oneburst_cluster::{Config, Partition};
use oneburst_model::count;
use oneburst_planner::PoolSummary;

/// Writes the message. `private_data` is Slurm's `PrivateData`, which may hide the partitions.
pub fn write(config: &Config, pools: &[PoolSummary], private_data: &str) -> oneburst_appliance::Result<()> {
    if let Some(folder) = std::path::Path::new(GREETING_FILE).parent().filter(|folder| !folder.exists()) {
        files::make_dir(folder, PUBLIC_DIR)?;
    }
    files::write(GREETING_FILE, text(config, pools, private_data), PUBLIC).map(drop)
}

pub fn hides_partitions(private_data: &str) -> bool {
    ["partition", "node", "all"].iter().any(|word| private_data.to_lowercase().contains(word))
}

fn text(config: &Config, pools: &[PoolSummary], private_data: &str) -> String {
    let partitions = if hides_partitions(private_data) { String::new() } else { partitions(config, pools) + "\n\n" };
    format!(
        "\nThis is the Slurm cluster {}. Its nodes are booted when jobs need them.\n\n{partitions}\
         Submit with `sbatch`. While a job waits, `oneburst why JOB` says what for.\n\n",
        config.name
    )
}

fn partitions(config: &Config, pools: &[PoolSummary]) -> String {
    let setting = |name: &str, key: &str| {
        [name, "default"].into_iter().find_map(|name| table_of(config, name)?.settings.get(key))
    };
    let is_set = |name: &str, key: &str| {
        setting(name, key).is_some_and(|value| ["yes", "true", "1"].contains(&&*value.to_lowercase()))
    };
    let names = partition_names(config, pools);
    let default = names.iter().copied().find(|name| is_set(name, "Default")).unwrap_or("all");

    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(["PARTITION", "UP TO", "EACH WITH"]);
    for name in names.into_iter().filter(|name| !is_set(name, "Hidden")) {
        let members = members(config, name, pools);
        let nodes: u32 = members.iter().map(|pool| pool.max.unwrap_or(pool.vms)).sum();
        let each = match members[..] {
            [only] => only.shape.clone().unwrap_or_else(|| "what its first VM will measure".to_owned()),
            _ => {
                format!("what {} have", members.iter().map(|pool| pool.name.as_str()).collect::<Vec<_>>().join(" or "))
            }
        };
        table.add_row([
            format!("{name}{}", if name == default { " (default)" } else { "" }),
            count(nodes, "node"),
            each,
        ]);
    }
    table.trim_fmt()
}

fn table_of<'a>(config: &'a Config, partition: &str) -> Option<&'a Partition> {
    config.partitions.iter().find(|(known, _)| known.eq_ignore_ascii_case(partition)).map(|(_, table)| table)
}

pub fn partition_names<'a>(config: &'a Config, pools: &'a [PoolSummary]) -> Vec<&'a str> {
    let mut names: Vec<_> = ["all"].into_iter().chain(pools.iter().map(|pool| pool.name.as_str())).collect();
    let is_further = |name: &&str| !names.iter().chain(&["default"]).any(|known| known.eq_ignore_ascii_case(name));
    names.extend(config.partitions.keys().map(String::as_str).filter(is_further).collect::<Vec<_>>());
    names
}

/// The pools that a partition has: those that it lists, the one of its name, or else all.
pub fn members<'a>(config: &Config, partition: &str, pools: &'a [PoolSummary]) -> Vec<&'a PoolSummary> {
    let listed = table_of(config, partition).into_iter().flat_map(|table| &table.pools).map(|pool| pool.as_str());
    let mut names: Vec<_> = listed.collect();
    names.extend(Some(partition).filter(|_| names.is_empty()));
    let named: Vec<_> =
        pools.iter().filter(|pool| names.iter().any(|name| name.eq_ignore_ascii_case(pool.name.as_str()))).collect();
    if named.is_empty() { pools.iter().collect() } else { named }
}
