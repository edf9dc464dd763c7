//! The options of `up` that say what kind of cloud the lab has.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use oneburst_emulator::{Datastore, Settings};
use serde::{Deserialize, Serialize};

#[derive(Args, Clone, Serialize, Deserialize)]
pub struct CloudOptions {
    /// How persistent disks reach a host [default: local; shared on real servers without --qemu]
    #[arg(long, value_name = "DRIVER")]
    pub datastore: Option<TransferDriver>,
    /// Give the cloud a datastore for backups
    #[arg(long)]
    pub backup_datastore: bool,
    /// How long the emulator takes to copy one GiB of a data disk
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub copy_time: Option<Duration>,
    /// How long the emulator takes to copy each VM's boot disk to its host
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub prolog_time: Option<Duration>,
    /// How many hosts each cloud has [default: 2; 1 on real servers]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub hosts: Option<u32>,
    /// Deploy one VM at a time, as OpenNebula's scheduler does by default. Real servers keep all its settings
    #[arg(long)]
    pub stock_scheduler: bool,
    /// Make the emulated clouds zones of one federation, which share each user's tokens
    #[arg(long)]
    pub federation: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum TransferDriver {
    /// Copied to the host at boot, and back after a terminate, as on a stock cloud
    Local,
    /// Used where they are
    Shared,
}

impl CloudOptions {
    /// Refuses what real servers cannot do. Only those that run QEMU have disks of their own.
    pub fn check_for_real_servers(&self, runs_qemu: bool) -> Result<()> {
        ensure!(
            self.copy_time.is_none() && self.prolog_time.is_none() && !self.federation,
            "--copy-time, --prolog-time and --federation are for the emulator: leave out --opennebula"
        );
        ensure!(!runs_qemu || self.hosts.is_none_or(|hosts| hosts == 1), "with --qemu there is one host");
        ensure!(
            runs_qemu || !(self.backup_datastore || self.datastore == Some(TransferDriver::Local)),
            "real servers copy disks only with --qemu, which --datastore local and --backup-datastore therefore need"
        );
        Ok(())
    }

    pub fn applied_to(&self, usual: Settings) -> Settings {
        Settings {
            hosts: self.hosts.unwrap_or(usual.hosts),
            is_scheduler_paced: self.stock_scheduler,
            prolog_time: self.prolog_time.unwrap_or(usual.prolog_time),
            copy_time_per_gib: self.copy_time.unwrap_or(usual.copy_time_per_gib),
            ..usual
        }
    }

    pub fn emulated_datastores(&self) -> Vec<Datastore> {
        let mut datastores = match self.datastore {
            Some(TransferDriver::Shared) => vec![Datastore::shared_system(0), Datastore::shared(1)],
            Some(TransferDriver::Local) | None => vec![Datastore::system(0), Datastore::copying(1)],
        };
        datastores.extend(self.backup_datastore.then(|| Datastore::backup(100)));
        datastores
    }
}

pub fn seconds(typed: &str) -> Result<Duration, &'static str> {
    let seconds = typed.parse().ok().filter(|seconds| (0.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds, from 0 to 86400")
}
