//! Keeps the site's defaults, which were chosen for its own nodes, from refusing the smallest job on a VM.

use oneburst_cluster::Config;
use oneburst_slurm::{ConfLine, Shape};

use super::access::is_set_in_file;
use crate::slurmctld::attached::site_conf::SiteConf;

/// What a partition would take from the site's `PartitionName=DEFAULT`, and the value that undoes each. With the first,
/// a pool would become the cluster's default partition.
const NOT_INHERITED: [(&str, &str); 2] = [("Default", "NO"), ("MinNodes", "0")];

/// The defaults that reach one of oneburst's partitions.
pub struct Inherited<'a> {
    pub partition: &'a str,
    pub config: &'a Config,
    pub site: &'a SiteConf,
}

impl Inherited<'_> {
    /// Adds a value of its own to the partition's `line` for each default that a VM of one of the `shapes` cannot meet.
    pub fn fitted(&self, mut line: ConfLine, shapes: &[&Shape]) -> ConfLine {
        for (key, value) in NOT_INHERITED {
            if self.of_partitions(key).is_some() && !self.is_set_in_file(key) {
                line = line.with(key, value);
            }
        }
        let memory = self.default_memory().into_iter();
        let of_gpus = ["DefMemPerGPU", "DefCpuPerGPU"].into_iter().filter(|key| !self.is_set_in_file(key));
        for (key, value) in memory.chain(of_gpus.filter_map(|key| Some((key, self.number(key)?)))) {
            if let Some(lower) = shapes.iter().filter_map(|shape| self.lowered(key, value, shape)).min() {
                line = line.with(key, lower.max(1));
            }
        }
        line
    }

    /// The value to use instead, if with `value` a VM of that shape could run no job that relies on the default.
    fn lowered(&self, key: &str, value: u64, shape: &Shape) -> Option<u64> {
        let memory = shape.memory_mib;
        let cpus = u64::from(shape.cpus());
        let gpus = u64::from(shape.gpu_count(None));
        match key {
            "DefMemPerNode" => {
                // Slurm gives a job as many CPUs as it takes to stay under this limit.
                let per_cpu = self.number("MaxMemPerCPU").filter(|limit| *limit > 0).unwrap_or(u64::MAX);
                let most = memory.min(per_cpu.saturating_mul(cpus));
                (value > most).then_some(most)
            }
            // The smallest job has one core.
            "DefMemPerCPU" => (value.saturating_mul(shape.threads_per_core.into()) > memory).then(|| memory / cpus),
            "DefMemPerGPU" => memory.checked_div(gpus).filter(|_| value > memory),
            _ => cpus.checked_div(gpus).filter(|_| value > cpus),
        }
    }

    /// The key that gives a job its memory, and its value. `None` if the cluster file has the last word.
    fn default_memory(&self) -> Option<(&'static str, u64)> {
        let per_node = "DefMemPerNode";
        let per_cpu = "DefMemPerCPU";
        // Slurm prefers an inherited DefMemPerNode even to a partition's own DefMemPerCPU.
        let (key, value) = if self.is_set_in_file(per_node) {
            return None;
        } else if let Some(value) = self.of_partitions(per_node) {
            (per_node, value)
        } else if self.is_set_in_file(per_cpu) {
            return None;
        } else if let Some(value) = self.of_partitions(per_cpu).or(self.site.get(per_cpu)) {
            (per_cpu, value)
        } else {
            (per_node, self.site.get(per_node)?)
        };
        Some((key, parse_number(value)?))
    }

    fn number(&self, key: &str) -> Option<u64> {
        parse_number(self.of_partitions(key).or(self.site.get(key))?)
    }

    fn of_partitions(&self, key: &str) -> Option<&str> {
        let defaults = self.site.defaults("PartitionName").filter(|(known, _)| known.eq_ignore_ascii_case(key));
        defaults.last().map(|(_, value)| value.as_str())
    }

    fn is_set_in_file(&self, key: &str) -> bool {
        is_set_in_file(key, self.partition, self.config)
    }
}

/// Slurm takes a `k` at the end for 1024.
fn parse_number(text: &str) -> Option<u64> {
    match text.strip_suffix(['k', 'K']) {
        Some(thousands) => thousands.parse::<u64>().ok()?.checked_mul(1024),
        None => text.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::*;
    use crate::slurmctld::attached::site_conf::tests::read;

    /// The keys that a partition of VMs with 4 CPUs on 2 cores, 8000 MiB and 2 GPUs gets at such a site.
    fn added(slurm_conf: &str, tables: &str) -> String {
        let site = read(&[("slurm.conf", slurm_conf)]).1.unwrap();
        let config = ClusterFile::parse(&format!("[pools.cloud]\n{tables}")).unwrap().config;
        let gpus = vec![(None, 2)];
        let shape =
            Shape { sockets: 1, cores_per_socket: 2, threads_per_core: 2, memory_mib: 8000, gpus, tmp_disk_mib: 0 };
        Inherited { partition: "cloud", config: &config, site: &site }
            .fitted(ConfLine::default(), &[&shape])
            .to_string()
    }

    #[test]
    fn a_default_that_no_job_on_a_vm_could_have_is_lowered_and_any_other_is_kept() {
        for (slurm_conf, expected) in [
            ("DefMemPerNode=8000", ""),
            ("DefMemPerNode=UNLIMITED", ""),
            ("DefMemPerNode=64k", "DefMemPerNode=8000"),
            ("DefMemPerNode=6000 MaxMemPerCPU=1000", "DefMemPerNode=4000"),
            ("DefMemPerCPU=4000", ""),
            ("DefMemPerCPU=4001", "DefMemPerCPU=2000"),
            ("DefMemPerCPU=100\nPartitionName=DEFAULT DefMemPerNode=9000", "DefMemPerNode=8000"),
            ("DefMemPerNode=9000\nPartitionName=DEFAULT DefMemPerCPU=100", ""),
            ("DefMemPerGPU=9000 DefCpuPerGPU=8", "DefMemPerGPU=4000 DefCpuPerGPU=2"),
            ("PartitionName=DEFAULT Default=YES MinNodes=8", "Default=NO MinNodes=0"),
            ("Include oneburst.conf\nPartitionName=DEFAULT DefMemPerNode=9000", ""),
        ] {
            assert_eq!(added(slurm_conf, ""), expected, "{slurm_conf}");
        }
    }

    #[test]
    fn the_cluster_file_has_the_last_word_wherever_slurm_lets_it() {
        let own = "[partitions.cloud]\nDefMemPerCPU = 500";
        assert_eq!(added("DefMemPerNode=9000", own), "");
        assert_eq!(added("PartitionName=DEFAULT DefMemPerNode=9000", own), "DefMemPerNode=8000");
    }
}
