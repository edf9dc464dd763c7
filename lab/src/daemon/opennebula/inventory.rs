//! What the cloud's administrator provides: hosts, a network, datastores, an image and an ordinary user.
//!
//! Each is the first of its kind, so the first host, the network and the image all have the id 0.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use dxr::Value;
use oneburst_emulator::Settings;

use super::api::{Account, number, text};
use super::drivers::Drivers;
use super::servers::START_LIMIT;
use crate::cloud_options::{CloudOptions, TransferDriver};
use crate::daemon::poll;
use crate::net;

pub const CPUS: u32 = 1 << 16;
const MEMORY_KIB: u64 = 1 << 40;
const GPUS: u32 = 64;
/// The id of the lab's ordinary user, which comes after oneadmin and serveradmin.
pub const USER_ID: u32 = 2;
/// The ids of the lab's datastores, which come after the stock ones.
const SYSTEM_DATASTORE: u32 = 100;
pub const IMAGE_DATASTORE: u32 = 101;
/// The room that the host has for the disks of its VMs.
const DISK_MIB: u64 = 1 << 24;
const DEFAULT_CLUSTER: Value = Value::Integer(-1);

pub async fn add_user(administrator: &Account, user: &Account) -> Result<()> {
    let arguments = [text(user.name), text(&user.password), text("core"), Value::Array(Vec::new())];
    administrator.call("one.user.allocate", &arguments).await.map(drop)
}

/// With no image for QEMU, OpenNebula's dummy drivers stand in for storage: the lab has the disks.
pub async fn create(
    administrator: &Account,
    drivers: &Drivers,
    qemu_image: Option<&Path>,
    settings: &Settings,
    options: &CloudOptions,
) -> Result<()> {
    let (hypervisor, storage, transfer) = match (qemu_image, options.datastore) {
        (None, _) => ("lab", "dummy", "dummy"),
        (Some(_), Some(TransferDriver::Shared)) => ("kvm", "fs", "shared"),
        (Some(_), Some(TransferDriver::Local) | None) => ("kvm", "fs", "local"),
    };
    for number in 0..drivers.hosts {
        let name = if number == 0 { "localhost".to_owned() } else { format!("host{number}") };
        administrator.call("one.host.allocate", &[text(name), text("lab"), text(hypervisor), DEFAULT_CLUSTER]).await?;
    }
    set_host_cpus(administrator, drivers, CPUS).await?;

    let first = settings.leases.start();
    let last = settings.leases.end();
    let network = format!(
        "NAME=private\nVN_MAD=dummy\nBRIDGE={}\nNETWORK_MASK={}\nAR=[TYPE=IP4, IP={first}, SIZE={}]",
        net::BRIDGE_NAME,
        settings.mask,
        last.to_bits() - first.to_bits() + 1
    );
    administrator.call("one.vn.allocate", &[text(network), DEFAULT_CLUSTER]).await?;

    let add_datastore =
        async |template: String| administrator.call("one.datastore.allocate", &[text(template), DEFAULT_CLUSTER]).await;
    let system = add_datastore(format!("NAME=lab-system\nTYPE=SYSTEM_DS\nTM_MAD={transfer}")).await?;
    let images =
        add_datastore(format!("NAME=lab-images\nDS_MAD={storage}\nTM_MAD={transfer}\nRESTRICTED_DIRS=\"-\"")).await?;
    if options.backup_datastore {
        // The lab's stand-in for ssh runs everything on the front-end.
        add_datastore(
            "NAME=lab-backups\nTYPE=BACKUP_DS\nDS_MAD=rsync\nTM_MAD=\"-\"\nRSYNC_HOST=localhost\nRSYNC_USER=root"
                .into(),
        )
        .await?;
    }
    administrator.call("one.datastore.enable", &[number(0), Value::Boolean(false)]).await?;
    let path = quick_xml::escape::escape(qemu_image.map_or("/none".into(), Path::to_string_lossy));
    // A second image is for `oneburst upgrade`. With QEMU it would take a copy.
    for (id, name) in (0..).zip(["oneburst", "oneburst-next"]).take(if qemu_image.is_some() { 1 } else { 2 }) {
        let image = format!("<TEMPLATE><NAME>{name}</NAME><PATH>{path}</PATH></TEMPLATE>");
        administrator.call("one.image.allocate", &[text(image), images.clone()]).await?;
        // Its owner and group as they are, and use for all others.
        administrator.call("one.image.chmod", &[id, -1, -1, -1, -1, -1, -1, 1, -1, -1].map(Value::Integer)).await?;
    }

    let is_ready = |record: &str| ["<STATE>1<", "<STATE><![CDATA[1]"].iter().any(|ready| record.contains(ready));
    await_record(administrator, "one.vn.info", number(0), is_ready).await?;
    await_record(administrator, "one.image.info", number(0), is_ready).await?;
    // The size of a local system datastore is in the host's record.
    let is_measured = |record: &str| transfer == "local" || !record.contains("<TOTAL_MB>0<");
    await_record(administrator, "one.datastore.info", system, is_measured).await
}

/// Reports the host's hardware to oned, as its monitoring would.
pub async fn set_host_cpus(administrator: &Account, drivers: &Drivers, cpus: u32) -> Result<()> {
    let gpu = |bus| {
        format!(
            "PCI=[TYPE=\"10de:2330:0302\", VENDOR=10de, DEVICE=2330, CLASS=0302, ADDRESS=\"0000:{bus:02x}:00:0\", \
             SHORT_ADDRESS=\"{bus:02x}:00.0\", DOMAIN=0000, BUS={bus:02x}, SLOT=00, FUNCTION=0]\n"
        )
    };
    let gpus: String = (1..=GPUS).map(gpu).collect();
    // In hundredths of a CPU.
    let total = (100 * cpus).max(1);
    let disk = format!(
        "DS_LOCATION_USED_MB=0\nDS_LOCATION_TOTAL_MB={DISK_MIB}\nDS_LOCATION_FREE_MB={DISK_MIB}\n\
         DS=[ID={SYSTEM_DATASTORE}, USED_MB=0, TOTAL_MB={DISK_MIB}, FREE_MB={DISK_MIB}]"
    );
    drivers.describe_host(&format!("TOTALCPU={total}\nTOTALMEMORY={MEMORY_KIB}\n{disk}\n{gpus}"))?;
    let shown = format!("<TOTAL_CPU>{total}</TOTAL_CPU>");
    await_record(administrator, "one.host.info", number(0), move |record| record.contains(&shown)).await
}

/// Limits the addresses that the user may hold, or with `None` does not.
pub async fn set_lease_quota(administrator: &Account, leases: Option<u32>) -> Result<()> {
    const UNLIMITED: i64 = -2;
    let quota = format!("NETWORK=[ID=0, LEASES={}]", leases.map_or(UNLIMITED, i64::from));
    administrator.call("one.user.quota", &[number(USER_ID), text(quota)]).await.map(drop)
}

async fn await_record(administrator: &Account, method: &str, id: Value, holds: impl Fn(&str) -> bool) -> Result<()> {
    let arguments = [id];
    let look = || async { Ok(holds(&administrator.read(method, &arguments).await?).then_some(())) };
    match poll(START_LIMIT, Duration::from_millis(50), look).await? {
        Some(()) => Ok(()),
        None => None.context(format!("{method} still gives {}", administrator.read(method, &arguments).await?)),
    }
}
