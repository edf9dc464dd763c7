//! Draws a cluster: its pools, Slurm's way of counting, and partitions with limits.

use std::fmt;

use fastrand::Rng;

pub const FEATURES: [&str; 2] = ["fast", "large"];
/// In the description of a cluster of which any partition shares cores.
pub const SHARING: &str = "a partition shares cores";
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
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Cluster {
    pub fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let count = pick(rng, &[1, 2, 2, 3]);
        let pools: Vec<_> = ["a", "b", "c"][..count].iter().map(|name| Pool::draw(name, rng)).collect();
        let partitions = (1..=PARTITIONS).map(|number| Partition::draw(number, &pools, rng)).collect();
        Self { pools, partitions, selection: pick(rng, &SELECTIONS), allows_core_spec: rng.u8(..4) == 0 }
    }

    /// The cluster file, with every pool either at its `max` or empty.
    pub fn file(&self, at_max: bool) -> String {
        let mut file = String::new();
        for pool @ Pool { name, max, memory_gib, gpus, features, .. } in &self.pools {
            let (min, cpus) = (if at_max { *max } else { 0 }, pool.sockets * pool.cores * pool.threads);
            file += &format!("[pools.{name}]\nmin = {min}\nmax = {max}\ncpus = {cpus}\nmemory = '{memory_gib}GiB'\n");
            file += &format!("gpus = {gpus}\nfeatures = {features:?}\n");
        }
        for Partition { name, pools, limits } in &self.partitions {
            file += &format!("[partitions.{name}]\npools = {pools:?}\n");
            file.extend(limits.iter().map(|(key, value)| format!("{key} = '{value}'\n")));
        }
        // The host may lack the CPUs that the VMs are shown.
        file += "[slurm]\nTaskPlugin = 'task/none'\nLicenses = 'tool:2'\nSchedulerParameters = 'bf_interval=1'\n";
        file + &format!(
            "SelectTypeParameters = '{}'\nAllowSpecResourcesUsage = {}\n",
            self.selection, self.allows_core_spec
        )
    }

    pub fn lab_options(&self) -> Vec<String> {
        self.pools.iter().map(|pool| format!("--topology={}={}x{}", pool.name, pool.sockets, pool.threads)).collect()
    }

    /// What bears on a job in these partitions.
    pub fn describe(&self, partitions: &[String]) -> String {
        let own: Vec<_> = self.partitions.iter().filter(|it| partitions.contains(&it.name)).collect();
        let is_open = |pool: &&Pool| {
            let is_named = partitions.iter().any(|name| name == "all" || name == pool.name);
            is_named || own.iter().any(|partition| partition.pools.contains(&pool.name))
        };
        let limits =
            own.iter().flat_map(|it| it.limits.iter().map(|(key, value)| format!("{}:{key}={value}", it.name)));
        let pools = self.pools.iter().filter(is_open).map(Pool::to_string);
        let shares_cores = self.partitions.iter().any(|it| it.limits.contains(&("OverSubscribe", "YES:2")));
        let sharing = shares_cores.then(|| SHARING.to_owned());
        pools.chain(limits).chain([self.selection.to_owned()]).chain(sharing).collect::<Vec<_>>().join("; ")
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
