//! The files with which Slurm checks a job before it starts on a worker, gives it its own temporary folders, and cleans
//! up after it. A managed slurmctld serves them to its workers. On a VM of an attached site, the agent writes them.

/// The name of the script that is both the last `Prolog` and the `TaskProlog`.
pub const CHECK: &str = "oneburst-job-check";
/// The name of the script that is the last `Epilog`.
pub const CLEANUP: &str = "oneburst-job-cleanup";

/// The value of `JobContainerType` that gives each job its own temporary folders. Slurm 25.11 renamed both the key and
/// the plugin, and still takes these names. Workers with an earlier release take no others.
pub const PRIVATE_TMP_PLUGIN: &str = "job_container/tmpfs";
pub const PRIVATE_TMP_FILE: &str = "job_container.conf";
/// The `BasePath` of [`PRIVATE_TMP_CONF`].
pub const PRIVATE_TMP_FOLDER: &str = "/var/spool/oneburst-job-tmp";
/// In a worker's context: the name of the disk that is to hold that folder, such as `vdb`.
pub const SCRATCH_VARIABLE: &str = "ONEBURST_SCRATCH_DISK";
/// With `Shared`, a running job also sees what is mounted after it has started. With `EntireStepInNS`, the files
/// that slurmstepd makes in /tmp for PMIx are in the job's, where its tasks look for them.
pub const PRIVATE_TMP_CONF: &str = "# Written by oneburst. Each job has its own of these folders, for as long as it runs.\n\
    AutoBasePath=true\nBasePath=/var/spool/oneburst-job-tmp Dirs=/tmp,/var/tmp,/dev/shm Shared=true \
    EntireStepInNS=true\n";

/// Slurm takes only one `TaskProlog`, so this script runs the site's. `slurm_bin` is the folder of Slurm's commands,
/// where that is not a usual one.
pub fn check_script(site_task_prolog: Option<&str>, slurm_bin: Option<&str>) -> String {
    let script =
        include_str!("job_hooks/check.sh").replacen("# keep_output.sh\n", include_str!("job_hooks/keep_output.sh"), 1);
    let script = with_variable(&script, "slurm_bin", slurm_bin);
    with_variable(&script, "site_task_prolog", site_task_prolog)
}

pub fn cleanup_script(slurm_bin: Option<&str>) -> String {
    with_variable(include_str!("job_hooks/cleanup.sh"), "slurm_bin", slurm_bin)
}

/// Whether a value of `PrologFlags` has `Contain`, or a flag that implies it. Only then does a job get the extern step
/// that holds its temporary folders and adopts its SSH sessions.
pub fn contains_jobs(prolog_flags: &str) -> bool {
    let implies_contain = |flag: &str| ["Contain", "X11", "RunInJob"].iter().any(|it| it.eq_ignore_ascii_case(flag));
    prolog_flags.split(',').map(str::trim).any(implies_contain)
}

/// Fills in a variable that the script sets to an empty string.
fn with_variable(script: &str, name: &str, value: Option<&str>) -> String {
    let quoted = value.unwrap_or_default().replace('\'', r"'\''");
    script.replacen(&format!("\n{name}=''\n"), &format!("\n{name}='{quoted}'\n"), 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sites_paths_stay_text_in_the_scripts() {
        let check = check_script(Some("/opt/it's $(here)"), Some("/opt/slurm/bin"));
        assert!(check.contains("\nsite_task_prolog='/opt/it'\\''s $(here)'\nslurm_bin='/opt/slurm/bin'\n"));
        assert!(cleanup_script(Some("/opt/slurm/bin")).contains("\nslurm_bin='/opt/slurm/bin'\n"));
    }

    #[test]
    fn some_prolog_flags_imply_contain() {
        assert_eq!(["Alloc, contain", "X11", "Alloc,NoHold", ""].map(contains_jobs), [true, true, false, false]);
    }
}
