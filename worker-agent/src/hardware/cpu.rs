//! Sockets, cores, threads and NUMA nodes, from sysfs.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::{HardwareError, read};

/// A CPU as the kernel numbers it.
pub type Cpu = u16;

#[derive(Debug, PartialEq, Eq)]
pub struct Topology {
    pub cores_per_socket: u32,
    pub threads_per_core: u32,
    /// The CPUs of each, in the order in which Slurm counts sockets: by their lowest CPU.
    pub sockets: Vec<Vec<Cpu>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct NumaNode {
    pub id: u32,
    pub cpus: Vec<Cpu>,
}

pub fn topology(sysfs: &Path) -> Result<Topology, HardwareError> {
    let mut packages: BTreeMap<i64, BTreeMap<i64, Vec<Cpu>>> = BTreeMap::new();
    let online = read(&sysfs.join("online"), cpu_list)?;
    for cpu in &online {
        let id = |file| read(&sysfs.join(format!("cpu{cpu}/topology/{file}")), |text| text.parse().ok());
        packages.entry(id("physical_package_id")?).or_default().entry(id("core_id")?).or_default().push(*cpu);
    }
    let cores = packages.values().map(BTreeMap::len).max().unwrap_or(1);
    let threads = packages.values().flat_map(BTreeMap::values).map(Vec::len).max().unwrap_or(1);
    if packages.len() * cores * threads != online.len() {
        // Slurm can describe only even machines. No CPU is lost this way.
        return Ok(Topology { cores_per_socket: online.len() as u32, threads_per_core: 1, sockets: vec![online] });
    }
    let mut sockets: Vec<Vec<_>> =
        packages.into_values().map(|cores| cores.into_values().flatten().collect()).collect();
    sockets.sort_by_key(|cpus| cpus.iter().min().copied());
    Ok(Topology { cores_per_socket: cores as u32, threads_per_core: threads as u32, sockets })
}

impl Topology {
    /// The cores near a GPU, as gres.conf counts them: from 0, socket by socket, without threads.
    ///
    /// They are widened to whole sockets, because Slurm turns away a node whose GPU has only part of one.
    pub fn cores_near(&self, is_near: impl Fn(Cpu) -> bool) -> Option<String> {
        let near = (0..).zip(&self.sockets).filter(|(_, cpus)| cpus.iter().copied().any(&is_near));
        let range = |(socket, _): (u32, _)| match (socket * self.cores_per_socket, self.cores_per_socket) {
            (first, 1) => first.to_string(),
            (first, count) => format!("{first}-{}", first + count - 1),
        };
        Some(near.map(range).collect::<Vec<_>>().join(",")).filter(|ranges| !ranges.is_empty())
    }

    /// The NUMA nodes that have CPUs. Where the kernel does not place every CPU, the VM counts as one.
    pub fn numa_nodes(&self, sysfs: &Path) -> Vec<NumaNode> {
        let mut all = self.sockets.concat();
        all.sort_unstable();
        let node = |entry: std::fs::DirEntry| {
            let id = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            let mut cpus = read(&entry.path().join("cpulist"), cpu_list).ok()?;
            cpus.retain(|cpu| all.contains(cpu));
            (!cpus.is_empty()).then_some(NumaNode { id, cpus })
        };
        let mut nodes: Vec<_> = std::fs::read_dir(sysfs).into_iter().flatten().flatten().filter_map(node).collect();
        nodes.sort_by_key(|node| node.id);
        let placed: usize = nodes.iter().map(|node| node.cpus.len()).sum();
        if placed == all.len() { nodes } else { vec![NumaNode { id: 0, cpus: all }] }
    }
}

/// From `0-3,8`.
fn cpu_list(text: &str) -> Option<Vec<Cpu>> {
    let mut cpus = Vec::new();
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<Cpu>().ok()?..=last.parse().ok()?);
    }
    Some(cpus).filter(|cpus| !cpus.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(online: &str, cpus: &[(u32, u32)]) -> Topology {
        let sysfs = tempfile::tempdir().unwrap();
        std::fs::write(sysfs.path().join("online"), format!("{online}\n")).unwrap();
        for (index, (socket, core)) in cpus.iter().enumerate() {
            let dir = sysfs.path().join(format!("cpu{index}/topology"));
            std::fs::create_dir_all(&dir).unwrap();
            std::fs::write(dir.join("physical_package_id"), format!("{socket}\n")).unwrap();
            std::fs::write(dir.join("core_id"), format!("{core}\n")).unwrap();
        }
        topology(sysfs.path()).unwrap()
    }

    fn measured(online: &str, cpus: &[(u32, u32)]) -> (usize, u32, u32) {
        let found = machine(online, cpus);
        (found.sockets.len(), found.cores_per_socket, found.threads_per_core)
    }

    #[test]
    fn threads_are_found_however_they_are_numbered() {
        let apart = [(0, 0), (0, 4), (1, 0), (1, 4), (0, 0), (0, 4), (1, 0), (1, 4)];
        assert_eq!(measured("0-7", &apart), (2, 2, 2));
        assert_eq!(measured("0-3", &[(0, 0), (1, 0), (2, 0), (3, 0)]), (4, 1, 1));
    }

    #[test]
    fn an_uneven_machine_keeps_every_cpu_that_is_online() {
        assert_eq!(measured("0-1,3", &[(0, 0), (0, 0), (0, 1), (0, 1)]), (1, 3, 1));
    }

    #[test]
    fn a_gpus_cpus_become_the_cores_of_whole_sockets() {
        let topology = machine("0-7", &[(5, 0), (5, 4), (2, 0), (2, 4), (5, 0), (5, 4), (2, 0), (2, 4)]);
        let near = |cpus: &[Cpu]| topology.cores_near(|cpu| cpus.contains(&cpu));
        assert_eq!(near(&[0, 1, 4, 5]).unwrap(), "0-1");
        assert_eq!(near(&[7]).unwrap(), "2-3");
        assert_eq!(near(&[1, 2]).unwrap(), "0-1,2-3");
        assert_eq!(near(&[]), None);
    }

    #[test]
    fn a_numa_node_of_memory_alone_is_left_out() {
        let topology = machine("0-3", &[(0, 0), (0, 1), (1, 0), (1, 1)]);
        let sysfs = tempfile::tempdir().unwrap();
        assert_eq!(topology.numa_nodes(sysfs.path()), [NumaNode { id: 0, cpus: vec![0, 1, 2, 3] }]);
        for (node, cpus) in [("node0", "0-1\n"), ("node1", "\n"), ("node2", "2-3\n")] {
            std::fs::create_dir(sysfs.path().join(node)).unwrap();
            std::fs::write(sysfs.path().join(node).join("cpulist"), cpus).unwrap();
        }
        let expected = [NumaNode { id: 0, cpus: vec![0, 1] }, NumaNode { id: 2, cpus: vec![2, 3] }];
        assert_eq!(topology.numa_nodes(sysfs.path()), expected);
    }
}
