//! Puts a pool's `scratch` disk under the jobs' temporary folders.

use oneburst_appliance::files::{self, PUBLIC};
use oneburst_appliance::guest::Result;
use oneburst_appliance::guest::system::{self, LONG};
use oneburst_model::job_hooks::PRIVATE_TMP_FOLDER;

/// Exists from the mount until the next boot.
const NOTE: &str = "scratch-is-mounted";

/// Each boot gets a new file system, which therefore needs no journal. slurmd measures `/tmp`, so that is on it too.
const MOUNT: &str = r#"disk=/dev/$1 place=$2
if ! mountpoint -q "$place"; then
    mkfs.ext4 -q -F -m 0 -O ^has_journal -E nodiscard "$disk"
    mount -o X-mount.mkdir,nosuid,nodev,noatime,noinit_itable "$disk" "$place"
fi
install -d -m 1777 "$place/.tmp"
[ /tmp -ef "$place/.tmp" ] || mount --bind "$place/.tmp" /tmp"#;

/// `disk` is a name such as `vdb`.
pub async fn mount(disk: &str) -> Result<()> {
    if !system::in_run(NOTE).exists() {
        let mut shell = system::unconfined("sh").await;
        system::run("set the scratch disk up", shell.args(["-ec", MOUNT, "sh", disk, PRIVATE_TMP_FOLDER]), LONG)
            .await?;
        files::write(system::in_run(NOTE), "", PUBLIC)?;
    }
    Ok(())
}
