//! What this VM has, as measured.

mod cpu;
mod gpu;
mod health;
mod memory;
mod mig;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oneburst_slurm::Shape;
use serde::Serialize;

pub use health::{GpuFault, GpuWatch};

#[derive(Debug, thiserror::Error)]
pub enum HardwareError {
    #[error("cannot read {}: {problem}", path.display())]
    Unreadable { path: PathBuf, problem: String },
    #[error("the NVIDIA driver is installed but fails ({0}), so this VM's GPUs are unknown; see what nvidia-smi says")]
    Driver(String),
    #[error(
        "this VM has an NVIDIA GPU and no driver for it, so it takes no jobs; use an image that has the driver, or \
         install it with the pool's `packages` or `setup`"
    )]
    NoDriver,
    #[error("{0}, so this VM takes no jobs; see what nvidia-smi says")]
    Unhealthy(#[from] GpuFault),
}

#[derive(Clone, Debug, Serialize)]
pub struct Hardware {
    pub cpus: u32,
    #[serde(flatten)]
    pub shape: Shape,
    /// Slurm keeps no record of these. slurmd asks the kernel when it binds a task to one.
    pub numa_nodes: Vec<cpu::NumaNode>,
    pub devices: Vec<gpu::Gpu>,
}

impl Hardware {
    pub fn measure() -> Result<Self, HardwareError> {
        let topology = cpu::topology(Path::new("/sys/devices/system/cpu"))?;
        let devices = gpu::gpus(&topology)?;
        let mut gpus = BTreeMap::new();
        for gpu in &devices {
            *gpus.entry(Some(gpu.kind.clone())).or_default() += 1;
        }
        let shape = Shape {
            sockets: topology.sockets.len() as u32,
            cores_per_socket: topology.cores_per_socket,
            threads_per_core: topology.threads_per_core,
            memory_mib: memory::for_jobs(read(Path::new("/proc/meminfo"), memory::total_mib)?),
            gpus: gpus.into_iter().collect(),
            tmp_disk_mib: 0,
        };
        let numa_nodes = topology.numa_nodes(Path::new("/sys/devices/system/node"));
        Ok(Self { cpus: shape.cpus(), shape, numa_nodes, devices })
    }

    /// Fails if the VM has a GPU that could not be measured. It is apart from [`Self::measure`], since a pool's software
    /// may yet bring the driver.
    pub fn check_for_gpus_without_a_driver(&self) -> Result<(), HardwareError> {
        if self.devices.is_empty() && gpu::has_nvidia_device() { Err(HardwareError::NoDriver) } else { Ok(()) }
    }

    /// Adds the size of `TmpFS`, which may be a mount that comes only as the VM joins. It is rounded down to 16 MiB.
    pub fn with_tmp_disk(mut self, tmp_fs: Option<&str>) -> Self {
        let size =
            nix::sys::statvfs::statvfs(tmp_fs.unwrap_or("/tmp")).map(|disk| disk.blocks() * disk.fragment_size());
        self.shape.tmp_disk_mib = (size.unwrap_or(0) >> 20) / 16 * 16;
        self
    }

    pub fn gres_conf(&self) -> String {
        let line = |gpu: &gpu::Gpu| {
            let cores = gpu.cores.as_ref().map(|cores| format!(" Cores={cores}")).unwrap_or_default();
            let files = match gpu.instance_files.as_slice() {
                [] => format!("File={}", gpu.file),
                further => format!("MultipleFiles={},{}", gpu.file, further.join(",")),
            };
            format!("Name=gpu Type={} {files}{cores}\n", gpu.kind)
        };
        self.devices.iter().map(line).collect()
    }
}

fn read<T>(path: &Path, parse: impl Fn(&str) -> Option<T>) -> Result<T, HardwareError> {
    let unreadable = |problem: String| HardwareError::Unreadable { path: path.to_owned(), problem };
    let text = std::fs::read_to_string(path).map_err(|error| unreadable(error.to_string()))?;
    parse(text.trim()).ok_or_else(|| unreadable("it is not in the form that Linux gives it".to_owned()))
}
