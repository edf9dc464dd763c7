//! Finds the VM's context.

use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount, umount};
use oneburst_onegate::{Client, Context};

use crate::files::{self, PRIVATE, PRIVATE_DIR, PUBLIC_DIR};
use crate::{Error, RUN_DIR, Result};

const DISK: &str = "/dev/disk/by-label/CONTEXT";

#[derive(Clone, Debug, clap::Args)]
pub struct ContextSource {
    /// A folder that holds context.sh and token.txt [default: the disk labelled CONTEXT]
    #[arg(long, env = "ONEBURST_CONTEXT_DIR", value_name = "DIR")]
    pub context_dir: Option<PathBuf>,
}

/// The VM that an agent runs on.
#[derive(Clone)]
pub struct ThisVm {
    pub context: Context,
    pub gate: Client,
}

impl ContextSource {
    pub fn open(&self) -> Result<ThisVm> {
        let dir = self.context_dir.clone().map_or_else(copy_from_disk, Ok)?;
        let context = Context::load(&dir)?;
        Ok(ThisVm { gate: Client::from_context(&context, &dir)?, context })
    }
}

/// The disk's files keep the modes they had on the front-end, so they are only ever seen under a folder of root's.
fn copy_from_disk() -> Result<PathBuf> {
    let dir = Path::new(RUN_DIR).join("context");
    if dir.join("context.sh").exists() {
        return Ok(dir);
    }
    files::make_dir(RUN_DIR, PUBLIC_DIR)?;
    files::make_dir(&dir, PRIVATE_DIR)?;
    if !Path::new(DISK).exists() {
        let advice = "give the VM template a CONTEXT section with TOKEN=YES, or pass --context-dir";
        return Err(Error::Unfit(format!("this VM has no disk labelled CONTEXT: {advice}")));
    }
    let mounted = dir.join("disk");
    files::make_dir(&mounted, PRIVATE_DIR)?;
    let flags = MsFlags::MS_RDONLY | MsFlags::MS_NOEXEC | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount(Some(DISK), &mounted, Some("iso9660"), flags, None::<&str>).map_err(Error::on("mount", DISK))?;
    // context.sh comes last, since it marks the copy as whole. The client explains a missing token.
    let copied =
        ["token.txt", "context.sh"].into_iter().filter(|name| mounted.join(name).exists()).try_for_each(|name| {
            let content = std::fs::read(mounted.join(name)).map_err(Error::on("read", mounted.join(name)))?;
            files::write(dir.join(name), content, PRIVATE).map(drop)
        });
    umount(&mounted).map_err(Error::on("unmount", DISK))?;
    copied.map(|()| dir)
}
