//! Finds the VM's context.

use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use oneburst_onegate::{Client, Context};

use crate::files::{self, PRIVATE, PRIVATE_DIR, PUBLIC_DIR};
use crate::{ATTACHED_DIR, Error, RUN_DIR, Result};

const DISK: &str = "/dev/disk/by-label/CONTEXT";
/// Beside the copy, says which medium that was made from.
const COPIED: &str = "medium";
const MOUNT_POINT: &str = "disk";

#[derive(Clone, Debug, clap::Args)]
pub struct ContextSource {
    /// A folder that holds context.sh and token.txt [default: the disk labelled CONTEXT]
    #[arg(long, env = "ONEBURST_CONTEXT_DIR", value_name = "DIR")]
    pub context_dir: Option<PathBuf>,
}

/// The VM that an agent runs on, in a OneFlow service.
#[derive(Clone)]
pub struct ThisVm {
    pub context: Context,
    pub gate: Client,
}

impl ContextSource {
    pub(crate) fn dir(&self) -> Result<PathBuf> {
        // A head node may be a VM with a context of its own, which is nothing to do with oneburst.
        let attached = Some(PathBuf::from(ATTACHED_DIR)).filter(|dir| dir.exists());
        attached.or_else(|| self.context_dir.clone()).map_or_else(copy_from_disk, Ok)
    }

    /// The context alone, which needs no token.
    pub fn context(&self) -> Result<Context> {
        Ok(Context::load(&self.dir()?)?)
    }

    /// Copies the context's folder with all that it holds, such as the files of `FILES_DS`, to a new one.
    pub fn copy_all_to(&self, target: &Path) -> Result<()> {
        let copy = |from: &Path| {
            let status = std::process::Command::new("cp").args(["-R", "--"]).arg(from).arg(target).status();
            let copied = status.map_err(Error::on("copy", from))?.success();
            copied.then_some(()).ok_or_else(|| Error::Unfit(format!("cannot copy the context to {}", target.display())))
        };
        let dir = self.dir()?;
        if self.context_dir.is_some() {
            return copy(&dir);
        }
        let mount_point = dir.join(MOUNT_POINT);
        let copier = || mount_for_this_thread(&mount_point).and_then(|()| copy(&mount_point));
        std::thread::scope(|scope| scope.spawn(copier).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn open(&self) -> Result<ThisVm> {
        let dir = self.dir()?;
        let context = Context::load(&dir)?;
        Ok(ThisVm { gate: Client::from_context(&context, &dir)?, context })
    }

    /// This VM's own token for OneGate. In a OneFlow service the controller knows a worker by it too.
    pub fn onegate_token(&self) -> Result<String> {
        let path = self.dir()?.join("token.txt");
        Ok(std::fs::read_to_string(&path).map_err(Error::on("read", path))?.trim().to_owned())
    }
}

/// The disk's files keep the modes they had on the front-end, so they are only ever seen under a folder of root's.
fn copy_from_disk() -> Result<PathBuf> {
    let dir = Path::new(RUN_DIR).join("context");
    // While OpenNebula changes the disk, there is none.
    let medium = medium_number();
    if dir.join("context.sh").exists()
        && medium.as_ref().is_none_or(|number| std::fs::read(dir.join(COPIED)).is_ok_and(|copied| copied == *number))
    {
        return Ok(dir);
    }
    if !Path::new(DISK).exists() {
        let advice = "give the VM template a CONTEXT section with TOKEN=YES, or pass --context-dir";
        return Err(Error::Unfit(format!("this VM has no disk labelled CONTEXT: {advice}")));
    }
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::Unfit("only root can read this VM's context: run the command as root".to_owned()));
    }
    let mount_point = dir.join(MOUNT_POINT);
    files::make_dir(RUN_DIR, PUBLIC_DIR)?;
    files::make_dir(&dir, PRIVATE_DIR)?;
    files::make_dir(&mount_point, PRIVATE_DIR)?;
    let copier = std::thread::spawn(move || {
        mount_for_this_thread(&mount_point)?;
        // context.sh comes last, since it marks the copy as whole. The client explains a missing token.
        for name in ["token.txt", "context.sh"].into_iter().filter(|name| mount_point.join(name).exists()) {
            let content = std::fs::read(mount_point.join(name)).map_err(Error::on("read", mount_point.join(name)))?;
            files::write(dir.join(name), content, PRIVATE)?;
        }
        files::write(dir.join(COPIED), medium.unwrap_or_default(), PRIVATE)?;
        Ok(dir)
    });
    copier.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The kernel counts the media that its drives have held, so this changes when a running VM gets a new context.
fn medium_number() -> Option<Vec<u8>> {
    let device = Path::new(DISK).canonicalize().ok()?;
    std::fs::read(Path::new("/sys/class/block").join(device.file_name()?).join("diskseq")).ok()
}

/// The mount ends with the thread, however that ends. One left behind would lock the drive against a new context.
fn mount_for_this_thread(mount_point: &Path) -> Result<()> {
    let flags = MsFlags::MS_RDONLY | MsFlags::MS_NOEXEC | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    unshare(CloneFlags::CLONE_NEWNS)
        .and_then(|()| mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>))
        .and_then(|()| mount(Some(DISK), mount_point, Some("iso9660"), flags, None::<&str>))
        .map_err(Error::on("mount", DISK))
}
