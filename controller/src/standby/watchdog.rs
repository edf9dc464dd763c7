//! The primary's lease, which the kernel enforces: it resets the VM when the lease ends, with no shutdown and no sync.
//! So the lease holds when the keeper has hung or died, too.

use std::fs::File;
use std::io::Write;

use oneburst_appliance::guest::system::{self, SHORT};
use oneburst_appliance::guest::{Error, Result};
use oneburst_model::program::command;
use oneburst_model::standby::{LEASE, WATCHDOG};

/// Linux stops a watchdog whose device is closed just after this has been written to it.
const MAGIC_CLOSE: &[u8] = b"V";

pub async fn load() -> Result<()> {
    let margin = format!("soft_margin={}", LEASE.as_secs());
    system::run("load the watchdog", command("modprobe").args(["softdog", &margin]), SHORT).await.map(drop)
}

#[derive(Default)]
pub struct Watchdog {
    device: Option<File>,
}

impl Watchdog {
    /// Takes the lease, or renews it.
    pub fn renew(&mut self) -> Result<()> {
        self.write(b".")
    }

    /// Gives the lease up, also one that an earlier keeper has taken.
    pub fn stop(&mut self) -> Result<()> {
        self.write(MAGIC_CLOSE)?;
        self.device = None;
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let device = self.device.take().map_or_else(|| File::options().write(true).open(WATCHDOG), Ok);
        device.and_then(|device| self.device.insert(device).write_all(bytes)).map_err(Error::on("write to", WATCHDOG))
    }
}
