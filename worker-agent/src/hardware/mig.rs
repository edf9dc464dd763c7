//! The instances of a GPU in MIG mode, from the files of NVIDIA's driver.
//!
//! A process may use an instance if it can open the GPU's own device, and one more each for the GPU instance and the
//! compute instance. Slurm gives a job those three together.

use std::path::{Path, PathBuf};

pub const CAPABILITIES: &str = "/proc/driver/nvidia/capabilities";

/// The two further devices of each compute instance of the GPU with this minor number.
pub fn instances(capabilities: &Path, gpu: u32) -> Vec<Vec<String>> {
    let mut instances = Vec::new();
    for part in folders(&capabilities.join(format!("gpu{gpu}/mig")), "gi") {
        let devices = |compute: &PathBuf| Some(vec![device(&part)?, device(compute)?]);
        instances.extend(folders(&part, "ci").iter().filter_map(devices));
    }
    instances
}

fn folders(within: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(within).into_iter().flatten().flatten();
    let mut folders: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    folders.sort();
    folders
}

fn device(folder: &Path) -> Option<String> {
    let access = std::fs::read_to_string(folder.join("access")).ok()?;
    let minor: u32 = access.lines().find_map(|line| line.strip_prefix("DeviceFileMinor:"))?.trim().parse().ok()?;
    Some(format!("/dev/nvidia-caps/nvidia-cap{minor}"))
}
