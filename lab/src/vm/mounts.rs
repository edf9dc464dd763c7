//! A VM's file systems. Every mount is made in a private namespace, and none is ever seen by the host.

use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, makedev, mknod, umask};
use nix::unistd::{chdir, pivot_root};

use super::hardware::Hardware;
use super::{DRBD_SOCKET, Guest};
use crate::files;
use crate::process::FirstProcess;

const PCI_DEVICES: &str = "/sys/bus/pci/devices";
const NULL_DEVICE: (u64, u64) = (1, 3);
const DEVICES: [(&str, (u64, u64)); 7] = [
    ("null", NULL_DEVICE),
    ("fuse", (10, 229)),
    ("zero", (1, 5)),
    ("full", (1, 7)),
    ("random", (1, 8)),
    ("urandom", (1, 9)),
    ("tty", (5, 0)),
];

/// Gives the caller a mount namespace of its own, from which no mount or unmount spreads.
pub fn detach() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
}

/// A mount namespace that nobody else uses.
pub struct Mounts(());

impl Mounts {
    pub fn private(_: &FirstProcess) -> Result<Self> {
        detach().context("cannot make a private mount namespace")?;
        Ok(Self(()))
    }

    pub fn fresh(&self, kind: &str, at: impl AsRef<Path>, options: &str) -> Result<()> {
        self.fresh_with(kind, at.as_ref(), MsFlags::empty(), options)
    }

    /// Takes a mount out of this namespace, with every mount below it.
    pub fn remove(&self, at: &str) -> Result<()> {
        umount2(at, MntFlags::MNT_DETACH).with_context(|| format!("cannot unmount {at}"))
    }

    fn fresh_with(&self, kind: &str, at: &Path, flags: MsFlags, options: &str) -> Result<()> {
        std::fs::create_dir_all(at)?;
        mount(Some(kind), at, Some(kind), flags, Some(options))
            .with_context(|| format!("cannot mount {kind} on {}; does the kernel have `{kind}`?", at.display()))
    }

    pub fn bind(&self, from: impl AsRef<Path>, at: impl AsRef<Path>) -> Result<()> {
        let from = from.as_ref();
        let at = at.as_ref();
        mount(Some(from), at, None::<&str>, MsFlags::MS_BIND, None::<&str>)
            .with_context(|| format!("cannot mount {} on {}", from.display(), at.display()))
    }

    fn bind_read_only(&self, from: impl AsRef<Path>, at: &str) -> Result<()> {
        self.bind(from, at)?;
        let flags = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
        mount(None::<&str>, at, None::<&str>, flags, None::<&str>).with_context(|| format!("cannot protect {at}"))
    }

    /// Makes the VM's disk the root, after which no file of the host can be reached.
    pub fn enter_root(&self, guest: &Guest) -> Result<()> {
        let [upper, work, root] = ["upper", "work", "root"].map(|name| guest.disk.overlay().join(name));
        let logs = root.join("var/log/oneburst");
        [&upper, &work, &guest.disk.daemon_logs()].into_iter().try_for_each(std::fs::create_dir_all)?;
        let lower = guest.layers.iter().map(|layer| layer.to_string_lossy()).collect::<Vec<_>>().join(":");
        // With an index, the kernel would refuse a disk whose last boot is still being unmounted.
        let options = format!("lowerdir={lower},upperdir={},workdir={},index=off", upper.display(), work.display());
        self.fresh("overlay", &root, &options)?;
        std::fs::create_dir_all(&logs)?;
        self.bind(guest.disk.daemon_logs(), logs)?;
        self.bind(&guest.home, root.join("home"))?;
        if let Some(state) = &guest.state {
            let place = root.join(&oneburst_model::persistent_state::STATE_MOUNT[1..]);
            [state, &place].into_iter().try_for_each(|folder| files::make_dir(folder, 0o755))?;
            self.bind(state, place)?;
        }
        if guest.disk.drbd_socket().exists() {
            files::write(root.join(DRBD_SOCKET), 0o600, "")?;
            self.bind(guest.disk.drbd_socket(), root.join(DRBD_SOCKET))?;
        }
        self.fresh("proc", root.join("proc"), "")?;
        self.fresh_with("sysfs", &root.join("sys"), MsFlags::MS_RDONLY, "")?;

        chdir(&root)?;
        pivot_root(".", ".").context("cannot change to the VM's root")?;
        umount2(".", MntFlags::MNT_DETACH).context("cannot leave the host's root")?;
        chdir("/")?;

        self.fresh("tmpfs", "/run", "mode=755")?;
        files::make_dir("/run/lock", 0o1777)?;
        self.devices(guest.hardware.size.gpus)?;
        self.show(guest.hardware)
    }

    fn devices(&self, gpus: u32) -> Result<()> {
        self.fresh("tmpfs", "/dev", "mode=755")?;
        self.fresh("tmpfs", "/dev/shm", "mode=1777")?;
        self.fresh("devpts", "/dev/pts", "newinstance,gid=5,mode=620,ptmxmode=666")?;
        // With NVIDIA's own numbers, these would open the host's GPUs.
        let gpus = (0..gpus).map(|minor| (format!("nvidia{minor}"), NULL_DEVICE));
        let usual_mask = umask(Mode::empty());
        for (name, (major, minor)) in DEVICES.map(|(name, number)| (name.to_owned(), number)).into_iter().chain(gpus) {
            mknod(
                &Path::new("/dev").join(&name),
                SFlag::S_IFCHR,
                Mode::from_bits_truncate(0o666),
                makedev(major, minor),
            )
            .with_context(|| format!("cannot make /dev/{name}"))?;
        }
        umask(usual_mask);
        symlink("pts/ptmx", "/dev/ptmx")?;
        symlink("/proc/self/fd", "/dev/fd")?;
        for (number, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
            symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}"))?;
        }
        Ok(())
    }

    /// Covers what the kernel says of the host with what holds for the VM.
    fn show(&self, hardware: Hardware) -> Result<()> {
        let shown = Path::new("/run/lab");
        // Most of these settings are the host's own.
        self.bind_read_only("/proc/sys", "/proc/sys")?;
        if Path::new("/proc/sysrq-trigger").exists() {
            self.bind("/dev/null", "/proc/sysrq-trigger")?;
        }
        for (name, content, at) in [
            ("meminfo", hardware.meminfo(), "/proc/meminfo"),
            ("cpuinfo", hardware.cpuinfo(), "/proc/cpuinfo"),
            ("boot_id", std::fs::read_to_string("/proc/sys/kernel/random/uuid")?, "/proc/sys/kernel/random/boot_id"),
        ] {
            files::write(shown.join(name), 0o444, content)?;
            self.bind_read_only(shown.join(name), at)?;
        }
        // The worker agent would take a GPU of the host's for one of the VM's that has no driver.
        if Path::new(PCI_DEVICES).exists() {
            files::make_dir(shown.join("pci"), 0o755)?;
            self.bind_read_only(shown.join("pci"), PCI_DEVICES)?;
        }
        // `guest/nvml.c` reads it.
        files::write(shown.join("gpu-cpus"), 0o444, hardware.gpu_cpus())?;
        for (name, line) in hardware.cpu_files() {
            files::write(shown.join("cpu").join(name), 0o444, line + "\n")?;
        }
        self.bind_read_only(shown.join("cpu"), "/sys/devices/system/cpu")
    }
}
