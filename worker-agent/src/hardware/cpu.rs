//! Sockets, cores and threads, from sysfs.

use std::collections::BTreeMap;
use std::path::Path;

use super::{HardwareError, read};

#[derive(Debug, PartialEq, Eq)]
pub struct Topology {
    pub sockets: u32,
    pub cores_per_socket: u32,
    pub threads_per_core: u32,
}

pub fn topology(sysfs: &Path) -> Result<Topology, HardwareError> {
    let mut sockets: BTreeMap<i64, BTreeMap<i64, u32>> = BTreeMap::new();
    let online = read(&sysfs.join("online"), cpu_list)?;
    for cpu in &online {
        let id = |file| read(&sysfs.join(format!("cpu{cpu}/topology/{file}")), |text| text.parse().ok());
        *sockets.entry(id("physical_package_id")?).or_default().entry(id("core_id")?).or_default() += 1;
    }
    let cores = sockets.values().map(BTreeMap::len).max().unwrap_or(1) as u32;
    let threads = sockets.values().flat_map(BTreeMap::values).copied().max().unwrap_or(1);
    let (sockets, cpus) = (sockets.len() as u32, online.len() as u32);
    Ok(if sockets * cores * threads == cpus {
        Topology { sockets, cores_per_socket: cores, threads_per_core: threads }
    } else {
        // Slurm can describe only even machines. No CPU is lost this way.
        Topology { sockets: 1, cores_per_socket: cpus, threads_per_core: 1 }
    })
}

/// From `0-3,8`.
fn cpu_list(text: &str) -> Option<Vec<u16>> {
    let mut cpus = Vec::new();
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u16>().ok()?..=last.parse().ok()?);
    }
    Some(cpus).filter(|cpus| !cpus.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measured(online: &str, cpus: &[(u32, u32)]) -> (u32, u32, u32) {
        let sysfs = tempfile::tempdir().unwrap();
        std::fs::write(sysfs.path().join("online"), format!("{online}\n")).unwrap();
        for (index, (socket, core)) in cpus.iter().enumerate() {
            let dir = sysfs.path().join(format!("cpu{index}/topology"));
            std::fs::create_dir_all(&dir).unwrap();
            std::fs::write(dir.join("physical_package_id"), format!("{socket}\n")).unwrap();
            std::fs::write(dir.join("core_id"), format!("{core}\n")).unwrap();
        }
        let found = topology(sysfs.path()).unwrap();
        (found.sockets, found.cores_per_socket, found.threads_per_core)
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
}
