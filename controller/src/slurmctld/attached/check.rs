//! `config check` and `config apply` on a site's own Slurm.

use std::collections::BTreeSet;

use oneburst_model::PoolName;
use oneburst_onegate::Context;
use similar::TextDiff;

use super::finding::Level;
use super::review::SiteReview;
use crate::config::{Losses, Review, Setup, check_settings};
use crate::store::attachment;

/// `pools` are those that Slurm has now.
pub async fn check(old: &Setup, new: &Setup, pools: &BTreeSet<PoolName>, context: &Context) -> anyhow::Result<Review> {
    let site = match &new.config.attach {
        Some(attach) => SiteReview::of(new, attach, pools).await,
        None => SiteReview::default(),
    };
    let earlier = &site.earlier;
    let content = site.content.as_ref().unwrap_or(earlier);
    let mut review = check_settings(Some(&old.config), new, context);
    let losses = Losses::between((&old.config, &earlier.as_files()), (&new.config, &content.as_files()), pools);
    review.errors.extend(losses.refusals(&attachment::slurm()?).await);
    let path = site.file.clone().unwrap_or_default().display().to_string();
    review.diff =
        TextDiff::from_lines(&earlier.0, &content.0).unified_diff().context_radius(1).header(&path, &path).to_string();
    for finding in &site.findings {
        match finding.level {
            Level::Obstacle => review.errors.push(finding.on_one_line().trim_end_matches('.').to_owned()),
            Level::Warning => review.warnings.push(finding.on_one_line()),
            Level::Note => {}
        }
    }
    if old.config.attach.as_ref().zip(new.config.attach.as_ref()).is_some_and(|(old, new)| old.port != new.port) {
        review
            .errors
            .push("VMs are given `attach.port` as they are made: to change it, detach and attach again".into());
    }
    Ok(review)
}
