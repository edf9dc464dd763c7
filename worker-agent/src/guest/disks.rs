//! Grows partitions and file systems to the size that OpenNebula has given their disks.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use nix::sys::stat::{major, minor};
use oneburst_appliance::daemon::systemd::run_tool;
use oneburst_model::program::{Error, USUAL_LIMIT, command, run};
use oneburst_onegate::Context;

use super::value;

/// In sectors. Less than this is only what alignment and the partition table leave.
const LEAST_GAIN: u64 = 8192;

pub async fn grow(context: &Context) -> anyhow::Result<()> {
    let mut outcome = Ok(());
    for mount_point in mount_points(context) {
        outcome = outcome.and(grow_one(mount_point).await.with_context(|| format!("cannot grow {mount_point}")));
    }
    outcome
}

fn mount_points(context: &Context) -> Vec<&str> {
    let grows_root = value(context, "GROW_ROOTFS").is_none_or(|answer| answer.eq_ignore_ascii_case("yes"));
    let others = value(context, "GROW_FS").unwrap_or_default().split_whitespace();
    grows_root.then_some("/").into_iter().chain(others.filter(|place| !(grows_root && *place == "/"))).collect()
}

async fn grow_one(mount_point: &str) -> anyhow::Result<()> {
    anyhow::ensure!(mount_point.starts_with('/'), "GROW_FS takes the full paths of mount points");
    let device = std::fs::metadata(mount_point)?.dev();
    let in_sysfs = PathBuf::from(format!("/sys/dev/block/{}:{}", major(device), minor(device)));
    let in_sysfs = in_sysfs.canonicalize().context("it is not on a disk")?;
    if let Some((disk, number)) = partition_with_room(&in_sysfs) {
        match run(command("growpart").arg(disk).arg(number.to_string()), USUAL_LIMIT).await {
            // Another partition follows it.
            Err(Error::Failed { status, .. }) if status.code() == Some(1) => {}
            grown => drop(grown.context("growpart")?),
        }
    }
    Ok(run_tool("/usr/lib/systemd/systemd-growfs", [mount_point]).await.map(drop)?)
}

/// The disk and the number of a partition that ends before its disk does.
fn partition_with_room(in_sysfs: &Path) -> Option<(PathBuf, u64)> {
    let number = |file: &str| std::fs::read_to_string(in_sysfs.join(file)).ok()?.trim().parse::<u64>().ok();
    let (partition, disk) = (number("partition")?, Path::new("/dev").join(in_sysfs.parent()?.file_name()?));
    (number("start")? + number("size")? + LEAST_GAIN < number("../size")?).then_some((disk, partition))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_root_grows_unless_it_is_told_not_to_and_others_when_they_are_named() {
        let grown = |context: &str| mount_points(&Context::parse(context).unwrap()).join(" ");
        assert_eq!([grown(""), grown("GROW_ROOTFS=' yes'"), grown("GROW_ROOTFS=NO")], ["/", "/", ""]);
        assert_eq!([grown("GROW_FS='/data /'"), grown("GROW_ROOTFS=no\nGROW_FS=/")], ["/ /data", "/"]);
    }
}
