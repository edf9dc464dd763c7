//! What the emulator does that no recording shows.

mod disks;
mod faults;
mod flow;
mod host;

use oneburst_emulator::Settings;
use oneburst_model::VmId;

use crate::cloud::{Cloud, cluster};

const CONTROLLER: VmId = VmId(1);

/// A running service whose workers are VM 2 and those after it.
async fn with_workers(workers: u32) -> Cloud {
    Cloud::running(Settings::default(), cluster(workers)).await
}
