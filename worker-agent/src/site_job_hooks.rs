//! Adds oneburst's job hooks to the configuration that this VM has from an attached site. The site's own slurm.conf,
//! and so its own nodes, are left as they are.

use std::path::Path;

use oneburst_model::job_hooks::{self, CHECK, CLEANUP, PRIVATE_TMP_CONF, PRIVATE_TMP_FILE, PRIVATE_TMP_PLUGIN};
use oneburst_model::site_slurm::{CONF_DIR, SiteFile, SiteSlurm};

const CONTAINER_KEYS: [&str; 2] = ["JobContainerType", "NamespaceType"];

/// Whether the site's jobs have the extern step that private temporary folders need, and no such plugin of the site's.
pub fn allows_private_tmp(site: &SiteSlurm) -> bool {
    let has_own_plugin =
        CONTAINER_KEYS.iter().filter_map(|key| site.setting(key)).any(|plugin| !plugin.ends_with("none"));
    site.setting("PrologFlags").is_some_and(job_hooks::contains_jobs) && !has_own_plugin
}

/// `slurm_bin` is the folder of the site's own Slurm commands, if this VM has it.
pub fn added_to(site: &SiteSlurm, slurm_bin: Option<&Path>, has_private_tmp: bool) -> SiteSlurm {
    let slurm_bin = slurm_bin.and_then(Path::to_str);
    let mut with_hooks = site.clone();
    let mut add_file = |name: &str, mode, text: String| {
        let path = Path::new(CONF_DIR).join(name);
        with_hooks.files.retain(|file| file.path != path);
        with_hooks.files.push(SiteFile { path, mode, content: text.into() });
    };
    add_file(CHECK, 0o755, job_hooks::check_script(site.setting("TaskProlog"), slurm_bin));
    add_file(CLEANUP, 0o755, job_hooks::cleanup_script(slurm_bin));
    if has_private_tmp {
        add_file(PRIVATE_TMP_FILE, 0o644, PRIVATE_TMP_CONF.to_owned());
        CONTAINER_KEYS.iter().for_each(|key| with_hooks.remove_setting(key));
        with_hooks.settings.push(format!("JobContainerType={PRIVATE_TMP_PLUGIN}"));
    }
    with_hooks.remove_setting("TaskProlog");
    for (key, script) in [("Prolog", CHECK), ("TaskProlog", CHECK), ("Epilog", CLEANUP)] {
        with_hooks.settings.push(format!("{key}={CONF_DIR}/{script}"));
    }
    with_hooks
}
