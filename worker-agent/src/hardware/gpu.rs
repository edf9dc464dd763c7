//! NVIDIA GPUs, from NVML.

use std::path::Path;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use oneburst_slurm::GpuType;
use serde::Serialize;

use super::HardwareError;

#[derive(Clone, Debug, Serialize)]
pub struct Gpu {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: GpuType,
    pub file: String,
}

pub fn gpus() -> Result<Vec<Gpu>, HardwareError> {
    // The name without a version comes only with the driver's development files.
    let list = match Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init() {
        Err(NvmlError::LibloadingError(_)) if !Path::new("/proc/driver/nvidia").exists() => return Ok(Vec::new()),
        // One image serves every pool, so a VM with no GPU may well have the driver.
        Err(NvmlError::DriverNotLoaded) if !has_nvidia_device() => return Ok(Vec::new()),
        nvml => nvml.and_then(|nvml| list(&nvml)),
    };
    let gpus = list.map_err(|error| HardwareError::Driver(error.to_string()))?;
    match gpus.iter().find(|gpu| !Path::new(&gpu.file).exists()) {
        Some(gpu) => Err(HardwareError::Driver(format!("it has made no {}", gpu.file))),
        None => Ok(gpus),
    }
}

fn list(nvml: &Nvml) -> Result<Vec<Gpu>, NvmlError> {
    let mut gpus = Vec::new();
    for index in 0..nvml.device_count()? {
        let device = nvml.device_by_index(index)?;
        gpus.push((device.minor_number()?, device.name()?));
    }
    // Slurm wants device files in rising order.
    gpus.sort();
    Ok(gpus
        .into_iter()
        .map(|(minor, name)| Gpu { kind: kind(&name), name, file: format!("/dev/nvidia{minor}") })
        .collect())
}

fn has_nvidia_device() -> bool {
    let is_nvidia = |device: std::fs::DirEntry| {
        std::fs::read_to_string(device.path().join("vendor")).is_ok_and(|vendor| vendor.trim() == "0x10de")
    };
    Path::new("/dev/nvidia0").exists()
        || std::fs::read_dir("/sys/bus/pci/devices").is_ok_and(|devices| devices.flatten().any(is_nvidia))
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
