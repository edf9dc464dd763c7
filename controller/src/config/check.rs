//! Judges a setup without putting it in force.

use std::collections::BTreeSet;

use oneburst_cluster::Config;
use oneburst_model::PoolName;
use oneburst_onegate::Context;
use oneburst_services::ClusterServices;
use oneburst_slurm::Slurm;

use super::disruption::Losses;
use super::file_record::FileRecord;
use super::installed::Installation;
use super::slurm_conf::{self, Sources};
use super::slurm_verdict::SlurmJudge;
use super::{Review, Setup, SlurmOverrides, changes, clouds, objections, rules};

/// The part of a check that is the same on any Slurm: oneburst's own settings.
pub fn check_settings(old: Option<&Config>, new: &Setup, context: &Context) -> Review {
    let errors = [clouds::refusals(&new.config, context), new.config.ambiguous_hours()].concat();
    let mut warnings = new.ignored.clone();
    warnings.retain(|warning| !errors.contains(warning));
    warnings.extend(old.into_iter().flat_map(|old| changes::warnings(old, &new.config)));
    let changes = changes::settings(old.unwrap_or(&Config::default()), &new.config);
    Review { changes, diff: String::new(), warnings, errors }
}

/// The whole check for a managed slurmctld. `old` is the accepted setup, if there is one.
pub async fn check(
    slurm: &Slurm,
    old: Option<&Setup>,
    record: &FileRecord,
    new: &Setup,
    pools: &BTreeSet<PoolName>,
    context: &Context,
) -> Review {
    let config = &new.config;
    let overrides = new.overrides();
    let old = old.map(|old| &old.config);
    let on_disk = record.on_disk();
    let mut review = check_settings(old, new, context);
    review.warnings.extend([overrides.warnings.clone(), rules::warnings(overrides)].concat());
    review.errors.extend(rules::refusals(config, overrides, slurm_conf::has_cgroups()));
    if let Some(old) = old {
        if on_disk.values_of("TmpFS").pop().as_deref() != overrides.get("TmpFS") {
            review
                .warnings
                .push("TmpFS is measured as a worker joins, and Slurm drains those whose new one is smaller".into());
        }
        // A new cluster starts in spite of a wrong input, so only a change is refused for one.
        let known = ClusterServices::input_error(old);
        review.errors.extend(ClusterServices::input_error(config).filter(|error| known.as_ref() != Some(error)));
    }
    for name in config
        .worker_pools()
        .map(|(name, _)| name)
        .filter(|name| !pools.iter().any(|pool| pool.as_str().eq_ignore_ascii_case(name.as_str())))
    {
        review.warnings.push(format!("pool {name} has no effect, since the service has no role of that name"));
    }
    if let Some(name) =
        on_disk.values_of("ClusterName").into_iter().find(|name| !name.eq_ignore_ascii_case(&config.name))
    {
        review
            .errors
            .push(format!("`name` must stay {name}: slurmctld will not start on the state of another cluster"));
    }
    let shapes = on_disk.shapes();
    let sources = Sources::new(new, pools, &shapes, record.needs());
    let candidate = match sources.files() {
        Ok(candidate) => candidate,
        Err(error) => {
            review.errors.push(error.to_string());
            return review;
        }
    };
    review.diff = changes::diff(on_disk, &candidate);

    // Most clusters start with none of the administrator's settings, and need not wait for a trial of oneburst's own.
    if *overrides != SlurmOverrides::default() || !config.partitions.is_empty() {
        let installation = Installation::find(overrides);
        match &installation {
            Some(installation) => review.errors.extend(installation.refusals(overrides)),
            None => review.warnings.push("plugins and options were not checked: set PluginDir".to_owned()),
        }
        let judge = SlurmJudge { slurm, accounting: config.accounting };
        if let Err(error) = objections::collect(&judge, &sources, installation.as_ref(), &mut review).await {
            review.errors.push(format!("cannot have Slurm try it: {error:#}"));
        }
    }
    if let Some(old) = old {
        review.errors.extend(Losses::between((old, on_disk), (config, &candidate), pools).refusals(slurm).await);
    }
    review
}
