//! Writes Slurm's configuration.

use std::collections::BTreeSet;
use std::path::Path;

use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::{LOCAL_GRES_FILE, LOG_DIR};
use oneburst_cluster::{Config, Partition, Pool, ProviderKind, SlurmKind};
use oneburst_model::{CONTROLLER_HOST, PoolName, Subpool};
use oneburst_planner::{LearnedShape, Shapes};
use oneburst_slurm::{ConfLine, NO_GPU_FEATURE};

use super::slurm_files::{HEADER, MAIN_FILE, SHAPE, STATE_DIR, SlurmFiles};
use super::{Pair, Setup, SlurmOverrides, is_one_of, job_settings};

/// Lists to which the administrator's value is added.
const MERGED: [&str; 5] =
    ["SlurmctldParameters", "SchedulerParameters", "GresTypes", "AccountingStorageTRES", "PrologFlags"];

/// A partition's own value for either key of a pair replaces a default for the other.
const RIVALS: [[&str; 2]; 2] = [["DefMemPerCPU", "DefMemPerNode"], ["MaxMemPerCPU", "MaxMemPerNode"]];

#[derive(Debug, thiserror::Error)]
pub enum ConfError {
    #[error("partition {partition} names the pool {pool}, and the service has no such role")]
    NoSuchPool { partition: String, pool: PoolName },
}

/// One setting of the administrator's.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry<'a> {
    pub place: Place<'a>,
    pub key: &'a str,
    pub value: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place<'a> {
    SlurmConf,
    CgroupConf,
    Partition(&'a str),
}

/// Everything that the configuration is made from.
#[derive(Clone)]
pub struct Sources<'a> {
    config: &'a Config,
    overrides: &'a SlurmOverrides,
    pools: &'a BTreeSet<PoolName>,
    shapes: &'a Shapes,
    /// The settings that accounting, InfiniBand and the isolation of jobs need.
    needs: &'a [Pair],
    cgroups: bool,
    entries: Vec<Entry<'a>>,
}

/// Whether the VMs have cgroup v2, by which Slurm confines jobs.
pub fn has_cgroups() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

/// A `MaxNodeCount` with room to spare, for pools that are scaled by hand and so that it seldom has to change.
pub fn room_for_nodes(needed: u64) -> u64 {
    (needed + 2048).next_multiple_of(4096).min(65_536)
}

impl<'a> Sources<'a> {
    pub fn new(setup: &'a Setup, pools: &'a BTreeSet<PoolName>, shapes: &'a Shapes, needs: &'a [Pair]) -> Self {
        let config = &setup.config;
        let overrides = setup.overrides();
        let in_file = |place, pairs: &'a [Pair]| pairs.iter().map(move |(key, value)| Entry { place, key, value });
        let mut entries: Vec<_> = in_file(Place::SlurmConf, &overrides.settings)
            .chain(in_file(Place::CgroupConf, &overrides.cgroup))
            .collect();
        for (name, partition) in &config.partitions {
            entries.extend(partition.settings.iter().map(|(key, value)| Entry {
                place: Place::Partition(name),
                key,
                value,
            }));
        }
        Self { config, overrides, pools, shapes, needs, cgroups: has_cgroups(), entries }
    }

    pub fn entries(&self) -> &[Entry<'a>] {
        &self.entries
    }

    /// The same, with other settings in place of the administrator's.
    pub fn with_entries(&self, entries: Vec<Entry<'a>>) -> Self {
        Self { entries, ..self.clone() }
    }

    fn is_managed(&self) -> bool {
        self.config.slurm_kind() == SlurmKind::Managed
    }

    fn settings_in(&self, place: Place) -> Vec<(&'a str, &'a str)> {
        let is_there = |entry: &&Entry| match (entry.place, place) {
            (Place::Partition(own), Place::Partition(name)) => own.eq_ignore_ascii_case(name),
            (own, place) => own == place,
        };
        self.entries.iter().filter(is_there).map(|entry| (entry.key, entry.value)).collect()
    }

    pub fn files(&self) -> Result<SlurmFiles, ConfError> {
        // Each worker reads the file that gres.conf includes from its own disk.
        let gres_conf = format!("{HEADER}Include {LOCAL_GRES_FILE}\n");
        let mut settings = self.settings();
        let mut files = self.overrides.files.clone();
        job_settings::add(&mut settings, &mut files, self.config);
        job_settings::keep_off_gpus(&mut files, &self.partitions()?, self.config, self.pools, self.shapes);
        let own =
            [(MAIN_FILE, self.slurm_conf(&settings)?), ("cgroup.conf", self.cgroup_conf()), ("gres.conf", gres_conf)];
        files.extend(own.map(|(name, text)| (name.to_owned(), text)));
        Ok(SlurmFiles(files))
    }

    fn slurm_conf(&self, settings: &[Pair]) -> Result<String, ConfError> {
        let mut lines: Vec<_> = settings.iter().map(|(key, value)| ConfLine::new(key, value).to_string()).collect();
        for pool in self.pools {
            lines.push(String::new());
            lines.extend(self.placeholder_lines(pool));
            lines.push(ConfLine::new("NodeSet", pool.node_set()).with("Feature", pool).to_string());
        }
        lines.push(String::new());
        lines.extend(self.partitions()?.iter().map(ConfLine::to_string));
        Ok(format!("{HEADER}\n{}\n", lines.join("\n")))
    }

    fn cgroup_conf(&self) -> String {
        let confining = ["ConstrainCores", "ConstrainDevices", "ConstrainRAMSpace", "ConstrainSwapSpace"];
        let own =
            if self.cgroups { confining.map(|key| (key, "yes")).to_vec() } else { vec![("CgroupPlugin", "disabled")] };
        let settings = overlaid(
            own.into_iter().map(|(key, value)| (key.into(), value.into())),
            &self.settings_in(Place::CgroupConf),
        );
        settings.iter().fold(HEADER.to_owned(), |text, (key, value)| format!("{text}{}\n", ConfLine::new(key, value)))
    }

    fn settings(&self) -> Vec<Pair> {
        let most = |pool: &PoolName| self.config.pool(pool.as_str()).map_or(0, Pool::most_nodes);
        let node_count = room_for_nodes(self.pools.iter().map(most).sum());
        let (proctrack, task) = if self.cgroups {
            ("proctrack/cgroup", "task/cgroup,task/affinity")
        } else {
            ("proctrack/linuxproc", "task/affinity")
        };
        let own = [
            ("ClusterName", self.config.name.to_lowercase()),
            ("SlurmctldHost", CONTROLLER_HOST.into()),
            ("SlurmUser", "slurm".into()),
            ("AuthType", "auth/munge".into()),
            ("StateSaveLocation", STATE_DIR.into()),
            ("SlurmdSpoolDir", "/var/spool/slurmd".into()),
            ("SlurmctldPidFile", "/run/slurmctld/slurmctld.pid".into()),
            ("SlurmdPidFile", "/run/slurmd.pid".into()),
            ("SlurmctldLogFile", Daemon::slurmctld().log_link().display().to_string()),
            ("SlurmdLogFile", format!("{LOG_DIR}/slurmd.log")),
            ("JobCompType", "jobcomp/filetxt".into()),
            ("JobCompLoc", format!("{LOG_DIR}/jobs.log")),
            ("SlurmctldParameters", "enable_configless".into()),
            ("MaxNodeCount", node_count.to_string()),
            ("ReturnToService", "2".into()),
            ("RebootProgram", "/usr/sbin/reboot".into()),
            // How long Slurm waits for a node to reboot. The pool's `boot_timeout` is what decides.
            ("ResumeTimeout", "3600".into()),
            // Ends the job of an `srun` or `salloc` that was killed. One that is only stopped looks the same, so it is long.
            ("InactiveLimit", "1800".into()),
            ("ProctrackType", proctrack.into()),
            ("TaskPlugin", task.into()),
            ("SelectType", "select/cons_tres".into()),
            ("SelectTypeParameters", "CR_Core_Memory".into()),
            ("SchedulerType", "sched/backfill".into()),
            // A job that waits for VMs holds up those behind it until backfill runs.
            ("SchedulerParameters", "batch_sched_delay=0,bf_interval=5".into()),
            ("GresTypes", "gpu".into()),
            // Jobs get their user's groups from slurmctld's cache, which otherwise lasts ten minutes.
            ("GroupUpdateTime", "30".into()),
        ];
        let own = own.into_iter().map(|(key, value)| (key.to_owned(), value));
        let overrides = self.settings_in(Place::SlurmConf);
        let mut needs = self.needs.to_vec();
        if overrides
            .iter()
            .any(|(key, flags)| is_one_of(key, &["PrologFlags"]) && job_settings::rules_out_isolation(flags))
        {
            needs.retain(|(key, _)| job_settings::ISOLATION.iter().all(|(of_isolation, _)| key != of_isolation));
        }
        let mut settings = overlaid(own.chain(needs), &overrides);
        job_settings::allow_x11(&mut settings);
        // A dynamic node's slurmd makes this folder before it knows its node's name, which is also its host's.
        for (_, path) in settings.iter_mut().filter(|(key, _)| key == "SlurmdSpoolDir") {
            *path = path.replace("%n", "%h");
        }
        settings
    }

    /// The pool's placeholders, after a comment for each shape that has been learned.
    pub fn placeholder_lines(&self, pool: &PoolName) -> Vec<String> {
        let comment = |(name, LearnedShape { shape, from })| format!("{SHAPE}{name} from VM {from} {shape}");
        let mut lines: Vec<_> = self.shapes_of(pool).map(|(name, learned)| comment((name, learned.clone()))).collect();
        if let Some(settings @ Pool { max: Some(max @ 1..), .. }) = self.config.pool(pool.as_str()) {
            for (rank, subpool) in settings.subpools(pool).iter().enumerate() {
                let Some(LearnedShape { shape, .. }) = self.shapes.get(&settings.shape_of(subpool)) else { continue };
                let mut features = subpool.features(&settings.features);
                features.extend(self.is_managed().then(|| NO_GPU_FEATURE.to_owned()));
                let features = features.join(",");
                let weight = shape.weight() + rank as u32;
                let prefix = settings.placeholder_prefix(subpool);
                lines.push(format!(
                    "NodeName={prefix}[1-{max}] State=FUTURE {shape} Features={features} Weight={weight}"
                ));
            }
        }
        lines
    }

    /// The shapes that are known of a pool, less those of clouds that it no longer tells apart or uses.
    fn shapes_of(&self, pool: &PoolName) -> impl Iterator<Item = (&Subpool, &LearnedShape)> {
        let in_use = self
            .config
            .pool(pool.as_str())
            .map(|settings| settings.subpools(pool).iter().map(|own| settings.shape_of(own)).collect());
        let in_use: Vec<_> = in_use.unwrap_or_default();
        self.shapes
            .iter()
            .filter(move |(name, _)| name.pool == *pool && (name.cloud.is_none() || in_use.contains(name)))
    }

    /// A site's own Slurm gets no partition `all`, and keeps its default one.
    pub fn partitions(&self) -> Result<Vec<ConfLine>, ConfError> {
        let configured = &self.config.partitions;
        let has_partition_all = self.is_managed();
        let built_in = || has_partition_all.then_some("all").into_iter().chain(self.pools.iter().map(PoolName::as_str));
        let is_extra = |name: &&str| !built_in().chain(["default"]).any(|known| known.eq_ignore_ascii_case(name));
        let extra = configured.keys().map(String::as_str).filter(is_extra);
        let has_default = configured.values().any(|partition| partition.settings.get("Default").is_some_and(is_yes));
        let none = Partition::default();
        let line = |name: &str| {
            let table =
                configured.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map_or(&none, |(_, it)| it);
            let line = self.partition(name, table)?;
            Ok(if name == "all" && !has_default && has_partition_all { line.with("Default", "YES") } else { line })
        };
        built_in().chain(extra).map(line).collect()
    }

    fn partition(&self, name: &str, table: &Partition) -> Result<ConfLine, ConfError> {
        let role = |name: &str| self.pools.iter().find(|role| role.as_str().eq_ignore_ascii_case(name));
        let unknown = |pool: &PoolName| ConfError::NoSuchPool { partition: name.to_owned(), pool: pool.clone() };
        let mut pools = table
            .pools
            .iter()
            .map(|pool| role(pool.as_str()).ok_or_else(|| unknown(pool)))
            .collect::<Result<Vec<_>, _>>()?;
        pools.extend(role(name).filter(|_| table.pools.is_empty()));
        // A removed pool stays until its jobs have ended. Slurm must accept no new job that only its nodes could run.
        let is_removed = |pool: &PoolName| {
            self.config.provider() == ProviderKind::Direct && self.config.pool(pool.as_str()).is_none()
        };
        if pools.is_empty() && self.pools.iter().any(is_removed) {
            pools.extend(self.pools.iter().filter(|pool| !is_removed(pool)));
        }
        let takes_no_jobs = !pools.is_empty() && pools.iter().all(|pool| is_removed(pool));
        let sets: Vec<_> = match self.config.attach {
            None => pools.iter().copied().map(PoolName::node_set).collect(),
            Some(_) if pools.is_empty() => self.pools.iter().map(PoolName::to_string).collect(),
            Some(_) => pools.iter().copied().map(PoolName::to_string).collect(),
        };
        let mut line = ConfLine::new("PartitionName", name)
            .with("Nodes", if sets.is_empty() && self.is_managed() { "ALL".into() } else { sets.join(",") });

        let own = self.settings_in(Place::Partition(name));
        let has_a_rival = |key: &str| {
            RIVALS.iter().any(|pair| is_one_of(key, pair) && own.iter().any(|(own, _)| is_one_of(own, pair)))
        };
        let defaults = self.settings_in(Place::Partition("default")).into_iter().filter(|(key, _)| !has_a_rival(key));
        let settings: Vec<_> = defaults.chain(own.iter().copied()).collect();

        // With no default, a job that names no memory takes a whole node's.
        let in_force = [self.settings_in(Place::SlurmConf), settings.clone()].concat();
        let setting = |key| in_force.iter().rfind(|(known, _)| known.eq_ignore_ascii_case(key)).map(|(_, it)| *it);
        if setting("DefMemPerCPU").or(setting("DefMemPerNode")).is_none() {
            let limit = |key| setting(key).and_then(|mib| mib.parse().ok()).filter(|mib| *mib > 0).unwrap_or(u64::MAX);
            let shapes = self
                .pools
                .iter()
                .filter(|pool| pools.is_empty() || pools.contains(pool))
                .flat_map(|pool| self.shapes_of(pool));
            let per_cpu = shapes
                .map(|(_, learned)| {
                    learned.shape.memory_mib.min(limit("MaxMemPerNode")) / u64::from(learned.shape.cpus())
                })
                .min();
            line = line.with("DefMemPerCPU", per_cpu.unwrap_or(128).clamp(1, limit("MaxMemPerCPU")));
        }
        let line = settings.into_iter().fold(line, |line, (key, value)| line.with(key, value));
        Ok(if takes_no_jobs { line.with("State", "DRAIN") } else { line })
    }
}

fn is_yes(value: &str) -> bool {
    ["yes", "true", "1"].iter().any(|yes| value.eq_ignore_ascii_case(yes))
}

/// Our settings, with the administrator's in their place or after them.
fn overlaid(own: impl Iterator<Item = Pair>, overrides: &[(&str, &str)]) -> Vec<Pair> {
    let mut settings: Vec<_> = own.collect();
    for &(key, value) in overrides {
        let is_key = |known: &str| known.eq_ignore_ascii_case(key);
        match settings.iter_mut().find(|(known, _)| is_key(known) && !SlurmOverrides::can_repeat(key)) {
            Some((_, own)) if MERGED.into_iter().any(is_key) => *own = merged(value, own),
            Some((_, own)) => value.clone_into(own),
            None => settings.push((key.to_owned(), value.to_owned())),
        }
    }
    settings
}

/// The administrator's options, and those of ours that it does not give another value.
fn merged(overrides: &str, own: &str) -> String {
    let name = |option: &str| option.split('=').next().unwrap_or_default().to_ascii_lowercase();
    let overrides: Vec<_> = overrides.split(',').map(str::trim).filter(|option| !option.is_empty()).collect();
    let own = own.split(',').filter(|option| !overrides.iter().any(|theirs| name(theirs) == name(option)));
    overrides.iter().copied().chain(own).collect::<Vec<_>>().join(",")
}
