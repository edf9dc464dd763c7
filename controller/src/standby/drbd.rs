//! The two data disks as one resource of DRBD 8.4, which Debian's kernel has.
//!
//! DRBD's own records are on the VM's boot disk. So the data disks stay plain file systems, which a controller without
//! a standby, a copy and a backup all read as they are.

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::Path;

use oneburst_appliance::guest::system::{self, SHORT};
use oneburst_appliance::guest::{Error, Result};
use oneburst_model::program::command;
use oneburst_opennebula::direct::data_disks::TARGETS;
use serde::{Deserialize, Serialize};

use super::files;

/// Below 1024, so that no user can listen there.
pub const PORT: u16 = 788;
const RESOURCE: &str = "oneburst";
/// The file is sparse, and this is enough for a disk of 32 TiB.
const METADATA_BYTES: u64 = 1 << 30;

const DISK_OPTIONS: [&str; 4] = [
    // It freezes a primary that loses an up-to-date peer, until `resume-io`.
    "--fencing=resource-and-stonith",
    // The activity log would only shorten the copy to a VM that comes back, and none does.
    "--al-updates=no",
    // How fast a standby is filled: with no other I/O, and at the least.
    "--c-fill-target=1M",
    "--c-min-rate=10M",
];
const LINK_OPTIONS: [&str; 6] = [
    // A write is acknowledged once both disks have it.
    "--protocol=C",
    "--ping-int=1",
    "--ping-timeout=30",
    "--connect-int=1",
    "--max-buffers=8000",
    // Blocks that are equal already, as unused ones are, are not sent, and so a thin disk stays thin.
    "--csums-alg=sha256",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Link {
    None,
    Connecting,
    /// Connected, and a disk of either side is not up to date.
    Behind,
    InStep,
    /// The primary has lost a peer that was in step, and completes no write.
    Frozen,
}

/// This side of the mirror, over both disks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mirror {
    pub is_primary: bool,
    /// Whether its disks have had every write since they were last filled.
    pub is_sound: bool,
    pub link: Link,
}

pub struct Reading {
    pub mirror: Mirror,
    /// How much of the disks both sides have.
    pub percent: u8,
    attached_disks: usize,
}

pub fn check_is_installed() -> Result<()> {
    system::find("drbdsetup", "drbd-utils").map(drop)
}

async fn drbdsetup(doing: &str, args: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>) -> Result<String> {
    system::run(doing, command("drbdsetup").args(args), SHORT).await
}

/// Puts DRBD over the disks, unless that has been done in this boot. With `are_records_kept` false it starts them
/// afresh, and the disks count as not filled.
pub async fn attach(are_records_kept: bool) -> Result<()> {
    system::run("load DRBD", command("modprobe").arg("drbd"), SHORT).await?;
    let reading = read().await?;
    if reading.mirror.is_primary || reading.attached_disks == TARGETS.len() {
        return Ok(());
    }
    drbdsetup("clear the mirror", ["down", RESOURCE]).await?;
    drbdsetup("make the mirror", ["new-resource", RESOURCE]).await?;
    for (minor, target) in TARGETS.into_iter().enumerate() {
        let (minor, disk) = (minor.to_string(), format!("/dev/{target}"));
        let doing = format!("mirror {disk}");
        let records = loop_device(&files::in_folder(&format!("{target}.metadata"))).await?;
        let mut drbdmeta = command("drbdmeta");
        drbdmeta.args(["--force", &minor, "v08", &records, "flex-external"]);
        system::run(&doing, drbdmeta.arg(if are_records_kept { "apply-al" } else { "create-md" }), SHORT).await?;
        drbdsetup(&doing, ["new-minor", RESOURCE, &minor, &minor]).await?;
        drbdsetup(&doing, ["attach", &minor, &disk, &records, "flexible"].into_iter().chain(DISK_OPTIONS)).await?;
    }
    Ok(())
}

async fn loop_device(path: &Path) -> Result<String> {
    let file = File::options().create(true).append(true).open(path);
    file.and_then(|file| file.set_len(METADATA_BYTES).and_then(|()| file.sync_all()))
        .map_err(Error::on("make", path))?;
    let mut losetup = command("losetup");
    losetup.args(["--find", "--show", "--nooverlap"]).arg(path);
    Ok(system::run("make a loop device for DRBD's records", &mut losetup, SHORT).await?.trim().to_owned())
}

pub async fn read() -> Result<Reading> {
    Ok(parse(&drbdsetup("read the mirror's state", ["events2", "--now", "--statistics", RESOURCE]).await?))
}

/// Each line is `exists KIND KEY:VALUE...`.
fn parse(events: &str) -> Reading {
    let values = |kind: &str, key: &str| -> Vec<&str> {
        let lines = events.lines().filter(|line| line.split(' ').nth(1) == Some(kind));
        lines.filter_map(|line| line.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix(':'))).collect()
    };
    let are_both = |kind, key, good: &[&str]| {
        values(kind, key).iter().filter(|value| good.contains(value)).count() == TARGETS.len()
    };
    let link = match (&values("resource", "suspended")[..], &values("connection", "connection")[..]) {
        ([suspended], _) if *suspended != "no" => Link::Frozen,
        (_, [] | ["StandAlone"]) => Link::None,
        (_, ["Connected"])
            if are_both("device", "disk", &["UpToDate"])
                && are_both("peer-device", "peer-disk", &["UpToDate"])
                && are_both("peer-device", "replication", &["Established"]) =>
        {
            Link::InStep
        }
        (_, ["Connected"]) => Link::Behind,
        _ => Link::Connecting,
    };
    let kib = |kind, key| values(kind, key).iter().filter_map(|kib| kib.parse::<u64>().ok()).sum::<u64>();
    let (whole, lacking) = (kib("device", "size"), kib("peer-device", "out-of-sync"));
    Reading {
        mirror: Mirror {
            is_primary: values("resource", "role") == ["Primary"],
            // After a reboot DRBD no longer says that they are up to date, since it cannot know. The epoch does.
            is_sound: are_both("device", "disk", &["UpToDate", "Consistent"]),
            link,
        },
        percent: (100 * whole.saturating_sub(lacking)).checked_div(whole).unwrap_or(0) as u8,
        attached_disks: values("device", "disk").iter().filter(|disk| **disk != "Diskless").count(),
    }
}

fn endpoints(own: Ipv4Addr, peer: Ipv4Addr) -> [String; 2] {
    [own, peer].map(|address| format!("ipv4:{address}:{PORT}"))
}

pub async fn connect(own: Ipv4Addr, peer: Ipv4Addr) -> Result<()> {
    let [own, peer] = endpoints(own, peer);
    drbdsetup("connect the mirror", ["connect", RESOURCE, &own, &peer].into_iter().chain(LINK_OPTIONS)).await.map(drop)
}

pub async fn disconnect(own: Ipv4Addr, peer: Ipv4Addr) -> Result<()> {
    let [own, peer] = endpoints(own, peer);
    drbdsetup("disconnect the mirror", ["disconnect", &own, &peer, "--force"]).await.map(drop)
}

/// The election has decided, so DRBD's own doubts about the other side are overruled.
pub async fn promote() -> Result<()> {
    for_both_disks("open the mirror for writing", "primary", &["--force"]).await
}

pub async fn thaw() -> Result<()> {
    for_both_disks("thaw the mirror", "resume-io", &[]).await
}

async fn for_both_disks(doing: &str, action: &str, options: &[&str]) -> Result<()> {
    for minor in 0..TARGETS.len() {
        drbdsetup(doing, [&[action, &minor.to_string()], options].concat()).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// As drbd-utils 9.22 prints it for DRBD 8.4.11, less some counters.
    const FILLING: &str = "\
        exists resource name:oneburst role:Primary suspended:no write-ordering:flush\n\
        exists connection name:oneburst peer-node-id:0 conn-name:peer connection:Connected role:Secondary\n\
        exists device name:oneburst volume:0 minor:0 disk:UpToDate size:1000 read:4105 blocked:no\n\
        exists peer-device name:oneburst volume:0 replication:Established peer-disk:UpToDate out-of-sync:0\n\
        exists device name:oneburst volume:1 minor:1 disk:UpToDate size:3000 read:12 blocked:no\n\
        exists peer-device name:oneburst volume:1 replication:SyncSource peer-disk:Inconsistent out-of-sync:1000\n\
        exists -\n";

    #[test]
    fn the_sides_are_in_step_only_when_all_four_disks_are_and_a_freeze_outweighs_all() {
        let reading = parse(FILLING);
        assert_eq!(reading.mirror, Mirror { is_primary: true, is_sound: true, link: Link::Behind });
        assert_eq!(reading.percent, 75);
        let filled = FILLING.replace("SyncSource peer-disk:Inconsistent", "Established peer-disk:UpToDate");
        for (from, to, link, is_sound) in [
            ("", "", Link::InStep, true),
            ("minor:1 disk:UpToDate", "minor:1 disk:Diskless", Link::Behind, false),
            ("suspended:no", "suspended:fencing", Link::Frozen, true),
            ("connection:Connected", "connection:NetworkFailure", Link::Connecting, true),
            ("connection:Connected", "connection:StandAlone", Link::None, true),
        ] {
            assert_eq!(parse(&filled.replace(from, to)).mirror, Mirror { is_primary: true, is_sound, link }, "{to}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn text_that_is_cut_short_or_foreign_never_renews_a_lease(length in 0..FILLING.len(), text in "\\PC*") {
            prop_assert_ne!(parse(&(FILLING[..length].to_owned() + &text)).mirror.link, Link::InStep);
        }
    }
}
