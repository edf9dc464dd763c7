//! Judges a setup without putting it in force.

use std::collections::BTreeSet;

use oneburst_cluster::Config;
use oneburst_model::PoolName;
use oneburst_onegate::Context;
use oneburst_services::SiteServices;
use oneburst_slurm::Slurm;

use super::disruption::Losses;
use super::file_record::FileRecord;
use super::installed::Installation;
use super::slurm_conf::{self, Sources};
use super::slurm_files::SlurmFiles;
use super::slurm_verdict::SlurmJudge;
use super::{Review, Setup, SlurmOverrides, changes, clouds, objections, rules};

/// The part of a check on a site's own Slurm that is the same on any. `files` are oneburst's, before and after.
pub async fn check_change(
    slurm: &Slurm,
    old: &Config,
    new: &Setup,
    files: [&SlurmFiles; 2],
    pools: &BTreeSet<PoolName>,
    context: &Context,
) -> Review {
    let config = &new.config;
    let mut errors = clouds::refusals(config, context);
    errors.extend(Losses::between((old, files[0]), (config, files[1]), pools).refusals(slurm).await);
    let warnings = [new.ignored.clone(), changes::warnings(old, config)].concat();
    Review { changes: changes::settings(old, config), diff: String::new(), warnings, errors }
}

/// `old` is the accepted setup, if there is one.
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
    let mut review = Review {
        changes: changes::settings(old.unwrap_or(&Config::default()), config),
        diff: String::new(),
        warnings: [new.ignored.clone(), overrides.warnings.clone(), rules::warnings(overrides)].concat(),
        errors: [clouds::refusals(config, context), rules::refusals(config, overrides, slurm_conf::has_cgroups())]
            .concat(),
    };
    if let Some(old) = old {
        review.warnings.extend(changes::warnings(old, config));
        if on_disk.values_of("TmpFS").pop().as_deref() != overrides.get("TmpFS") {
            review
                .warnings
                .push("TmpFS is measured as a worker joins, and Slurm drains those whose new one is smaller".into());
        }
        // A new cluster starts in spite of a wrong input, so only a change is refused for one.
        let known = SiteServices::input_error(old);
        review.errors.extend(SiteServices::input_error(config).filter(|error| known.as_ref() != Some(error)));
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
