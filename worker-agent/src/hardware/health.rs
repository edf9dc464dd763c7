//! Whether the GPUs still work.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::error::NvmlError;
use oneburst_appliance::daemon::Daemon;

/// Limit on a call to the driver. Starting eight GPUs that no process holds open takes it many seconds.
pub(super) const NVML_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// How many polls in a row must see a fault that may pass: an error of no known kind, or a fabric manager that may be
/// restarting. A drain costs the VM.
const POLLS_TO_CONFIRM: u32 = 5;
const SWITCHES: &str = "/proc/driver/nvidia-nvswitch/devices";

/// A GPU is named by its index, as in nvidia-smi.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum GpuFault {
    #[error("GPU {0} is lost")]
    Lost(u32),
    #[error("GPU {0} needs a reset")]
    NeedsReset(u32),
    #[error("GPU {0} has uncorrected memory errors")]
    Uncorrected(u32),
    #[error("GPU {index} gives an error ({error})")]
    Other { index: u32, error: String },
    #[error("GPU {0} is in MIG mode and has no compute instance")]
    NoInstance(u32),
    #[error("the GPUs are joined by NVSwitch and nv-fabricmanager does not run, without which CUDA does not start")]
    NoFabricManager,
    #[error("only {found} of {expected} GPUs are left")]
    Missing { found: u32, expected: u32 },
    #[error("the NVIDIA driver fails ({0})")]
    Driver(String),
    #[error("the NVIDIA driver has not answered for {} s", NVML_TIMEOUT.as_secs())]
    Hung,
}

pub(super) fn open_nvml() -> Result<Nvml, NvmlError> {
    // The name without a version comes only with the driver's development files.
    Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init()
}

pub(super) fn examine(nvml: &Nvml, expected: u32) -> Result<(), GpuFault> {
    let found = nvml.device_count().map_err(|error| GpuFault::Driver(error.to_string()))?;
    for index in 0..found {
        // The count since the driver was loaded. Older errors are on pages that the GPU has retired.
        let errors = |gpu: nvml_wrapper::Device| gpu.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile);
        judge(index, nvml.device_by_index(index).and_then(errors))?;
    }
    if found < expected {
        return Err(GpuFault::Missing { found, expected });
    }
    // A host that keeps the switches to itself runs the fabric manager for its guests.
    let has_switches = std::fs::read_dir(SWITCHES).is_ok_and(|mut switches| switches.next().is_some());
    if found > 0 && has_switches && !Daemon::fabric_manager().is_running() {
        Err(GpuFault::NoFabricManager)
    } else {
        Ok(())
    }
}

/// Only a GPU without ECC, or a driver that keeps the count to itself, may fail to answer.
fn judge(index: u32, uncorrected: Result<u64, NvmlError>) -> Result<(), GpuFault> {
    match uncorrected {
        Ok(1..) => Err(GpuFault::Uncorrected(index)),
        Err(NvmlError::GpuLost) => Err(GpuFault::Lost(index)),
        Err(NvmlError::ResetRequired) => Err(GpuFault::NeedsReset(index)),
        Ok(0) | Err(NvmlError::NotSupported | NvmlError::NoPermission | NvmlError::FailedToLoadSymbol(_)) => Ok(()),
        Err(error) => Err(GpuFault::Other { index, error: error.to_string() }),
    }
}

/// Examines the GPUs on a thread of its own, where a driver that hangs holds up nothing else.
pub struct GpuWatch(Arc<Mutex<(Instant, Option<GpuFault>)>>);

impl GpuWatch {
    pub fn start(expected: u32) -> Self {
        let latest = Arc::new(Mutex::new((Instant::now(), None)));
        let shared = Arc::downgrade(&latest);
        std::thread::spawn(move || {
            // It is kept open: the driver forgets its error counts when the last process lets go of a GPU.
            let mut nvml = open_nvml();
            let mut repeats = 0;
            while let Some(latest) = shared.upgrade() {
                let fault = match &nvml {
                    Ok(nvml) => examine(nvml, expected).err(),
                    Err(error) => Some(GpuFault::Driver(error.to_string())),
                };
                let may_pass = matches!(fault, Some(GpuFault::Other { .. } | GpuFault::NoFabricManager));
                repeats = if may_pass { repeats + 1 } else { 0 };
                let fault = fault.filter(|_| !may_pass || repeats >= POLLS_TO_CONFIRM);
                *latest.lock().expect("nothing panics under it") = (Instant::now(), fault);
                drop(latest);
                std::thread::sleep(POLL_INTERVAL);
                nvml = nvml.or_else(|_| open_nvml());
            }
        });
        Self(latest)
    }

    pub fn fault(&self) -> Option<GpuFault> {
        let (at, fault) = self.0.lock().expect("nothing panics under it").clone();
        fault.or((at.elapsed() > NVML_TIMEOUT).then_some(GpuFault::Hung))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_without_ecc_is_healthy_and_a_lost_one_is_not() {
        assert_eq!(judge(0, Err(NvmlError::NotSupported)), Ok(()));
        assert_eq!(judge(1, Err(NvmlError::GpuLost)), Err(GpuFault::Lost(1)));
        assert_eq!(judge(2, Ok(1)), Err(GpuFault::Uncorrected(2)));
    }

    #[test]
    fn an_error_of_no_known_kind_is_a_fault() {
        for error in [NvmlError::Unknown, NvmlError::Timeout, NvmlError::IrqIssue, NvmlError::UnexpectedVariant(77)] {
            assert!(matches!(judge(3, Err(error)), Err(GpuFault::Other { index: 3, .. })));
        }
    }

    #[test]
    fn a_driver_that_stops_answering_is_a_fault() {
        let watch = GpuWatch(Arc::new(Mutex::new((Instant::now(), None))));
        assert_eq!(watch.fault(), None);
        watch.0.lock().unwrap().0 -= NVML_TIMEOUT * 2;
        assert_eq!(watch.fault(), Some(GpuFault::Hung));
    }
}
