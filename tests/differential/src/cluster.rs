//! Draws a cluster: its pools, Slurm's way of counting, and partitions with limits. Of every four seeds, two have
//! accounting and two are attached to a site.

use std::fmt;

use fastrand::Rng;

use crate::policy::Policy;

pub const FEATURES: [&str; 2] = ["fast", "large"];
/// In the description of a cluster of which any partition shares cores.
pub const SHARING: &str = "a partition shares cores";
/// The site's own nodes, which are in its partition `batch`.
pub const SITE_NODES: [&str; 2] = ["site1", "site2"];
/// A site's partition that has its own nodes and the VMs of the first pool.
pub const WIDE: &str = "wide";
const PARTITIONS: usize = 6;

const SELECTIONS: [&str; 11] = [
    "CR_Core_Memory",
    "CR_Core_Memory",
    "CR_Core_Memory",
    "CR_Core_Memory",
    "CR_Core",
    "CR_CPU",
    "CR_CPU_Memory",
    "CR_Socket_Memory",
    "CR_Core_Memory,CR_ONE_TASK_PER_CORE",
    "CR_Core_Memory,CR_LLN",
    "CR_Core_Memory,CR_Pack_Nodes",
];

/// A partition has one setting from each of up to two rows.
const LIMITS: [&[(&str, &[&str])]; 12] = [
    &[("MaxTime", &["30"]), ("DefaultTime", &["20"])],
    &[("MinNodes", &["2"]), ("MaxNodes", &["1", "2"])],
    &[("MaxCPUsPerNode", &["2", "4"]), ("MaxCPUsPerSocket", &["2", "4"])],
    &[("DefMemPerCPU", &["100", "900"]), ("DefMemPerNode", &["500", "3000"])],
    &[("MaxMemPerCPU", &["1000"]), ("MaxMemPerNode", &["2000"])],
    &[("DefCpuPerGPU", &["1", "2"]), ("DefMemPerGPU", &["900"])],
    &[("OverSubscribe", &["EXCLUSIVE", "NO", "YES:2"])],
    &[("ExclusiveUser", &["YES"]), ("ExclusiveTopo", &["YES"])],
    &[("State", &["DOWN", "UP"])],
    &[("AllowGroups", &["root", "researcher"])],
    &[("SelectTypeParameters", &["CR_Socket_Memory", "CR_Core_Memory"])],
    &[("LLN", &["YES"])],
];

pub struct Pool {
    pub name: &'static str,
    pub max: u32,
    sockets: u32,
    cores: u32,
    threads: u32,
    memory_gib: u32,
    pub gpus: u32,
    pub features: Vec<&'static str>,
}

pub struct Partition {
    pub name: String,
    pub pools: Vec<&'static str>,
    pub limits: Vec<(&'static str, &'static str)>,
}

pub struct Cluster {
    pub pools: Vec<Pool>,
    pub partitions: Vec<Partition>,
    selection: &'static str,
    allows_core_spec: bool,
    pub is_attached: bool,
    /// The site's nodes are on a switch of `topology/tree`.
    pub has_topology: bool,
    pub policy: Policy,
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Cluster {
    pub fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let count = pick(rng, &[1, 2, 2, 3]);
        let pools: Vec<_> = ["a", "b", "c"][..count].iter().map(|name| Pool::draw(name, rng)).collect();
        let partitions: Vec<_> = (1..=PARTITIONS).map(|number| Partition::draw(number, &pools, rng)).collect();
        let selection = pick(rng, &SELECTIONS);
        let allows_core_spec = rng.u8(..4) == 0;
        let is_attached = seed % 4 >= 2;
        let has_topology = is_attached && rng.bool();
        let names: Vec<_> =
            partitions.iter().map(|it| it.name.as_str()).chain(is_attached.then_some("batch")).collect();
        let policy = Policy::draw(seed % 2 == 1, &names, rng);
        Self { pools, partitions, selection, allows_core_spec, is_attached, has_topology, policy }
    }

    /// The cluster file, with every pool either at its `max` or empty.
    pub fn file(&self, at_max: bool) -> String {
        let mut file = String::new();
        if self.policy.enforcement.is_some() && !self.is_attached {
            file += "accounting = true\n";
        }
        for pool @ Pool { name, max, memory_gib, gpus, features, .. } in &self.pools {
            let (min, cpus) = (if at_max { *max } else { 0 }, pool.sockets * pool.cores * pool.threads);
            file += &format!("[pools.{name}]\nmin = {min}\nmax = {max}\ncpus = {cpus}\nmemory = '{memory_gib}GiB'\n");
            file += &format!("gpus = {gpus}\nfeatures = {features:?}\n");
        }
        for Partition { name, pools, limits } in &self.partitions {
            file += &format!("[partitions.{name}]\npools = {pools:?}\n");
            file.extend(limits.iter().map(|(key, value)| format!("{key} = '{value}'\n")));
        }
        if self.is_attached {
            return file;
        }
        file += "[slurm]\n";
        file.extend(self.slurm_settings().into_iter().map(|(key, value)| format!("{key} = '{value}'\n")));
        file
    }

    fn slurm_settings(&self) -> Vec<(&'static str, &'static str)> {
        let mut settings = vec![
            // The host may lack the CPUs that the VMs are shown.
            ("TaskPlugin", "task/none"),
            ("Licenses", "tool:2"),
            ("SchedulerParameters", "batch_sched_delay=0,bf_interval=1"),
            ("SelectTypeParameters", self.selection),
            ("AllowSpecResourcesUsage", if self.allows_core_spec { "YES" } else { "NO" }),
        ];
        settings.extend(self.policy.enforcement.map(|value| ("AccountingStorageEnforce", value)));
        settings
    }

    /// The lines that a site has in its slurm.conf from the start.
    pub fn site_lines(&self) -> String {
        let mut lines = "GresTypes=gpu\nDefMemPerCPU=200\n".to_owned();
        lines.extend(self.slurm_settings().into_iter().map(|(key, value)| format!("{key}={value}\n")));
        if self.policy.enforcement.is_some() {
            lines += oneburst_tests::attached::ACCOUNTING;
            lines += "AccountingStorageTRES=gres/gpu\n";
        }
        lines
    }

    /// The shell commands by which a site that has been attached to gets its wide partition and its topology.
    pub fn site_script(&self) -> String {
        let (nodes, pool) = (SITE_NODES.join(","), self.pools[0].name);
        let mut script = format!("cd /etc/slurm; echo 'PartitionName={WIDE} Nodes={nodes},{pool}' >>slurm.conf\n");
        if self.has_topology {
            script += &format!("echo 'SwitchName=top Nodes={nodes}' >topology.conf\n");
            script += "printf 'TopologyPlugin=topology/tree\\nTopologyParam=TopoOptional\\n' >>slurm.conf\n";
        }
        script + "scontrol reconfigure"
    }

    pub fn lab_options(&self) -> Vec<String> {
        self.pools.iter().map(|pool| format!("--topology={}={}x{}", pool.name, pool.sockets, pool.threads)).collect()
    }

    /// What bears on a job in these partitions.
    pub fn describe(&self, partitions: &[String]) -> String {
        let own: Vec<_> = self.partitions.iter().filter(|it| partitions.contains(&it.name)).collect();
        let is_open = |pool: &&Pool| {
            let is_in_wide = pool.name == self.pools[0].name;
            let is_named =
                partitions.iter().any(|name| name == "all" || name == pool.name || (name == WIDE && is_in_wide));
            is_named || own.iter().any(|partition| partition.pools.contains(&pool.name))
        };
        let limits =
            own.iter().flat_map(|it| it.limits.iter().map(|(key, value)| format!("{}:{key}={value}", it.name)));
        let pools = self.pools.iter().filter(is_open).map(Pool::to_string);
        let shares_cores = self.partitions.iter().any(|it| it.limits.contains(&("OverSubscribe", "YES:2")));
        let sharing = shares_cores.then(|| SHARING.to_owned());
        let topology = self.has_topology.then(|| "topology/tree".to_owned());
        pools
            .chain(limits)
            .chain([self.selection.to_owned()])
            .chain(sharing)
            .chain(topology)
            .collect::<Vec<_>>()
            .join("; ")
    }
}

impl Pool {
    fn draw(name: &'static str, rng: &mut Rng) -> Self {
        Self {
            name,
            max: pick(rng, &[1, 2, 3, 3]),
            sockets: rng.u32(1..=2),
            cores: rng.u32(1..=4),
            threads: rng.u32(1..=2),
            memory_gib: pick(rng, &[2, 4, 8, 16]),
            gpus: pick(rng, &[0, 0, 0, 1, 2, 4]),
            features: FEATURES.into_iter().filter(|_| rng.bool()).collect(),
        }
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, max, sockets, cores, threads, memory_gib, gpus, features } = self;
        write!(f, "{name}: {max} of {sockets}:{cores}:{threads} {memory_gib}G {gpus}gpu {}", features.join(","))
    }
}

impl Partition {
    fn draw(number: usize, all: &[Pool], rng: &mut Rng) -> Self {
        let first = rng.usize(..all.len());
        let pools = all.iter().enumerate().filter(|(index, _)| *index == first || rng.bool()).map(|(_, it)| it.name);
        let pools = pools.collect();
        let count = rng.usize(1..=2);
        let rows = rng.choose_multiple(LIMITS, count);
        let limit = |row| {
            let (key, values): (_, &[_]) = pick(rng, row);
            (key, pick(rng, values))
        };
        Self { name: format!("p{number}"), pools, limits: rows.into_iter().map(limit).collect() }
    }
}
