//! The CPUs, memory and GPUs that a VM is shown. Nothing enforces them.

use oneburst_emulator::Size;
use serde::{Deserialize, Serialize};

pub const DEFAULT_SIZE: Size = Size { cpus: 2, memory_mib: 2048, gpus: 0 };

/// How a VM's CPUs are divided.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Topology {
    pub sockets: u32,
    pub threads_per_core: u32,
}

impl Default for Topology {
    fn default() -> Self {
        Self { sockets: 1, threads_per_core: 1 }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Hardware {
    pub size: Size,
    topology: Topology,
}

/// Each CPU and GPU is some files in every VM, so a slip of the finger must not ask for millions.
pub fn check(size: Size) -> anyhow::Result<Size> {
    anyhow::ensure!((1..=1024).contains(&size.cpus), "a lab VM has 1 to 1024 CPUs, not {}", size.cpus);
    anyhow::ensure!(size.gpus <= 64, "a lab VM has at most 64 GPUs, not {}", size.gpus);
    Ok(size)
}

impl Hardware {
    pub fn new(size: Size, topology: Topology) -> anyhow::Result<Self> {
        let Topology { sockets, threads_per_core } = topology;
        anyhow::ensure!(
            check(size)?.cpus.is_multiple_of(sockets * threads_per_core),
            "{} CPUs do not divide into {sockets} sockets with {threads_per_core} threads to a core",
            size.cpus
        );
        Ok(Self { size, topology })
    }

    fn cpus_per_socket(self) -> u32 {
        self.size.cpus / self.topology.sockets
    }

    fn cores_per_socket(self) -> u32 {
        self.cpus_per_socket() / self.topology.threads_per_core
    }

    /// A CPU's socket, and its core there. CPUs are numbered thread by thread, core by core.
    fn place(self, cpu: u32) -> (u32, u32) {
        (cpu / self.cpus_per_socket(), cpu % self.cpus_per_socket() / self.topology.threads_per_core)
    }

    /// For each GPU, the first CPU of the socket that it is attached to. The GPUs take the sockets in turn.
    pub fn gpu_cpus(self) -> String {
        (0..self.size.gpus).map(|gpu| format!("{}\n", gpu % self.topology.sockets * self.cpus_per_socket())).collect()
    }

    /// For hwloc, and so for slurmd.
    pub fn hwloc_synthetic(self) -> String {
        let Topology { sockets, threads_per_core } = self.topology;
        format!("package:{sockets} core:{} pu:{threads_per_core}", self.cores_per_socket())
    }

    pub fn meminfo(self) -> String {
        let total = self.size.memory_mib * 1024;
        let free = total / 16 * 15;
        let rows = [("MemTotal:", total), ("MemFree:", free), ("MemAvailable:", free)];
        let unused = ["Buffers:", "Cached:", "SwapTotal:", "SwapFree:", "Shmem:"].map(|name| (name, 0));
        rows.iter().chain(&unused).map(|(name, kib)| format!("{name:<15} {kib:>8} kB\n")).collect()
    }

    pub fn cpuinfo(self) -> String {
        let siblings = self.cpus_per_socket();
        let cores = self.cores_per_socket();
        let entry = |cpu| {
            let (socket, core) = self.place(cpu);
            format!(
                "processor\t: {cpu}\nmodel name\t: oneburst-lab CPU\nphysical id\t: {socket}\nsiblings\t: {siblings}\n\
                 core id\t\t: {core}\ncpu cores\t: {cores}\n\n"
            )
        };
        (0..self.size.cpus).map(entry).collect()
    }

    /// The files of `/sys/devices/system/cpu`, each with its one line.
    pub fn cpu_files(self) -> Vec<(String, String)> {
        let group_of = |cpu: u32, count: u32| match cpu - cpu % count {
            first if count == 1 => first.to_string(),
            first => format!("{first}-{}", first + count - 1),
        };
        let all = group_of(0, self.size.cpus);
        let mut files = Vec::from(["online", "possible", "present"].map(|name| (name.to_owned(), all.clone())));
        for cpu in 0..self.size.cpus {
            let (socket, core) = self.place(cpu);
            let topology = [
                ("physical_package_id", socket.to_string()),
                ("core_id", core.to_string()),
                ("thread_siblings", self.mask(|other| self.place(other) == (socket, core))),
                ("thread_siblings_list", group_of(cpu, self.topology.threads_per_core)),
                ("core_siblings", self.mask(|other| self.place(other).0 == socket)),
                ("core_siblings_list", group_of(cpu, self.cpus_per_socket())),
            ];
            files.extend(topology.map(|(name, line)| (format!("cpu{cpu}/topology/{name}"), line)));
        }
        files
    }

    /// A set of CPUs as the kernel prints one: words of 32 bits, the highest first.
    fn mask(self, has: impl Fn(u32) -> bool) -> String {
        let word = |index: u32| {
            let cpus = (index * 32..self.size.cpus).take(32).filter(|cpu| has(*cpu));
            format!("{:08x}", cpus.map(|cpu| 1 << (cpu % 32)).sum::<u32>())
        };
        (0..self.size.cpus.div_ceil(32)).rev().map(word).collect::<Vec<_>>().join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: Hardware = flat(4);

    const fn flat(cpus: u32) -> Hardware {
        let size = Size { cpus, memory_mib: 1 << 20, gpus: 0 };
        Hardware { size, topology: Topology { sockets: 1, threads_per_core: 1 } }
    }

    #[test]
    fn sockets_and_threads_divide_the_cpus_or_are_refused() {
        let topology = Topology { sockets: 2, threads_per_core: 2 };
        let hardware = Hardware::new(Size { gpus: 3, ..flat(8).size }, topology).unwrap();
        assert_eq!((hardware.hwloc_synthetic().as_str(), hardware.place(7)), ("package:2 core:2 pu:2", (1, 1)));
        assert_eq!(hardware.gpu_cpus(), "0\n4\n0\n");
        assert!(Hardware::new(flat(6).size, topology).is_err());
    }

    #[test]
    fn every_view_agrees_on_the_number_of_cores() {
        let files = LARGE.cpu_files();
        let cores: Vec<_> = files.iter().filter(|(path, _)| path.ends_with("core_id")).map(|(_, id)| id).collect();
        assert_eq!(cores, ["0", "1", "2", "3"]);
        assert!(files.contains(&("online".to_owned(), "0-3".to_owned())));
        assert_eq!(LARGE.cpuinfo().matches("processor").count(), 4);
        assert!(LARGE.hwloc_synthetic().contains("core:4"));
    }

    #[test]
    fn a_single_cpu_is_listed_without_a_range() {
        assert_eq!(flat(1).cpu_files()[0], ("online".to_owned(), "0".to_owned()));
    }

    #[test]
    fn a_mask_of_more_than_32_cpus_has_its_high_word_first() {
        let hardware = flat(36);
        assert_eq!(hardware.mask(|_| true), "0000000f,ffffffff");
        assert_eq!(hardware.mask(|cpu| cpu == 33), "00000002,00000000");
    }

    #[test]
    fn a_terabyte_keeps_a_space_between_name_and_number() {
        let meminfo = LARGE.meminfo();
        assert_eq!(meminfo.split_whitespace().take(3).collect::<Vec<_>>(), ["MemTotal:", "1073741824", "kB"]);
    }
}
