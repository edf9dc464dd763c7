//! Settings that Slurm takes, and that would break configless Slurm, dynamic nodes or scaling.

use oneburst_cluster::Config;
use oneburst_model::CONTROLLER_HOST;

use super::slurm_conf::{Entry, Place};
use super::slurm_files::STATE_DIR;
use super::{SlurmOverrides, is_one_of, items};

const POWER_SAVING: &str = "Slurm's power saving would work against oneburst's scaling; set a pool's `idle_timeout`";
const WORKERS_RELY_ON_IT: &str = "workers find the one controller by its own name and the standard ports";
const DAEMONS_RELY_ON_IT: &str = "the agents set the daemons up for their own value";

const REFUSED_KEYS: [(&[&str], &str); 5] = [
    (&["ClusterName"], "set `name` instead"),
    (&["ControlMachine", "ControlAddr", "BackupController", "BackupAddr", "SlurmctldAddr"], WORKERS_RELY_ON_IT),
    (&["NodeName", "NodeSet", "DownNodes", "FrontendName"], "nodes come and go with the VMs of [pools]"),
    (&["PartitionName"], "describe a partition under [partitions.NAME]"),
    (&["SuspendProgram", "ResumeProgram", "SuspendTime", "PowerDownOnIdle"], POWER_SAVING),
];

/// Keys that may only repeat what holds anyway, so that lines from another cluster's slurm.conf can be kept.
const FIXED_VALUES: [(&str, &[&str], &str); 10] = [
    ("SlurmctldHost", &[CONTROLLER_HOST], WORKERS_RELY_ON_IT),
    ("SlurmctldPort", &["6817"], WORKERS_RELY_ON_IT),
    ("SlurmdPort", &["6818"], WORKERS_RELY_ON_IT),
    ("AuthType", &["auth/munge"], DAEMONS_RELY_ON_IT),
    ("CredType", &["cred/munge"], DAEMONS_RELY_ON_IT),
    ("SlurmUser", &["slurm"], DAEMONS_RELY_ON_IT),
    ("SlurmdUser", &["root"], DAEMONS_RELY_ON_IT),
    ("StateSaveLocation", &[STATE_DIR], DAEMONS_RELY_ON_IT),
    ("SelectType", &["select/cons_tres"], "dynamic nodes need it"),
    (
        "TopologyPlugin",
        &["topology/default", "topology/flat", "topology/none"],
        "the others need every node's name in advance",
    ),
];

const REFUSED_OPTIONS: [(&str, &[&str], &str); 4] = [
    ("SlurmctldParameters", &["cloud_dns"], "workers are in no DNS, and are reached at the address they join from"),
    ("CommunicationParameters", &["DisableIPv4"], "workers reach the controller over IPv4"),
    ("CommunicationParameters", &["NoInAddrAny", "NoCtldInAddrAny"], "the agents watch the daemons over loopback"),
    (
        "SlurmdParameters",
        &["numa_node_as_socket", "l3cache_as_socket"],
        "workers report the kernel's sockets; give the VM a socket for each NUMA node instead",
    ),
];

/// Programs that Slurm does not send to workers.
const LOCAL_PROGRAMS: [&str; 13] = [
    "EpilogSlurmctld",
    "HealthCheckProgram",
    "MailProg",
    "PrologSlurmctld",
    "ResvEpilog",
    "ResvProlog",
    "SlurmctldPrimaryOffProg",
    "SlurmctldPrimaryOnProg",
    "SrunEpilog",
    "SrunProlog",
    "TaskEpilog",
    "TaskProlog",
    "UnkillableStepProgram",
];
const RUN_ON_WORKERS: [&str; 4] = ["HealthCheckProgram", "TaskEpilog", "TaskProlog", "UnkillableStepProgram"];

/// `cgroups` says whether the VMs have them.
pub fn refusals(config: &Config, overrides: &SlurmOverrides, cgroups: bool) -> Vec<String> {
    let mut refusals: Vec<_> = overrides.settings.iter().filter_map(|(key, value)| refusal(key, value)).collect();
    for path in &overrides.private_files {
        refusals.push(format!(
            "not every user may read {}, but every user can read what Slurm is given of it: move any secret out of it, \
             and run `chmod o+r` on it",
            path.display()
        ));
    }
    for (name, partition) in &config.partitions {
        let refused = partition.settings.iter().filter_map(|(key, value)| refusal_in_a_partition(key, value));
        refusals.extend(refused.map(|refusal| format!("partition {name}: {refusal}")));
    }
    let needed: u32 = config.pools.values().map(|pool| pool.max.map_or(pool.min, |max| 2 * max)).sum();
    if overrides
        .get("MaxNodeCount")
        .and_then(|count| count.parse::<u32>().ok())
        .is_some_and(|count| count < needed.max(1))
    {
        refusals.push(format!("MaxNodeCount must be at least {needed}, for the workers and their placeholders"));
    }
    for key in ["ProctrackType", "TaskPlugin", "JobAcctGatherType"].into_iter().filter(|_| !cgroups) {
        let needs_them = overrides.get(key).is_some_and(|plugins| plugins.contains("cgroup"));
        refusals.extend(needs_them.then(|| format!("{key} names a cgroup plugin, and these VMs have no cgroups")));
    }
    refusals
}

pub fn is_refused(Entry { place, key, value }: &Entry) -> bool {
    match place {
        Place::SlurmConf => refusal(key, value).is_some(),
        Place::Partition(_) => refusal_in_a_partition(key, value).is_some(),
        Place::CgroupConf => false,
    }
}

fn refusal_in_a_partition(key: &str, value: &str) -> Option<String> {
    if is_one_of(key, &["Nodes"]) {
        Some("Nodes cannot be set, since nodes come and go: list `pools`".to_owned())
    } else {
        refusal(key, value)
    }
}

fn refusal(key: &str, value: &str) -> Option<String> {
    if let Some((_, why)) = REFUSED_KEYS.iter().find(|(keys, _)| is_one_of(key, keys)) {
        return Some(format!("{key} cannot be set: {why}"));
    }
    if let Some((_, allowed, why)) = FIXED_VALUES.iter().find(|(known, ..)| known.eq_ignore_ascii_case(key)) {
        return (!allowed.contains(&value)).then(|| format!("{key} must be {}: {why}", allowed[0]));
    }
    if is_one_of(key, &LOCAL_PROGRAMS) && !value.starts_with('/') {
        return Some(format!("{key} must be a path from /"));
    }
    REFUSED_OPTIONS.iter().filter(|(known, ..)| known.eq_ignore_ascii_case(key)).find_map(|(_, options, why)| {
        items(value)
            .find(|option| is_one_of(option, options))
            .map(|option| format!("{key} cannot have {option}: {why}"))
    })
}

pub fn warnings(overrides: &SlurmOverrides) -> Vec<String> {
    let warning = |(key, value): &(String, String)| {
        let is_missing = !value.contains(['*', '?']) && !std::path::Path::new(value).exists();
        if is_one_of(key, &RUN_ON_WORKERS) {
            let missing = if is_missing { " is missing on the controller, and" } else { "" };
            Some(format!("{key} {value}{missing} is not sent to workers: put it in their image or on a shared mount"))
        } else if is_one_of(key, &LOCAL_PROGRAMS) {
            is_missing.then(|| format!("{key} {value} is missing"))
        } else {
            is_one_of(key, &["JobCompPass"]).then(|| format!("every user can read {key} in slurm.conf"))
        }
    };
    overrides.settings.iter().filter_map(warning).collect()
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::*;

    fn refused(file: &str) -> String {
        let config = ClusterFile::parse(file).unwrap().config;
        let overrides = SlurmOverrides::read(tempfile::tempdir().unwrap().path(), &config.slurm).unwrap();
        refusals(&config, &overrides, false).join("\n")
    }

    #[test]
    fn what_would_break_the_cluster_is_refused_with_the_reason() {
        for (file, reason) in [
            ("slurm.selecttype = 'select/linear'", "dynamic nodes"),
            ("slurm.SlurmctldParameters = 'rl_enable, Cloud_DNS'", "no DNS"),
            ("partitions.p.suspendtime = 5", "power saving"),
            ("partitions.p.NODES = 'a'", "list `pools`"),
            ("pools.w.max = 8\nslurm.MaxNodeCount = 8", "at least 16"),
            ("slurm.TaskPlugin = 'task/cgroup'", "no cgroups"),
        ] {
            assert!(refused(file).contains(reason), "{file}: {}", refused(file));
        }
    }

    #[test]
    fn a_file_that_not_every_user_may_read_is_not_published() {
        for (slurm, name) in [("Prolog = 'file'", "file"), ("Include = 'file'", "file"), ("", "job_submit.lua")] {
            let dir = tempfile::tempdir().unwrap();
            std::fs::write(dir.path().join(name), "#!/bin/sh\n").unwrap();
            std::fs::set_permissions(dir.path().join(name), std::os::unix::fs::PermissionsExt::from_mode(0o700))
                .unwrap();
            let config = ClusterFile::parse(&format!("[slurm]\n{slurm}")).unwrap().config;
            let overrides = SlurmOverrides::read(dir.path(), &config.slurm).unwrap();
            let problem = refusals(&config, &overrides, false).concat();
            assert!(problem.contains(name) && problem.contains("chmod o+r"), "{problem}");
        }
    }

    #[test]
    fn a_setting_may_repeat_what_oneburst_needs() {
        assert_eq!(refused("[slurm]\nSelectType = 'select/cons_tres'\nSlurmctldPort = 6817"), "");
    }
}
