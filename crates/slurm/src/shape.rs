//! A node's hardware, as slurm.conf and `slurmd --conf` spell it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, GpuType, Resources};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub sockets: u32,
    pub cores_per_socket: u32,
    pub threads_per_core: u32,
    pub memory_mib: u64,
    /// How many of each type, in order of type.
    pub gpus: Vec<(Option<GpuType>, u32)>,
    /// The size of the file system that `TmpFS` names.
    #[serde(default)]
    pub tmp_disk_mib: u64,
}

impl Shape {
    pub fn cpus(&self) -> u32 {
        self.sockets.saturating_mul(self.cores_per_socket).saturating_mul(self.threads_per_core)
    }

    /// The GPUs of one type, or of any.
    pub fn gpu_count(&self, of: Option<&GpuType>) -> u32 {
        let fitting = self.gpus.iter().filter(|(kind, _)| of.is_none() || kind.as_ref() == of);
        fitting.fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }

    pub fn resources(&self) -> Resources {
        Resources { cpus: self.cpus(), memory_mib: self.memory_mib, gpus: self.gpu_count(None) }
    }

    /// Slurm fills nodes of low weight first, so one GPU outweighs any number of CPUs.
    pub fn weight(&self) -> u32 {
        let gib = (self.memory_mib / 1024).min(9_999) as u32;
        self.gpu_count(None).min(99) * 20_000_000 + self.cpus().min(1_999) * 10_000 + gib
    }

    /// For people: `4 CPUs, 7.6 GiB, 2 h100`.
    pub fn summary(&self) -> String {
        let gpus = self.gpus.iter().map(|(kind, n)| format!(", {n} {}", kind.as_ref().map_or("GPUs", GpuType::as_str)));
        let plural = if self.cpus() == 1 { "" } else { "s" };
        format!("{} CPU{plural}, {:.1} GiB{}", self.cpus(), self.memory_mib as f64 / 1024.0, gpus.collect::<String>())
    }
}

/// The GPUs in a node's list of generic resources, such as `gpu:a100:2(S:0,1),shard:8`.
pub(crate) fn gpus_in(gres: &str) -> Vec<(Option<GpuType>, u32)> {
    let gpu = |item: &str| {
        let described = item.split('(').next()?.strip_prefix("gpu:")?;
        let (kind, count) = described.rsplit_once(':').map_or((None, described), |(kind, n)| (kind.parse().ok(), n));
        Some((kind, count.parse().ok()?))
    };
    let untyped = gres.replace(":(null):", ":");
    let mut gpus: Vec<_> = untyped.split(',').filter_map(gpu).filter(|(_, count)| *count > 0).collect();
    gpus.sort();
    gpus
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sockets, cores_per_socket, threads_per_core, memory_mib, .. } = self;
        write!(f, "CPUs={} Boards=1 SocketsPerBoard={sockets} CoresPerSocket={cores_per_socket} ", self.cpus())?;
        write!(f, "ThreadsPerCore={threads_per_core} RealMemory={memory_mib}")?;
        if self.tmp_disk_mib > 0 {
            write!(f, " TmpDisk={}", self.tmp_disk_mib)?;
        }
        for (index, (kind, count)) in self.gpus.iter().enumerate() {
            let kind = kind.as_ref().map(|kind| format!("{kind}:")).unwrap_or_default();
            write!(f, "{}gpu:{kind}{count}", if index == 0 { " Gres=" } else { "," })?;
        }
        Ok(())
    }
}

impl FromStr for Shape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let value = |key: &str| text.split(' ').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
        let count = |key| value(key)?.parse().ok().filter(|count| *count > 0);
        let shape = || {
            Some(Self {
                sockets: count("SocketsPerBoard")?,
                cores_per_socket: count("CoresPerSocket")?,
                threads_per_core: count("ThreadsPerCore")?,
                memory_mib: value("RealMemory")?.parse().ok()?,
                gpus: gpus_in(value("Gres").unwrap_or_default()),
                tmp_disk_mib: value("TmpDisk").map_or(Some(0), |mib| mib.parse().ok())?,
            })
        };
        shape().ok_or_else(|| Error::unreadable("a node's hardware", text))
    }
}
