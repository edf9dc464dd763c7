//! The two disks of `[state]`, as devices: which may be formatted, and mounting and growing them.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use oneburst_appliance::files::{self, PUBLIC_DIR};
use oneburst_appliance::guest::storage::{HOME, mounted_at};
use oneburst_appliance::guest::system::{self, SHORT};
use oneburst_model::persistent_state::{HOME_MIRROR, HOME_TARGET, STATE_MIRROR, STATE_MOUNT, STATE_TARGET};
use oneburst_model::printable;

use crate::{Error, Result};

const MIB: u64 = 1 << 20;
/// Partition tables, volume managers, RAID, encryption and file systems all begin within this much of an end.
const END_MIB: u64 = 16;
const SAMPLES: u64 = 64;
/// What `blkid` exits with when it knows nothing that it sees.
const NOTHING_FOUND: i32 = 2;

struct Disk {
    target: &'static str,
    mirror: &'static str,
    label: &'static str,
    place: &'static str,
}

const DISKS: [Disk; 2] = [
    Disk { target: STATE_TARGET, mirror: STATE_MIRROR, label: "oneburst-state", place: STATE_MOUNT },
    Disk { target: HOME_TARGET, mirror: HOME_MIRROR, label: "oneburst-home", place: HOME },
];

/// A place where something is mounted already is left alone. Neither disk is written to unless both are fit.
pub async fn mount() -> Result<()> {
    let mut due = Vec::new();
    for disk in DISKS.iter().filter(|disk| mounted_at(disk.place).is_none()) {
        due.push((disk, disk.is_blank().await?));
    }
    for (disk, is_blank) in due {
        let device = disk.device();
        if is_blank {
            tracing::info!("formatting {device}, which is blank");
            let mut mkfs = system::unconfined("mkfs.ext4").await;
            mkfs.args(["-q", "-m1", "-E", "nodiscard", "-L", disk.label, &device]);
            system::run(&format!("format {device}"), &mut mkfs, SHORT).await?;
        }
        files::make_dir(disk.place, PUBLIC_DIR)?;
        let mut mount = system::unconfined("mount").await;
        system::run(
            &format!("mount {device}"),
            mount.args(["-t", "ext4", "-o", "nosuid,nodev", &device, disk.place]),
            SHORT,
        )
        .await?;
    }
    Ok(())
}

/// For disks that have held data. If one is blank, that data has not reached it, and formatting would hide the loss.
pub async fn refuse_if_blank() -> Result<()> {
    for disk in &DISKS {
        let is_blank = match mounted_at(disk.place) {
            None => disk.is_blank().await?,
            // A cluster may well have no homes, but never no state.
            Some(_) => disk.place == STATE_MOUNT && holds_nothing(disk.place)?,
        };
        if is_blank {
            return Err(Error::Refused(format!(
                "the disk for {} has held data and is blank, so it was not formatted. Run `oneburst destroy`, and then \
                 `oneburst deploy --from-copy`; or start afresh with `oneburst destroy --delete-data`",
                disk.place
            )));
        }
    }
    Ok(())
}

fn holds_nothing(folder: &str) -> Result<bool> {
    let entries = std::fs::read_dir(folder).map_err(Error::on("read", folder))?;
    Ok(entries.flatten().all(|entry| entry.file_name() == "lost+found"))
}

/// Grows the file system of each disk whose size is not among those `known`, which are then brought up to date.
pub async fn grow(known: &mut [u64; 2]) -> Result<()> {
    for (disk, known) in DISKS.iter().zip(known) {
        let Ok(size) = File::open(disk.device()).and_then(|mut device| device.seek(SeekFrom::End(0))) else { continue };
        if size != *known {
            let mut resize = system::unconfined("resize2fs").await;
            system::run(&format!("grow {}", disk.place), resize.arg(disk.device()), SHORT).await?;
            *known = size;
        }
    }
    Ok(())
}

impl Disk {
    /// DRBD holds the disk under it for itself, so a write cannot go round the mirror.
    fn device(&self) -> String {
        let holders = format!("/sys/class/block/{}/holders", self.target);
        format!("/dev/{}", if Path::new(&holders).join(self.mirror).exists() { self.mirror } else { self.target })
    }

    /// False for a disk that oneburst has formatted for this place, and an error for any other that is not blank.
    async fn is_blank(&self) -> Result<bool> {
        let device = self.device();
        let is_zeroed = File::open(&device).and_then(|it| reads_as_zeroes(&it)).map_err(Error::on("read", &device))?;
        let mut blkid = oneburst_model::program::command("blkid");
        let content = match oneburst_model::program::run(blkid.args(["--probe", "--output", "export", &device]), SHORT)
            .await
        {
            Ok(found)
                if ["TYPE=ext4", &format!("LABEL={}", self.label)]
                    .iter()
                    .all(|it| found.lines().any(|line| line == *it)) =>
            {
                return Ok(false);
            }
            Ok(found) => {
                let is_telling = |line: &&str| ["TYPE=", "PTTYPE=", "LABEL="].iter().any(|key| line.starts_with(key));
                printable(&found.lines().filter(is_telling).collect::<Vec<_>>().join(" "))
            }
            Err(oneburst_model::program::Error::Failed { status, .. }) if status.code() == Some(NOTHING_FOUND) => {
                match is_zeroed {
                    true => return Ok(true),
                    false => "data of no known kind".to_owned(),
                }
            }
            Err(error) => return Err(Error::on("probe", &device)(error)),
        };
        Err(Error::Refused(format!(
            "the disk {device}, for {}, is neither blank nor oneburst's ({content}), and was left as it is. Run `oneburst \
             destroy`, and rename that image to keep it, or pass --delete-data",
            self.place
        )))
    }
}

/// Reads both ends whole, and samples from between them.
fn reads_as_zeroes(mut device: &File) -> std::io::Result<bool> {
    let mibs = device.seek(SeekFrom::End(0))? / MIB;
    let ends = (0..END_MIB.min(mibs)).flat_map(|mib| [mib, mibs - 1 - mib]);
    let (mut block, zeroes) = (vec![0; MIB as usize], vec![0; MIB as usize]);
    for mib in ends.chain((0..SAMPLES).map(|sample| mibs * sample / SAMPLES)) {
        device.read_exact_at(&mut block, mib * MIB)?;
        if block != zeroes {
            return Ok(false);
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_byte_near_either_end_or_at_a_sample_makes_a_disk_not_blank() {
        for (offset, is_blank) in
            [(None, true), (Some(15 * MIB), false), (Some(1024 * MIB - 1), false), (Some(512 * MIB), false)]
        {
            let disk = tempfile::tempfile().unwrap();
            disk.set_len(1024 * MIB).unwrap();
            offset.inspect(|offset| disk.write_all_at(&[1], *offset).unwrap());
            assert_eq!(reads_as_zeroes(&disk).unwrap(), is_blank, "{offset:?}");
        }
    }
}
