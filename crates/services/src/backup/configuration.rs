//! The settings in a backup, and the part of them that a restore puts in force.
//!
//! They are the controller's layers as one file. Nothing here lists the keys that are kept, so a new one is never missed.

use toml::{Table, Value};

/// What `oneburst deploy` makes a cluster from. It stays as the new deployment has it.
const OF_THE_DEPLOYMENT: [&str; 3] = ["clouds", "state", "login"];
const OF_THE_CONTROLLERS_DEPLOYMENT: &str = "standby";
const OF_A_POOLS_DEPLOYMENT: [&str; 4] = ["template", "image", "clouds", "in"];
/// With OneFlow, these are in the VM templates.
const OF_A_POOLS_SIZE: [&str; 3] = ["cpus", "memory", "gpus"];
const FIRST_JOB_ID: &str = "FirstJobId";

/// The settings less what belongs to one deployment, and less the inputs that are not oneburst's.
pub fn portable(mut settings: Table) -> Table {
    let has_clouds = settings.get("clouds").and_then(Value::as_table).is_some_and(|clouds| !clouds.is_empty());
    settings.retain(|key, _| !OF_THE_DEPLOYMENT.contains(&key));
    if let Some(Value::Table(controller)) = settings.get_mut("controller") {
        controller.remove(OF_THE_CONTROLLERS_DEPLOYMENT);
    }
    let pools = settings.get_mut("pools").and_then(Value::as_table_mut);
    for pool in pools.into_iter().flat_map(|pools| pools.iter_mut()).filter_map(|(_, pool)| pool.as_table_mut()) {
        pool.retain(|key, _| !OF_A_POOLS_DEPLOYMENT.contains(&key) && (has_clouds || !OF_A_POOLS_SIZE.contains(&key)));
    }
    if let Some(Value::Table(inputs)) = settings.get_mut("inputs") {
        inputs.retain(|name, _| name.to_ascii_uppercase().starts_with("ONEAPP_"));
    }
    settings
}

/// Takes out each key that has the same value in `deployed`, so that a later `oneburst deploy` can change it.
pub fn drop_repeats(settings: &mut Table, deployed: &Table) {
    settings.retain(|key, value| match (value, get(deployed, key)) {
        (Value::Table(inner), Some(Value::Table(deployed))) => {
            drop_repeats(inner, deployed);
            !inner.is_empty()
        }
        (value, deployed) => deployed != Some(value),
    });
}

pub fn first_job_id(settings: &Table) -> Option<u32> {
    match get(settings.get("slurm")?.as_table()?, FIRST_JOB_ID)? {
        Value::String(text) => text.trim().parse().ok(),
        other => other.as_integer()?.try_into().ok(),
    }
}

pub fn set_first_job_id(settings: &mut Table, id: u32) {
    // Slurm's default needs no setting.
    if id > 1 {
        set(settings, "slurm", FIRST_JOB_ID, id.to_string());
    }
}

/// The keys of `[slurm]` and `[inputs]` match in any letter case.
pub fn set(settings: &mut Table, table: &str, key: &str, value: String) {
    if let Value::Table(table) = settings.entry(table).or_insert_with(|| Table::new().into()) {
        table.retain(|known, _| !known.eq_ignore_ascii_case(key));
        table.insert(key.to_owned(), value.into());
    }
}

fn get<'a>(table: &'a Table, key: &str) -> Option<&'a Value> {
    table.iter().find(|(known, _)| known.eq_ignore_ascii_case(key)).map(|(_, value)| value)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use oneburst_cluster::{ClusterFile, Config};

    use super::*;

    const PORTABLE: &str = r##"
        name = "north"
        accounting = true
        pools.gpu = { min = 1, max = 4, idle_timeout = "90s", features = ["a"], cpus = 2, parked = 1, park_by = "suspend" }
        pools.day = { max = 2, cpus = 1, price = 0.25, schedule = [{ when = "Fri 22-6", min = 2, time_zone = "Asia/Tokyo" }] }
        time_zone = "Europe/Berlin"
        budget.monthly = 500
        controller.packages = ["git"]
        controller.setup = "a.sh"
        controller.setup_timeout = "1h"
        scripts."a.sh".text = "#!/bin/sh"
        mail = { relay = "mx:587", from = "a@b", user = "c", password = " d " }
        inputs.ONEAPP_LDAP_ADMIN_PASSWORD = "007 \"$\\ é"
        mounts = [{ path = "/apps", source = "nas:/apps", options = "ro" }]
        slurm.TaskPluginParam = "Cores"
        partitions.debug = { pools = ["gpu"], MaxTime = "30" }
        "##;
    const DEPLOYMENT: &str =
        "controller.standby = true\nlogin.count = 2\nstate.home = '3GiB'\nclouds = { west = {}, east = {} }";

    #[test]
    fn all_layers_read_back_as_the_same_configuration_and_a_restore_leaves_out_only_the_deployment() {
        let file = ClusterFile::parse(&format!("{PORTABLE}{DEPLOYMENT}")).unwrap();
        let (name, encoded) = file.context_variable();
        let context = [(name, encoded.as_str()), ("ONEBURST_POOLS_GPU_MAX", "5")];
        let (path, local) = (Path::new("config.toml"), Some("slurm.KillWait = 7\npools.day.image = 'other'"));
        let whole = Config::layers_as_one_file(context, path, local).unwrap();
        let in_force = Config::layered_with_text(context, path, local).unwrap();
        assert_eq!(ClusterFile::parse(&whole).unwrap().config, in_force);

        let expected = format!("{PORTABLE}slurm.KillWait = 7").replace("max = 4", "max = '5'");
        assert_eq!(portable(whole.parse().unwrap()), expected.parse().unwrap());
    }

    #[test]
    fn only_what_differs_from_the_new_deployment_is_restored() {
        let mut settings = "name = 'a'\npools = { w = { min = 1, max = 3 }, x.min = 1, y = {} }".parse().unwrap();
        set_first_job_id(&mut settings, 12);
        drop_repeats(&mut settings, &"name = 'a'\npools = { W = { min = 1, max = 2 }, x.min = 1 }".parse().unwrap());
        assert_eq!(settings, "pools = { w.max = 3, y = {} }\nslurm.FirstJobId = '12'".parse().unwrap());
        assert_eq!(first_job_id(&settings), Some(12));
    }
}
