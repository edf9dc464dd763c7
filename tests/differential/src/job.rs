//! Draws a job from the options of sbatch that bear on its resources.

use fastrand::Rng;

use crate::cluster::{Cluster, FEATURES, SHARING, WIDE, pick};
use crate::policy::{ACCOUNTS, QOS};

/// How many jobs in a hundred have one of these options, and each option with its values.
type Row = (u8, &'static [(&'static str, &'static [&'static str])]);

/// A job has at most one option from each row.
const OPTIONS: [Row; 13] = [
    (35, &[("--nodes", &["1", "1", "2", "2", "3", "1-2", "2-3", "1,3"])]),
    (50, &[("--ntasks", &["1", "2", "2", "3", "4", "6", "8", "12"])]),
    (25, &[("--cpus-per-task", &["1", "2", "2", "3", "4"])]),
    (
        25,
        &[
            ("--ntasks-per-node", &["1", "2", "4"]),
            ("--ntasks-per-socket", &["1", "2"]),
            ("--ntasks-per-core", &["1", "2"]),
        ],
    ),
    (
        15,
        &[
            ("--sockets-per-node", &["1", "2"]),
            ("--cores-per-socket", &["1", "2", "3"]),
            ("--threads-per-core", &["1", "2"]),
            ("--extra-node-info", &["1:1:1", "2:2"]),
            ("--hint", &["nomultithread", "multithread", "compute_bound", "memory_bound"]),
        ],
    ),
    (35, &[("--mem", &["0", "500M", "1500M", "3G", "10G"]), ("--mem-per-cpu", &["100M", "700M", "1500M"])]),
    (8, &[("--mincpus", &["2", "4", "6"])]),
    (15, &[("--exclusive", &["", "", "user", "topo"]), ("--oversubscribe", &[""]), ("--overcommit", &[""])]),
    (12, &[("--time", &["10", "60", "60 --time-min=10", "60 --time-min=45", "20 --deadline=now+2hours"])]),
    (5, &[("--tmp", &["10M", "100T"])]),
    (5, &[("--core-spec", &["1"]), ("--thread-spec", &["1", "2"])]),
    (5, &[("--licenses", &["tool", "tool:2"])]),
    (
        8,
        &[
            ("--spread-job", &[""]),
            ("--use-min-nodes", &[""]),
            ("--switches", &["1"]),
            ("--distribution", &["block", "cyclic", "block:block", "plane=2"]),
        ],
    ),
];

/// The same, for a cluster that has GPUs. Half of its jobs have the first row, and only they have the others.
const GPU_OPTIONS: [Row; 4] = [
    (
        100,
        &[
            ("--gres", &["gpu", "gpu:1", "gpu:2", "gpu:h100:2", "gpu:2 --gpus-per-node=2", "gpu:1 --gpus-per-node=2"]),
            ("--gpus", &["1", "2", "4", "h100:3", "4 --gpus-per-node=2", "4 --gpus-per-task=2"]),
            ("--gpus-per-node", &["1", "2", "4"]),
            ("--gpus-per-task", &["1", "2"]),
            ("--ntasks-per-gpu", &["1 -n2", "2 -n4"]),
            ("--tres-per-task", &["gres/gpu=1", "cpu=2,gres/gpu=1"]),
            ("--gpus-per-socket", &["1 --sockets-per-node=1", "1 --sockets-per-node=2", "2 --sockets-per-node=1"]),
        ],
    ),
    (20, &[("--cpus-per-gpu", &["1", "2", "4"]), ("--ntasks-per-gpu", &["1", "2"])]),
    (15, &[("--mem-per-gpu", &["500M", "3G"])]),
    (10, &[("--gres-flags", &["enforce-binding", "disable-binding"]), ("--gpu-bind", &["closest"])]),
];

/// Words of which one from each list is in a job's options, or in the description of its partitions and pools.
type Combination = &'static [&'static [&'static str]];

/// slurmctld 24.11 crashes on this, so it is never drawn.
const CRASHES_SLURMCTLD: Combination =
    &[&["--spread-job"], &["--gpus=", "-per-task=gres", ",gres/gpu", "--gpus-per-task", "--ntasks-per-gpu"]];

/// What Slurm accepts together, and then treats in a way that follows from neither. The planner need not find the fewest
/// VMs for such a job, but it must get the job started or say that it will not.
const UNPREDICTABLE: &[Combination] = &[
    // It never starts `-n6 -c1 -O` on a node of fewer CPUs, and gives `--mincpus=4 -O` one core.
    &[&["--overcommit"], &["-per-task", "--mincpus", "--ntasks-per-core", "--ntasks-per-socket"]],
    // It replaces the number of tasks, and keeps the number of CPUs that came of it.
    &[&["--ntasks-per-gpu"], &["--ntasks="]],
    // It rewrites the job's CPUs for whichever of its partitions it has tried last.
    &[&["MaxMemPerCPU"], &[",a ", ",b ", ",c ", "=batch,"]],
    // It gives a node's tasks no more CPUs than its GPUs have, on some shapes of node only.
    &[&["--cpus-per-gpu=1"], &["--ntasks=", "--mincpus"]],
    // 24.11 and 26.05 disagree where a socket has no GPU, or no core to spare.
    &[&["--gpus-per-socket"], &[" 1gpu", "-spec="]],
    // They disagree on whether such a job has its node to itself, as far as the partition's limits go.
    &[&["ExclusiveTopo", "=topo"], &["MaxCPUsPer"]],
    // 26.05 holds a node for each task to the partition's limit, and 24.11 does not.
    &[&["--spread-job"], &["MaxNodes"]],
    // 24.11 then wants a node for each task of several CPUs.
    &[&["LLN"], &["--gres=", "--gpus-per-node"], &["--ntasks="], &["--cpus-per-task"]],
    // It gives the job only its GPUs' CPUs, and then finds those too few for the cores that it demands.
    &[&["--extra-node-info"], &["--cpus-per-gpu", "DefCpuPerGPU"]],
    // It takes one of two contradicting numbers at submission, and the other when it schedules.
    &[&["gpu:1 --gpus-per-node=2"], &["--cpus-per-gpu", "DefCpuPerGPU"]],
    &[&["--ntasks=1 "], &["--ntasks-per-node=2", "--ntasks-per-node=4"]],
    &[&["--ntasks=2 ", "--ntasks=3 "], &["--ntasks-per-node=4"], &["TRES"]],
    // It gives a node fewer CPUs than `--mincpus`, rather than break the partition's limit.
    &[&["--mincpus"], &["MaxCPUsPerNode"], &["--ntasks="]],
    // Such a job meets the limit or not by how many nodes happen to be free.
    &[&["--spread-job"], &["MaxTRESPerNode"]],
    // It tries only the cores beside the job's GPUs first. Where a socket has one core, that can take a further node.
    &[&["--gres=", "--gpus=", "--ntasks-per-gpu"], &["--ntasks=", "-n4"], &[" of 2:1:"]],
    // Once a node has had a job of a partition that shares cores, 24.11 gives it one such job of the others at a time.
    &[&["--oversubscribe"], &["--nodes=1 --partition"], &[SHARING]],
    // It depends on which socket has which GPU, and a node's record does not say.
    &[&["enforce-binding"], &["--sockets-per-node", "--ntasks-per-core", "--ntasks-per-socket", "CR_Socket"]],
];

pub struct Job {
    pub options: Vec<String>,
    /// How many of it are submitted together.
    pub copies: usize,
    /// Otherwise an ordinary user submits it.
    pub is_roots: bool,
}

impl Job {
    pub fn typed(options: &str, copies: usize) -> Self {
        Self { options: options.split_whitespace().map(str::to_owned).collect(), copies, is_roots: false }
    }

    pub fn draw(cluster: &Cluster, rng: &mut Rng) -> Self {
        let is_safe = |job: &Self| !job.has(CRASHES_SLURMCTLD, cluster);
        std::iter::repeat_with(|| Self::draw_any(cluster, rng)).find(is_safe).expect("it goes on for ever")
    }

    pub fn is_unpredictable(&self, cluster: &Cluster) -> bool {
        UNPREDICTABLE.iter().any(|combination| self.has(combination, cluster))
    }

    /// What bears on it in the cluster.
    pub fn circumstances(&self, cluster: &Cluster) -> String {
        let owner = if self.is_roots { "; as root" } else { "" };
        format!("{}; {}{owner}", cluster.describe(&self.partitions()), cluster.policy.describe(&self.options.join(" ")))
    }

    fn has(&self, combination: Combination, cluster: &Cluster) -> bool {
        let facts = format!("{} {}", self.options.join(" "), self.circumstances(cluster));
        combination.iter().all(|alternatives| alternatives.iter().any(|word| facts.contains(word)))
    }

    fn draw_any(cluster: &Cluster, rng: &mut Rng) -> Self {
        let has_gpus = cluster.pools.iter().any(|pool| pool.gpus > 0) && rng.bool();
        let mut words = Vec::new();
        for (share, row) in OPTIONS.iter().chain(GPU_OPTIONS.iter().filter(|_| has_gpus)) {
            if rng.u8(..100) < *share {
                let (option, values) = pick(rng, row);
                words.push(format!("{option}={}", pick(rng, values)).trim_end_matches('=').to_owned());
            }
        }
        if rng.u8(..100) < 15 {
            words.push(format!("{}={}", pick(rng, &["--constraint", "--prefer"]), features(cluster, rng)));
        }
        let has_accounting = cluster.policy.enforcement.is_some();
        if has_accounting && rng.bool() {
            words.push(format!("--account={}", pick(rng, &ACCOUNTS)));
        }
        if has_accounting && rng.bool() {
            let second = if rng.u8(..8) == 0 { ",normal" } else { "" };
            words.push(format!("--qos={}{second}", pick(rng, &QOS)));
        }
        if cluster.has_topology && rng.u8(..10) == 0 {
            words.push("--switches=1".to_owned());
        }
        // How Slurm shares several jobs out among nodes that differ is its own choice.
        let share_of_copies = if has_accounting { 40 } else { 15 };
        let copies = if rng.u8(..100) < share_of_copies && !words.iter().any(|it| it.starts_with("--nodes")) {
            rng.usize(2..=3)
        } else {
            1
        };
        let pool = cluster.pools[rng.usize(..cluster.pools.len())].name;
        let limited = |rng: &mut Rng| cluster.partitions[rng.usize(..cluster.partitions.len())].name.as_str();
        words.push(match rng.u8(..10) {
            _ if copies > 1 => format!("--nodes=1 --partition={pool}"),
            0 if cluster.is_attached => format!("--partition={WIDE}"),
            1 if cluster.is_attached => format!("--partition=batch,{pool}"),
            2 | 3 if cluster.is_attached => format!("--partition=batch,{}", limited(rng)),
            0..3 => "--partition=all".to_owned(),
            3..5 => format!("--partition={pool}"),
            5..9 => format!("--partition={}", limited(rng)),
            _ => format!("--partition={},{pool}", limited(rng)),
        });
        Self { is_roots: rng.u8(..10) == 0, ..Self::typed(&words.join(" "), copies) }
    }

    fn partitions(&self) -> Vec<String> {
        let named = self.options.iter().find_map(|option| option.strip_prefix("--partition="));
        named.unwrap_or("all").split(',').map(str::to_owned).collect()
    }
}

fn features(cluster: &Cluster, rng: &mut Rng) -> String {
    let pool = cluster.pools[rng.usize(..cluster.pools.len())].name;
    let feature = pick(rng, &FEATURES);
    match rng.u8(..6) {
        0 => pool.to_owned(),
        1 => format!("{pool}|{feature}"),
        2 => format!("[{pool}|{feature}]"),
        3 => FEATURES.join("&"),
        _ => feature.to_owned(),
    }
}
