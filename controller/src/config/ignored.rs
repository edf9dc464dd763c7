//! Settings that the controller runs with, and that have no effect or perhaps not the one that was meant.

use oneburst_cluster::{Config, Pool, ProviderKind, SlurmKind};

/// `deployed` is what the cluster was deployed with, before the controller's own file.
pub fn warnings(config: &Config, deployed: &Config) -> Vec<String> {
    let mut warnings = config.ignored_inputs();
    warnings.extend(config.ambiguous_hours());
    let is_managed = config.slurm_kind() == SlurmKind::Managed;
    for (name, _) in config.pools.iter().filter(|(_, pool)| is_managed && !pool.burst_after.is_zero()) {
        warnings.push(format!(
            "pools.{name}.burst_after is ignored: without [attach], there are no other nodes to wait for"
        ));
    }
    // With OneFlow, only `deploy` can schedule the copies too.
    let uses_oneflow = config.provider() == ProviderKind::OneFlow;
    let disks_of = |layers: &Config| {
        let state = layers.state.clone().unwrap_or_default();
        (state.home, state.size, state.datastore, uses_oneflow.then_some(state.copy_every))
    };
    if disks_of(config) != disks_of(deployed) {
        warnings.push(
            "[state] is ignored in the controller's own file: only `oneburst deploy` makes and grows disks".to_owned(),
        );
    }
    if !uses_oneflow {
        return warnings;
    }
    for (name, pool) in &config.pools {
        let earlier = deployed.pool(name.as_str()).cloned().unwrap_or_default();
        let in_the_template =
            "a pool's VMs are as OpenNebula's templates make them, which only `oneburst deploy` changes";
        let ignored = changed_in_the_template(pool, &earlier).map(|key| (key, in_the_template));
        let by_hand = "the controller resizes only a pool that has a `max`";
        let ignored = ignored.chain((pool.max.is_none() && pool.min != earlier.min).then_some(("min", by_hand)));
        warnings.extend(ignored.map(|(key, why)| format!("pools.{name}.{key} is ignored: {why}")));
    }
    let is_new = |(name, value): &(&String, &String)| deployed.inputs.get(*name) != Some(value);
    for (name, _) in config.inputs.iter().filter(|(name, _)| !name.starts_with("ONEAPP_")).filter(is_new) {
        warnings.push(format!(
            "the input {name} is ignored: it goes into the VMs' context only when a cluster is deployed"
        ));
    }
    warnings
}

fn changed_in_the_template(pool: &Pool, earlier: &Pool) -> impl Iterator<Item = &'static str> {
    let keys = [
        ("cpus", pool.cpus != earlier.cpus),
        ("memory", pool.memory != earlier.memory),
        ("gpus", pool.gpus != earlier.gpus),
        ("template", pool.template != earlier.template),
    ];
    keys.into_iter().filter(|(_, has_changed)| *has_changed).map(|(key, _)| key)
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::*;

    #[test]
    fn only_what_takes_a_deploy_is_ignored_of_the_state() {
        let config = |file: &str| ClusterFile::parse(file).unwrap().config;
        let is_ignored = |own: &str, deployed: &str| !warnings(&config(own), &config(deployed)).is_empty();
        assert!(is_ignored("state.home = '1TiB'", "") && is_ignored("state.copy_every = '1h'", ""));
        assert!(!is_ignored("state.copy_every = '1h'\n[clouds.a]", "[clouds.a]"));
        assert!(!is_ignored("state.keep = false", "") && !is_ignored("[clouds.a]\n[attach]", ""));
    }
}
