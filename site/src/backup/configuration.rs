//! The controller's layers of configuration as one file, which gives another controller the same settings.

use oneburst_cluster::{Config, Pool, Schedule, Settings, SoftwareSettings};
use toml::{Table, Value};

/// The configuration as one cluster file, less what belongs to one deployment: its clouds with their images and
/// templates, the sizes in OneFlow's templates, and inputs that are not oneburst's.
pub fn as_one_file(config: &Config) -> String {
    let inputs = config.inputs.iter().filter(|(name, value)| name.starts_with("ONEAPP_") && !value.is_empty());
    let partitions = config.partitions.iter().map(|(name, partition)| {
        (name, table(settings(&partition.settings).chain([("pools", list(&partition.pools))])))
    });
    let token = config.dashboard.token.as_deref().map(|token| ("token", token.into()));
    let file = [
        ("name", config.name.as_str().into()),
        ("accounting", config.accounting.into()),
        ("grow_before_preempting", config.grow_before_preempting.into()),
        ("time_zone", config.time_zone.to_string().into()),
        ("budget", table(config.budget.monthly.map(|limit| ("monthly", limit.into())).into_iter())),
        ("controller", table(software(&config.controller))),
        (
            "scripts",
            table(
                config.scripts.iter().map(|(name, it)| (name, table([("text", it.text.as_str().into())].into_iter()))),
            ),
        ),
        ("pools", table(config.worker_pools().map(|(name, it)| (name, pool(it, !config.clouds.is_empty()))))),
        ("inputs", table(inputs.map(|(name, value)| (name, value.as_str().into())))),
        ("slurm", table(settings(&config.slurm))),
        ("partitions", table(partitions)),
        ("dashboard", table([("listen", config.dashboard.place().into())].into_iter().chain(token))),
    ];
    let mounts = Value::try_from(&config.mounts).ok().filter(|_| !config.mounts.is_empty());
    let mail = config.mail.as_ref().and_then(|mail| Some(("mail", Value::try_from(mail).ok()?)));
    let file = file.into_iter().chain(mounts.map(|mounts| ("mounts", mounts))).chain(mail);
    Table::from_iter(file.map(|(key, value)| (key.to_owned(), value))).to_string()
}

fn pool(pool: &Pool, with_size: bool) -> Value {
    let always = [
        ("min", pool.min.into()),
        ("idle_timeout", format!("{}s", pool.idle_timeout.as_secs()).into()),
        ("boot_timeout", format!("{}s", pool.boot_timeout.as_secs()).into()),
        ("features", list(&pool.features)),
        ("price", pool.price.into()),
        ("schedule", Value::Array(pool.schedule.iter().map(schedule).collect())),
    ];
    let (max, binding) =
        (pool.max.map(|max| ("max", max.into())), pool.cpu_bind.map(|it| ("cpu_bind", it.as_str().into())));
    let size = [
        pool.cpus.map(|cpus| ("cpus", cpus.into())),
        pool.memory.map(|memory| ("memory", format!("{}MiB", memory.mib()).into())),
        Some(("gpus", pool.gpus.into())),
    ];
    table(
        always
            .into_iter()
            .chain(software(&pool.software()))
            .chain(max)
            .chain(binding)
            .chain(size.into_iter().flatten().filter(|_| with_size)),
    )
}

fn software(settings: &SoftwareSettings) -> impl Iterator<Item = (&'static str, Value)> + use<> {
    let timeout = format!("{}s", settings.setup_timeout.as_secs());
    let always = [("packages", list(&settings.packages)), ("setup_timeout", timeout.into())];
    always.into_iter().chain(settings.setup.clone().map(|name| ("setup", name.into())))
}

fn schedule(schedule: &Schedule) -> Value {
    let zone = schedule.time_zone.as_ref().map(|zone| ("time_zone", zone.to_string().into()));
    table([("when", schedule.when.to_string().into()), ("min", schedule.min.into())].into_iter().chain(zone))
}

fn settings(settings: &Settings) -> impl Iterator<Item = (&str, Value)> {
    settings.iter().map(|(key, value)| (key, value.into()))
}

fn list(items: &[impl ToString]) -> Value {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().into()
}

fn table(pairs: impl Iterator<Item = (impl ToString, Value)>) -> Value {
    Value::Table(pairs.map(|(key, value)| (key.to_string(), value)).collect())
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::*;

    #[test]
    fn the_file_reads_back_as_the_same_configuration() {
        let text = r##"
            name = "north"
            accounting = true
            pools.gpu = { min = 1, max = 4, idle_timeout = "90s", features = ["a"], cpu_bind = "core" }
            pools.fixed.min = 2
            pools.day = { max = 2, price = 0.25, schedule = [{ when = "Fri 22-6", min = 2, time_zone = "Asia/Tokyo" }] }
            time_zone = "Europe/Berlin"
            budget.monthly = 500
            controller = { packages = ["git"], setup = "a.sh", setup_timeout = "1h" }
            pools.r = { packages = ["r-base", "g++"], setup = "a.sh" }
            scripts."a.sh".text = "#!/bin/sh"
            mail = { relay = "mx:587", from = "a@b", user = "c", password = " d " }
            dashboard = { listen = "0.0.0.0:9000", token = "sixteen-letters-long" }
            inputs.ONEAPP_LDAP_ADMIN_PASSWORD = "007 \"$\\ é"
            mounts = [{ path = "/apps", source = "nas:/apps", options = "ro" }]
            slurm.TaskPluginParam = "Cores"
            partitions.debug = { pools = ["gpu"], MaxTime = "30" }"##;
        let config = ClusterFile::parse(text).unwrap().config;
        assert_eq!(ClusterFile::parse(&as_one_file(&config)).unwrap().config, config);
    }
}
