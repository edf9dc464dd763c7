//! The CPUs, memory and GPUs that a VM is shown. Nothing enforces them.

use oneburst_onegate::emulator::Size;
use serde::{Deserialize, Serialize};

pub const DEFAULT_SIZE: Size = Size { cpus: 2, memory_mib: 2048, gpus: 0 };

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Hardware(pub Size);

impl Hardware {
    /// Each CPU and GPU is some files in every VM, so a slip of the finger must not ask for millions.
    pub fn check(self) -> anyhow::Result<Size> {
        anyhow::ensure!((1..=1024).contains(&self.0.cpus), "a lab VM has 1 to 1024 CPUs, not {}", self.0.cpus);
        anyhow::ensure!(self.0.gpus <= 64, "a lab VM has at most 64 GPUs, not {}", self.0.gpus);
        Ok(self.0)
    }

    /// One socket of single-threaded cores, for hwloc and so for slurmd.
    pub fn hwloc_synthetic(self) -> String {
        format!("package:1 core:{} pu:1", self.0.cpus)
    }

    pub fn meminfo(self) -> String {
        let total = self.0.memory_mib * 1024;
        let free = total / 16 * 15;
        let rows = [("MemTotal:", total), ("MemFree:", free), ("MemAvailable:", free)];
        let unused = ["Buffers:", "Cached:", "SwapTotal:", "SwapFree:", "Shmem:"].map(|name| (name, 0));
        rows.iter().chain(&unused).map(|(name, kib)| format!("{name:<15} {kib:>8} kB\n")).collect()
    }

    pub fn cpuinfo(self) -> String {
        let cpus = self.0.cpus;
        let entry = |cpu| {
            format!(
                "processor\t: {cpu}\nmodel name\t: oneburst-lab CPU\nphysical id\t: 0\nsiblings\t: {cpus}\n\
                 core id\t\t: {cpu}\ncpu cores\t: {cpus}\n\n"
            )
        };
        (0..cpus).map(entry).collect()
    }

    /// The files of `/sys/devices/system/cpu`, each with its one line.
    pub fn cpu_files(self) -> Vec<(String, String)> {
        let all = if self.0.cpus == 1 { "0".to_owned() } else { format!("0-{}", self.0.cpus - 1) };
        let mut files = Vec::from(["online", "possible", "present"].map(|name| (name.to_owned(), all.clone())));
        for cpu in 0..self.0.cpus {
            let topology = [
                ("physical_package_id", "0".to_owned()),
                ("core_id", cpu.to_string()),
                ("thread_siblings", self.mask(|other| other == cpu)),
                ("thread_siblings_list", cpu.to_string()),
                ("core_siblings", self.mask(|_| true)),
                ("core_siblings_list", all.clone()),
            ];
            files.extend(topology.map(|(name, line)| (format!("cpu{cpu}/topology/{name}"), line)));
        }
        files
    }

    /// A set of CPUs as the kernel prints one: words of 32 bits, the highest first.
    fn mask(self, has: impl Fn(u32) -> bool) -> String {
        let word = |index: u32| {
            let cpus = (index * 32..self.0.cpus).take(32).filter(|cpu| has(*cpu));
            format!("{:08x}", cpus.map(|cpu| 1 << (cpu % 32)).sum::<u32>())
        };
        (0..self.0.cpus.div_ceil(32)).rev().map(word).collect::<Vec<_>>().join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: Hardware = Hardware(Size { cpus: 4, memory_mib: 1 << 20, gpus: 0 });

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
        assert_eq!(Hardware(Size { cpus: 1, ..LARGE.0 }).cpu_files()[0], ("online".to_owned(), "0".to_owned()));
    }

    #[test]
    fn a_mask_of_more_than_32_cpus_has_its_high_word_first() {
        let hardware = Hardware(Size { cpus: 36, ..LARGE.0 });
        assert_eq!(hardware.mask(|_| true), "0000000f,ffffffff");
        assert_eq!(hardware.mask(|cpu| cpu == 33), "00000002,00000000");
    }

    #[test]
    fn a_terabyte_keeps_a_space_between_name_and_number() {
        let meminfo = LARGE.meminfo();
        assert_eq!(meminfo.split_whitespace().take(3).collect::<Vec<_>>(), ["MemTotal:", "1073741824", "kB"]);
    }
}
