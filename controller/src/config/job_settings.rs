//! Adds to Slurm's configuration what keeps a job's results from being lost, and its leftovers from the next user.
//!
//! Slurm takes one `TaskProlog` and one job_submit.lua, so oneburst's own run the administrator's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use oneburst_cluster::Config;
use oneburst_model::PoolName;
use oneburst_model::job_hooks::{self, CHECK, CLEANUP, PRIVATE_TMP_CONF, PRIVATE_TMP_FILE, PRIVATE_TMP_PLUGIN};
use oneburst_planner::Shapes;
use oneburst_slurm::{ConfLine, NO_GPU_FEATURE};

use super::installed::Installation;
use super::slurm_files::SlurmFiles;
use super::{Pair, SlurmOverrides, is_one_of, items};

/// The settings that give each job its own temporary folders, and let it adopt its owner's SSH sessions. Neither may
/// come into force under a running job.
pub const ISOLATION: [(&str, &str); 2] = [("PrologFlags", "Contain"), ("JobContainerType", PRIVATE_TMP_PLUGIN)];

/// Where slurmd keeps the files that slurmctld serves.
const SERVED_DIR: &str = "/run/slurm/conf";
const SUBMIT_FILTER: &str = "job_submit.lua";
/// Folders that every worker has one of its own of, unless the cluster mounts something there.
const LOCAL_FOLDERS: [&str; 6] = ["/root", "/tmp", "/var/tmp", "/dev/shm", "/etc", "/run"];
/// The names of the users who are locked or have expired, one to a line.
const DENIED_USERS_FILE: &str = "/etc/security/oneburst-denied-users";

/// Exists while the agent reconfigures Slurm.
pub const RECONFIGURING_FILE: &str = "/run/oneburst/reconfiguring";
/// What a job is told if its partition has too few nodes up.
pub const BOOT_NOTICE_FILE: &str = "/run/oneburst/boot-notice";

/// Slurm can be built without Lua. Workers then still fail the jobs that the filter would have refused.
static HAS_LUA: LazyLock<bool> = LazyLock::new(|| {
    Installation::find(&SlurmOverrides::default())
        .is_some_and(|slurm| !slurm.lacks_a_plugin_for("JobSubmitPlugins", "lua"))
});

/// Whether these files have [`ISOLATION`], or the administrator's own values for it.
pub fn has_isolation(files: &SlurmFiles) -> bool {
    let contains_jobs = files.values_of("PrologFlags").iter().any(|flags| job_hooks::contains_jobs(flags));
    contains_jobs && !files.values_of("JobContainerType").is_empty()
}

/// Slurm refuses `Contain` beside this value of the administrator's `PrologFlags`.
pub fn rules_out_isolation(prolog_flags: &str) -> bool {
    items(prolog_flags).any(|flag| is_one_of(flag, &["NoHold"]))
}

/// Allows `srun --x11` where jobs are contained. slurmctld does not start with that flag beside `proctrack/linuxproc`.
pub fn allow_x11(settings: &mut [Pair]) {
    let tracks_by_cgroup = |(key, value): &Pair| is_one_of(key, &["ProctrackType"]) && value.ends_with("cgroup");
    if !settings.iter().any(tracks_by_cgroup) {
        return;
    }
    for (_, flags) in settings.iter_mut().filter(|(key, _)| is_one_of(key, &["PrologFlags"])) {
        if job_hooks::contains_jobs(flags) && !items(flags).any(|flag| is_one_of(flag, &["X11"])) {
            flags.push_str(",X11");
        }
    }
}

/// `settings` and `files` already have the administrator's own.
pub fn add(settings: &mut Vec<Pair>, files: &mut BTreeMap<String, String>, config: &Config) {
    add_scripts(settings, files);
    files.entry(PRIVATE_TMP_FILE.to_owned()).or_insert_with(|| PRIVATE_TMP_CONF.to_owned());
    if *HAS_LUA {
        add_submit_filter(settings, files, config);
    }
}

/// Has the submit filter keep jobs that use no GPU off the VMs that have one, in each partition that has both kinds.
pub fn keep_off_gpus(
    files: &mut BTreeMap<String, String>,
    partitions: &[ConfLine],
    config: &Config,
    pools: &BTreeSet<PoolName>,
    shapes: &Shapes,
) {
    let has_gpus =
        |pool: &PoolName| shapes.iter().any(|(name, learned)| name.pool == *pool && !learned.shape.gpus.is_empty());
    // Without placeholders, Slurm would refuse a job that only such a pool can run.
    let has_placeholders = |pool: &PoolName| config.pool(pool.as_str()).is_some_and(|pool| pool.max > Some(0));
    let mut mixed = Vec::new();
    for line in partitions {
        let value = |key: &str| line.get(key).unwrap_or_default();
        let is_member = |pool: &&PoolName| value("Nodes").split(',').any(|set| set == "ALL" || set == pool.node_set());
        let (with_gpus, without): (Vec<&PoolName>, Vec<&PoolName>) =
            pools.iter().filter(is_member).partition(|pool| has_gpus(pool));
        if !with_gpus.is_empty() && !without.is_empty() && with_gpus.into_iter().all(has_placeholders) {
            mixed.push(format!("[{:?}] = true", value("PartitionName")));
        }
    }
    if let Some(script) = files.get_mut(SUBMIT_FILTER).filter(|_| *HAS_LUA && !mixed.is_empty()) {
        *script += &format!("\nmixed_partitions = {{ {} }}\nno_gpu_feature = \"{NO_GPU_FEATURE}\"\n", mixed.join(", "));
    }
}

fn take(settings: &mut Vec<Pair>, key: &str) -> Option<String> {
    let position = settings.iter().position(|(known, _)| known.eq_ignore_ascii_case(key))?;
    Some(settings.remove(position).1)
}

/// They come after the administrator's scripts, which may make a job's folder or save its temporary files.
fn add_scripts(settings: &mut Vec<Pair>, files: &mut BTreeMap<String, String>) {
    let given_task_prolog = take(settings, "TaskProlog");
    files.insert(CHECK.to_owned(), job_hooks::check_script(given_task_prolog.as_deref(), None));
    files.insert(CLEANUP.to_owned(), job_hooks::cleanup_script(None));
    settings.push(("Prolog".to_owned(), CHECK.to_owned()));
    settings.push(("TaskProlog".to_owned(), format!("{SERVED_DIR}/{CHECK}")));
    settings.push(("Epilog".to_owned(), CLEANUP.to_owned()));
}

fn add_submit_filter(settings: &mut Vec<Pair>, files: &mut BTreeMap<String, String>, config: &Config) {
    let listed_plugins = take(settings, "JobSubmitPlugins").unwrap_or_default();
    let mut plugins: Vec<_> = items(&listed_plugins).collect();
    let lists_lua = plugins.iter().any(|plugin| is_one_of(plugin, &["lua", "job_submit/lua"]));
    if !lists_lua {
        plugins.push("lua");
    }
    settings.push(("JobSubmitPlugins".to_owned(), plugins.join(",")));

    let mut script = String::new();
    if let Some(given_script) = files.get(SUBMIT_FILTER).filter(|_| lists_lua) {
        // In a function, the administrator's script may end in `return`. Its lines keep their numbers in Lua's messages.
        let comment = if given_script.starts_with('#') { "--" } else { "" };
        script = format!("local function load_site_script(...) {comment}{given_script}\nend\nload_site_script()\n\n");
    }
    let has_no_mount = |folder: &&str| !config.mounts.iter().any(|mount| mount.path.starts_with(Path::new(folder)));
    let folders: Vec<_> =
        LOCAL_FOLDERS.into_iter().filter(has_no_mount).map(|folder| format!("\"{folder}\"")).collect();
    script += &format!("local local_folders = {{ {} }}\n", folders.join(", "));
    script += &format!("local denied_users_file = \"{DENIED_USERS_FILE}\"\n");
    script += &format!("local reconfiguring_file = \"{RECONFIGURING_FILE}\"\n");
    script += &format!("local boot_notice_file = \"{BOOT_NOTICE_FILE}\"\n");
    script += include_str!("job_submit.lua");
    files.insert(SUBMIT_FILTER.to_owned(), script);
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::*;

    fn pairs(lines: &[(&str, &str)]) -> Vec<Pair> {
        lines.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }

    #[test]
    fn x11_is_allowed_only_where_slurm_takes_it_and_it_turns_no_isolation_on() {
        for (proctrack, flags, expected) in [
            ("proctrack/cgroup", "Contain", "Contain,X11"),
            ("proctrack/cgroup", "Contain,x11", "Contain,x11"),
            ("proctrack/cgroup", "NoHold", "NoHold"),
            ("proctrack/linuxproc", "Contain", "Contain"),
        ] {
            let mut settings = pairs(&[("proctracktype", proctrack), ("PrologFlags", flags)]);
            allow_x11(&mut settings);
            assert_eq!(settings[1].1, expected);
        }
    }

    #[test]
    fn the_sites_scripts_run_first_and_its_task_prolog_runs_from_oneburst_s() {
        let mut settings = pairs(&[("Prolog", "prolog-1-a"), ("taskprolog", "/opt/mine"), ("Epilog", "epilog-1-b")]);
        let mut files = BTreeMap::new();
        add_scripts(&mut settings, &mut files);
        let task_prolog = "/run/slurm/conf/oneburst-job-check";
        let own = [("Prolog", CHECK), ("TaskProlog", task_prolog), ("Epilog", CLEANUP)];
        assert_eq!(settings, [pairs(&[("Prolog", "prolog-1-a"), ("Epilog", "epilog-1-b")]), pairs(&own)].concat());
        assert!(files[CHECK].contains("site_task_prolog='/opt/mine'"));
    }

    #[test]
    fn the_sites_filter_runs_only_if_it_is_switched_on_and_a_mount_is_no_local_folder() {
        let config = ClusterFile::parse("[[mounts]]\npath = '/root/work'\nsource = 'nas:/work'").unwrap().config;
        for (plugins, expected, runs_the_sites) in
            [("throttle", "throttle,lua", false), ("job_submit/lua,throttle", "job_submit/lua,throttle", true)]
        {
            let mut settings = pairs(&[("JobSubmitPlugins", plugins)]);
            let mut files = BTreeMap::from([(SUBMIT_FILTER.to_owned(), "-- the site's".to_owned())]);
            add_submit_filter(&mut settings, &mut files, &config);
            assert_eq!(settings, pairs(&[("JobSubmitPlugins", expected)]));
            assert_eq!(files[SUBMIT_FILTER].contains("(...) -- the site's\n"), runs_the_sites);
            assert!(files[SUBMIT_FILTER].contains("local_folders = { \"/tmp\", "));
        }
    }
}
