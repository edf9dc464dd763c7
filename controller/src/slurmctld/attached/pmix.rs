//! Whether VMs have the site's PMIx. Each major version is a plugin of its own, and slurmd must have the one of srun.

use std::path::{Path, PathBuf};

use oneburst_cluster::{Attach, Config};

use super::finding::{Finding, Level};
use super::programs::{OnVms, on_vms, setting_with_paths};
use super::site_conf::SiteConf;
use crate::store::attachment::Attachment;

/// The one plugin of oneburst's own image.
const IMAGE_PLUGIN: &str = "pmix_v5";

pub async fn finding(config: &Config, attach: &Attach, site: &SiteConf, attachment: &Attachment) -> Option<Finding> {
    let runs_on_vms_too = |bin: &Path| on_vms(&bin.to_string_lossy(), config, attach) == OnVms::Present;
    if attachment.bin.as_deref().is_some_and(runs_on_vms_too) {
        return None;
    }
    let newest = attachment.slurm().pmix_plugins().await.ok()?.pop_last()?;
    judge(attach, site.get("MpiDefault").unwrap_or_default(), &newest)
}

/// `newest` is the plugin that `pmix` stands for at the site.
fn judge(attach: &Attach, mpi_default: &str, newest: &str) -> Option<Finding> {
    let plugin = if mpi_default.starts_with("pmix_") { mpi_default } else { newest };
    if plugin == IMAGE_PLUGIN || attach.in_image.contains(&PathBuf::from(plugin)) {
        return None;
    }
    let is_default = mpi_default.starts_with("pmix");
    let command = if is_default { "srun" } else { "srun --mpi=pmix" };
    let problem = format!(
        "the site's PMIx plugin is {plugin} and that of oneburst's image is {IMAGE_PLUGIN}, so `{command}` on the site's \
         own hosts would start no task on a VM"
    );
    let advice = format!(
        "Give the site {IMAGE_PLUGIN} too, or have users pass --mpi=pmi2. If the pools have an image with {plugin}, say so."
    );
    // An image with another release is not oneburst's, and may well have the plugin.
    let has_stock_image = attach.image_slurm == Attach::default().image_slurm;
    let level = if is_default && has_stock_image { Level::Obstacle } else { Level::Warning };
    let line = setting_with_paths("in_image", attach.in_image.iter().cloned().chain([plugin.into()]));
    Some(Finding::new(level, "pmix", problem).advising(advice).with_setting(line))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_pmix_is_an_obstacle_only_where_every_srun_would_fail() {
        let level = |attach: &Attach, default, newest| judge(attach, default, newest).map(|finding| finding.level);
        let stock = Attach::default();
        assert_eq!(level(&stock, "pmix", "pmix_v5"), None);
        assert_eq!(level(&stock, "pmix", "pmix_v4"), Some(Level::Obstacle));
        assert_eq!(level(&stock, "pmix_v3", "pmix_v5"), Some(Level::Obstacle));
        assert_eq!(level(&stock, "pmi2", "pmix_v4"), Some(Level::Warning));
        assert_eq!(level(&Attach { image_slurm: (25, 5), ..stock.clone() }, "pmix", "pmix_v4"), Some(Level::Warning));
        assert_eq!(level(&Attach { in_image: vec!["pmix_v4".into()], ..stock }, "pmix", "pmix_v4"), None);
    }
}
