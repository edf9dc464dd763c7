//! NVIDIA GPUs, from NVML.

use std::ffi::c_ulong;
use std::path::Path;
use std::sync::mpsc;

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;
use oneburst_slurm::GpuType;
use serde::Serialize;

use super::cpu::{Cpu, Topology};
use super::health::{self, GpuFault, NVML_TIMEOUT, open_nvml};
use super::{HardwareError, mig};

/// The most CPUs that Linux can be built for.
const MAX_CPUS: usize = 8192;
const WORD_BITS: usize = c_ulong::BITS as usize;

#[derive(Clone, Debug, Serialize)]
pub struct Gpu {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: GpuType,
    pub file: String,
    /// For a MIG instance, the devices that it has besides its GPU's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub instance_files: Vec<String>,
    /// The cores of the sockets that the GPU is attached to, numbered as in gres.conf. `None` if NVML does not know.
    pub cores: Option<String>,
}

/// A GPU as NVML describes it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Listed {
    minor: u32,
    name: String,
    /// A bit for each CPU that is near it.
    affinity: Vec<c_ulong>,
    is_in_mig_mode: bool,
}

pub fn gpus(topology: &Topology) -> Result<Vec<Gpu>, HardwareError> {
    // A call into a driver that hangs cannot be interrupted, only left behind.
    let (done, listed) = mpsc::channel();
    std::thread::spawn(move || done.send(list()).ok());
    let describe = |Listed { minor, name, affinity, is_in_mig_mode }| {
        let file = format!("/dev/nvidia{minor}");
        if !Path::new(&file).exists() {
            return Err(HardwareError::Driver(format!("it has made no {file}")));
        }
        let is_near = |cpu: Cpu| {
            let cpu = usize::from(cpu);
            affinity.get(cpu / WORD_BITS).is_some_and(|word| word >> (cpu % WORD_BITS) & 1 == 1)
        };
        let gpu =
            Gpu { kind: kind(&name), name, file, instance_files: Vec::new(), cores: topology.cores_near(is_near) };
        if is_in_mig_mode { instances_of(gpu, minor) } else { Ok(vec![gpu]) }
    };
    let gpus = listed.recv_timeout(NVML_TIMEOUT).map_err(|_| GpuFault::Hung)??;
    Ok(gpus.into_iter().map(describe).collect::<Result<Vec<_>, _>>()?.concat())
}

/// Each instance is a GPU to Slurm, with a type of its own, since it is much less than the whole.
fn instances_of(gpu: Gpu, minor: u32) -> Result<Vec<Gpu>, HardwareError> {
    let instances = mig::instances(Path::new(mig::CAPABILITIES), minor);
    if let Some(file) = instances.iter().flatten().find(|file| !Path::new(file).exists()) {
        return Err(HardwareError::Driver(format!("it has made no {file}")));
    }
    match instances.len() {
        0 => Err(GpuFault::NoInstance(minor).into()),
        // A vGPU that is backed by MIG looks so, and CUDA takes the one instance for the GPU.
        1 => Ok(vec![gpu]),
        _ => {
            let kind: GpuType = format!("{}_mig", gpu.kind).parse().unwrap_or_else(|_| gpu.kind.clone());
            Ok(instances
                .into_iter()
                .map(|instance_files| Gpu { kind: kind.clone(), instance_files, ..gpu.clone() })
                .collect())
        }
    }
}

fn list() -> Result<Vec<Listed>, HardwareError> {
    let driver = |error: NvmlError| HardwareError::Driver(error.to_string());
    let nvml = match open_nvml() {
        Err(NvmlError::LibloadingError(_)) if !Path::new("/proc/driver/nvidia").exists() => return Ok(Vec::new()),
        // One image serves every pool, so a VM with no GPU may well have the driver.
        Err(NvmlError::DriverNotLoaded) if !has_nvidia_device() => return Ok(Vec::new()),
        nvml => nvml.map_err(driver)?,
    };
    let count = nvml.device_count().map_err(driver)?;
    health::examine(&nvml, count)?;
    let listed = |device: Device| {
        let affinity = device.cpu_affinity(MAX_CPUS / WORD_BITS).unwrap_or_default();
        let is_in_mig_mode = device.mig_mode().is_ok_and(|mode| mode.current == 1);
        Ok(Listed { minor: device.minor_number()?, name: device.name()?, affinity, is_in_mig_mode })
    };
    let gpus = (0..count).map(|index| nvml.device_by_index(index).and_then(listed).map_err(driver));
    let mut gpus = gpus.collect::<Result<Vec<_>, _>>()?;
    // Slurm wants device files in rising order.
    gpus.sort();
    Ok(gpus)
}

/// Whether the VM has an NVIDIA GPU, with or without a driver.
pub fn has_nvidia_device() -> bool {
    Path::new("/dev/nvidia0").exists() || has_nvidia_gpu_among(Path::new("/sys/bus/pci/devices"))
}

fn has_nvidia_gpu_among(pci_devices: &Path) -> bool {
    const NVIDIA: &str = "0x10de";
    const DISPLAY_CONTROLLER: &str = "0x03";
    let is_one = |device: std::fs::DirEntry| {
        let begins =
            |file, with| std::fs::read_to_string(device.path().join(file)).is_ok_and(|text| text.starts_with(with));
        begins("vendor", NVIDIA) && begins("class", DISPLAY_CONTROLLER)
    };
    std::fs::read_dir(pci_devices).is_ok_and(|devices| devices.flatten().any(is_one))
}

/// The model as people type it: `h100` for "NVIDIA H100 80GB HBM3".
fn kind(name: &str) -> GpuType {
    let name = name.to_ascii_lowercase();
    let words = name.split(|c: char| !c.is_ascii_alphanumeric());
    let mut model = String::new();
    for word in words.filter(|word| !["nvidia", "tesla", "geforce", "quadro", "grid"].contains(word)) {
        model += word;
        if word.contains(|c: char| c.is_ascii_digit()) {
            break;
        }
    }
    // Slurm would read a type that begins with a digit as a count.
    let model = Some(model).filter(|model| model.starts_with(|c: char| c.is_ascii_alphabetic()));
    model.and_then(|model| model.parse().ok()).unwrap_or_else(|| "nvidia".parse().expect("it is a plain word"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_found_on_the_bus_by_its_maker_and_its_class() {
        let bus = tempfile::tempdir().unwrap();
        for (slot, vendor, class, is_found) in [
            ("an emulated screen", "0x1234", "0x030000", false),
            ("a switch of NVIDIA's", "0x10de", "0x068000", false),
            ("an H100", "0x10de", "0x030200", true),
        ] {
            let device = bus.path().join(slot);
            std::fs::create_dir(&device).unwrap();
            std::fs::write(device.join("vendor"), format!("{vendor}\n")).unwrap();
            std::fs::write(device.join("class"), format!("{class}\n")).unwrap();
            assert_eq!(has_nvidia_gpu_among(bus.path()), is_found, "{slot}");
        }
    }

    #[test]
    fn a_type_is_the_model_without_maker_or_memory() {
        for (name, expected) in [
            ("NVIDIA H100 80GB HBM3", "h100"),
            ("NVIDIA A100-SXM4-40GB", "a100"),
            ("Tesla V100-PCIE-16GB", "v100"),
            ("NVIDIA L40S", "l40s"),
            ("NVIDIA GeForce RTX 4090", "rtx4090"),
            ("NVIDIA RTX A6000", "rtxa6000"),
            ("GeForce 940MX", "nvidia"),
            ("x\nFile=/dev/sda", "xfiledevsda"),
        ] {
            assert_eq!(kind(name).as_str(), expected);
        }
    }
}
