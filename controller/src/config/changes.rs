//! Puts the difference between two setups into words.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use humantime::format_duration;
use oneburst_cluster::{Config, Mount, ParkBy, ProviderKind, Schedule, SoftwareSettings, VmSettings};
use oneburst_model::Feature;
use similar::TextDiff;

use super::slurm_files::{SLURM_DIR, SlurmFiles};

/// Keys that a worker reads once, as it joins.
const READ_AT_JOIN: [&str; 2] = ["features", "cpu_bind"];
/// Keys whose change starts a refresh.
const SOFTWARE: [&str; 2] = ["packages", "script"];
const TOKEN: &str = "dashboard.token";

/// oneburst's own settings, by their dotted keys. With OneFlow the size of a VM is left out, since it only goes into
/// templates.
fn flatten(config: &Config) -> BTreeMap<String, String> {
    let mut flat = BTreeMap::from([
        ("name".to_owned(), config.name.clone()),
        ("accounting".to_owned(), config.accounting.to_string()),
        ("grow_before_preempting".to_owned(), config.grow_before_preempting.to_string()),
        ("controller.standby".to_owned(), config.controller.standby.to_string()),
        ("time_zone".to_owned(), config.time_zone.to_string()),
        (
            "state.copy_every".to_owned(),
            format_duration(config.state.clone().unwrap_or_default().copy_every).to_string(),
        ),
        ("dashboard.listen".to_owned(), config.dashboard.place()),
    ]);
    flat.extend(config.dashboard.token.clone().map(|token| (TOKEN.to_owned(), token)));
    let allowed = config.firewall.as_ref().map(|firewall| serde_json::json!(firewall.allow).to_string());
    flat.extend(allowed.map(|allowed| ("firewall.allow".to_owned(), allowed)));
    flat.extend(config.budget.monthly.map(|limit| ("budget.monthly".to_owned(), limit.to_string())));
    for (name, pool) in &config.pools {
        let schedule: Vec<_> = pool.schedule.iter().map(Schedule::to_string).collect();
        let features: Vec<_> = pool.features.iter().map(Feature::as_str).collect();
        let values = [
            ("min", Some(pool.min.to_string())),
            ("max", pool.max.map(|max| max.to_string())),
            ("idle_timeout", Some(format_duration(pool.idle_timeout).to_string())),
            ("boot_timeout", Some(format_duration(pool.boot_timeout).to_string())),
            ("silence_timeout", Some(format_duration(pool.silence_timeout).to_string())),
            ("parked", Some(pool.parked.to_string())),
            ("park_by", Some(if pool.park_by == ParkBy::Suspend { "suspend" } else { "poweroff" }.to_owned())),
            ("burst_after", config.attach.as_ref().map(|_| format_duration(pool.burst_after).to_string())),
            ("features", Some(features.join(",")).filter(|list| !list.is_empty())),
            ("price", Some(pool.price.to_string())),
            ("parked_price", Some(pool.parked_price.to_string())),
            ("schedule", Some(schedule.join("; ")).filter(|list| !list.is_empty())),
            ("cpu_bind", pool.cpu_bind.map(|bind| bind.as_str().to_owned())),
        ];
        flat.extend(values.into_iter().filter_map(|(key, value)| Some((format!("pools.{name}.{key}"), value?))));
        flat.extend(of_software(config, &format!("pools.{name}"), &pool.software()));
    }
    flat.extend(of_software(config, "controller", &config.controller.software()));
    let mail = serde_json::json!(config.mail);
    flat.extend(mail.as_object().into_iter().flatten().map(|(key, value)| (format!("mail.{key}"), value.to_string())));
    for Mount { path, source, kind, options } in &config.mounts {
        flat.insert(
            format!("the mount of {}", path.display()),
            format!("{source} {kind} {}", options.join(",")).trim().to_owned(),
        );
    }
    let attach = serde_json::json!(config.attach);
    let attach = attach.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    flat.extend(attach.map(|(key, value)| (format!("attach.{key}"), value.to_string())));
    flat.extend(of_clouds(config).into_iter().filter_map(|(key, value)| Some((key, value?))));
    flat.extend(config.inputs.iter().map(|(key, value)| (format!("inputs.{key}"), value.clone())));
    flat
}

fn of_software(config: &Config, table: &str, settings: &SoftwareSettings) -> Vec<(String, String)> {
    let Some(software) = config.software(settings) else { return Vec::new() };
    let values = [
        ("packages", software.packages.iter().map(ToString::to_string).reduce(|all, next| format!("{all},{next}"))),
        ("setup", settings.setup.clone()),
        ("script", software.script),
        ("setup_timeout", Some(format_duration(settings.setup_timeout).to_string())),
    ];
    values.into_iter().filter_map(|(key, value)| Some((format!("{table}.{key}"), value?))).collect()
}

fn of_clouds(config: &Config) -> Vec<(String, Option<String>)> {
    fn list<T: ToString>(items: impl Iterator<Item = T>) -> Option<String> {
        items.map(|item| item.to_string()).reduce(|all, next| format!("{all},{next}"))
    }
    let mut flat = vec![("clouds".to_owned(), list(config.clouds.iter().map(|(name, _)| name)))];
    for (name, cloud) in config.clouds.iter() {
        let path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        let values = [
            ("endpoint", cloud.endpoint.clone()),
            ("auth", path(&cloud.auth)),
            ("ca", path(&cloud.ca)),
            ("network", cloud.network.clone()),
            ("image", cloud.image.clone()),
        ];
        flat.extend(values.map(|(key, value)| (format!("clouds.{name}.{key}"), value)));
    }
    if config.provider() == ProviderKind::OneFlow {
        return flat;
    }
    for (name, pool) in &config.pools {
        flat.push((format!("pools.{name}.clouds"), list(pool.clouds.iter())));
        flat.push((format!("pools.{name}.scratch"), list(pool.scratch.iter())));
        let own = pool.in_cloud.iter().map(|(cloud, settings)| (format!("in.{cloud}."), settings.clone()));
        for (place, VmSettings { cpus, memory, gpus, template, image }) in own.chain([(String::new(), pool.vms())]) {
            let values = [
                ("cpus", list(cpus.iter())),
                ("memory", list(memory.iter())),
                ("gpus", list(gpus.iter().filter(|gpus| **gpus > 0 || !place.is_empty()))),
                ("template", template),
                ("image", image),
            ];
            flat.extend(values.map(|(key, value)| (format!("pools.{name}.{place}{key}"), value)));
        }
    }
    flat
}

fn differing<'a>(old: &'a BTreeMap<String, String>, new: &'a BTreeMap<String, String>) -> BTreeSet<&'a String> {
    old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key)).collect()
}

pub fn settings(old: &Config, new: &Config) -> Vec<String> {
    let old = flatten(old);
    let new = flatten(new);
    let change = |key: &String| {
        let [from, to] = [&old, &new].map(|flat| flat.get(key).map_or("unset", String::as_str));
        // Some inputs are passwords.
        if key.starts_with("inputs.") || key.ends_with(".script") || [TOKEN, "mail.password"].contains(&key.as_str()) {
            format!("{key} changes")
        } else {
            format!("{key}: {from} -> {to}")
        }
    };
    differing(&old, &new).into_iter().map(change).collect()
}

pub fn warnings(old: &Config, new: &Config) -> Vec<String> {
    let warning = |key: &String| {
        let (pool, own_key) = key.strip_prefix("pools.")?.split_once('.')?;
        // With clouds, a pool that comes has no workers yet, and one that goes will have none.
        (new.provider() == ProviderKind::OneFlow || old.pool(pool).and(new.pool(pool)).is_some()).then_some(())?;
        if SOFTWARE.contains(&own_key) {
            return Some(format!("{key} changes, so the VMs of pool {pool} are replaced as they fall out of use"));
        }
        READ_AT_JOIN.contains(&own_key).then(|| {
            format!("{key} holds for workers that join later; `oneburst pool refresh {pool}` replaces the others")
        })
    };
    differing(&flatten(old), &flatten(new)).into_iter().filter_map(warning).collect()
}

pub fn diff(old: &SlurmFiles, new: &SlurmFiles) -> String {
    let of_file = |name: &String| {
        let path = format!("{SLURM_DIR}/{name}");
        let diff = TextDiff::from_lines(old.text(name), new.text(name));
        diff.unified_diff().context_radius(1).header(&path, &path).to_string()
    };
    differing(&old.0, &new.0).into_iter().map(of_file).collect()
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::*;

    #[test]
    fn a_change_to_parking_or_to_the_copies_of_the_disks_is_shown() {
        let config = |keys: &str| ClusterFile::parse(&format!("pools.w.max = 4\n{keys}\n[clouds.a]")).unwrap().config;
        for (keys, shown) in [
            ("pools.w.parked = 2", "pools.w.parked: 0 -> 2"),
            ("pools.w.park_by = 'poweroff'", "pools.w.park_by: suspend -> poweroff"),
            ("state.copy_every = '1h'", "state.copy_every: 1day -> 1h"),
        ] {
            assert_eq!(settings(&config(""), &config(keys)), [shown]);
        }
    }

    #[test]
    fn a_change_shows_both_values_unless_it_is_of_an_input() {
        let [old, new] =
            ["pools.w.max = 4\ninputs.ONEAPP_PASSWORD = 'a'", "pools.w.max = 2\ninputs.ONEAPP_PASSWORD = 'b'"]
                .map(|text| ClusterFile::parse(text).unwrap().config);
        assert_eq!(settings(&old, &new), ["inputs.ONEAPP_PASSWORD changes", "pools.w.max: 4 -> 2"]);
    }
}
