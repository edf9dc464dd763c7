//! One guest in QEMU, with the devices that OpenNebula's KVM driver would give it.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use oneburst_emulator::VmSpec;

use crate::network;
use crate::program::{self, Owned};

/// More than the image has, so that every guest has to grow its file system.
const DISK_SIZE: &str = "16G";

/// The memory and the devices of a suspended guest, in its folder.
const SAVED_STATE: &str = "checkpoint";

/// The file of an image, in the folder of disks. A boot disk starts from one, and a persistent disk is one.
pub fn image_file(disks: &Path, image: u32) -> PathBuf {
    disks.join(format!("image-{image}"))
}

pub struct Guest {
    qemu: Owned,
    tap: String,
    pub spec: VmSpec,
    pub powered_on: Instant,
}

impl Guest {
    /// A VM's disk stays in `disks` from one boot to the next, and one that was saved goes on. Its console goes to a file in `logs`.
    pub fn boot(spec: VmSpec, image: u32, disks: &Path, logs: &Path) -> Self {
        let dir = disks.join(spec.id.to_string());
        let context = context_disk(&spec, &dir);
        let disk = dir.join("disk.qcow2");
        if !disk.exists() {
            let image = image_file(disks, image);
            // An image that a guest has written is raw.
            let is_raw =
                program::run(Command::new("qemu-img").args(["info", "-U"]).arg(&image)).contains("file format: raw");
            let create = ["create", "-q", "-f", "qcow2", "-F", if is_raw { "raw" } else { "qcow2" }, "-b"];
            program::run(Command::new("qemu-img").args(create).arg(image).arg(&disk).arg(DISK_SIZE));
        }
        let mac = spec.context.get("ETH0_MAC").expect("every VM has a NIC");
        let tap = network::add_port(spec.id, spec.address, mac);
        let console = logs.join(format!("{}-{}.console", spec.role, spec.id));

        let mut command = Command::new("qemu-system-x86_64");
        command.args(["-nodefaults", "-no-user-config", "-display", "none", "-accel", "tcg"]);
        // Linux knows that this Atom does not speculate, and leaves out defences that are slow to emulate.
        command.args(["-cpu", "qemu64,vendor=GenuineIntel,family=6,model=28"]);
        command.args(["-uuid", &format!("00000000-0000-4000-8000-{:012}", spec.id.0)]);
        command.args(["-smp", &spec.size.cpus.to_string(), "-m", &spec.size.memory_mib.to_string()]);
        command.args(["-drive", &format!("file={},format=qcow2,if=virtio,cache=unsafe", option(&disk))]);
        for (image, mib) in persistent_disks(&spec) {
            let path = image_file(disks, image);
            let file = fs::File::options().create(true).append(true).open(&path);
            file.and_then(|file| file.set_len(mib << 20)).expect("room for a disk");
            command.args([
                "-drive",
                &format!("file={},format=raw,if=virtio,discard=unmap,id=image{image}", option(&path)),
            ]);
        }
        for (index, mib) in spec.volatile_mib.iter().enumerate() {
            let path = dir.join(format!("volatile-{index}"));
            let file = fs::File::options().create(true).append(true).open(&path);
            file.and_then(|file| file.set_len(mib << 20)).expect("room for a disk");
            command.args(["-drive", &format!("file={},format=raw,if=virtio,cache=unsafe", option(&path))]);
        }
        command.args(["-drive", &format!("file={},format=raw,if=ide,media=cdrom,id=context", option(&context))]);
        command.args(["-netdev", &format!("tap,id=nic,ifname={tap},script=no,downscript=no")]);
        command.args(["-device", &format!("virtio-net-pci,netdev=nic,mac={mac},romfile=")]);
        command.args(["-chardev", &format!("file,id=console,append=on,path={}", option(&console))]);
        command.args(["-serial", "chardev:console", "-monitor", "stdio"]);
        let (saved, loading) = (dir.join(SAVED_STATE), dir.join("loading"));
        if fs::rename(saved, &loading).is_ok() {
            command.args(["-incoming", &format!("file:{}", option(&loading))]);
        }
        let powered_on = Instant::now();
        Self { qemu: Owned::spawn(command.stdin(Stdio::piped()).stdout(Stdio::null())), tap, spec, powered_on }
    }

    pub fn cpu_time(&self) -> Duration {
        let clock = clock_getcpuclockid(Pid::from_raw(self.qemu.0.id() as i32));
        clock.and_then(|clock| clock.now()).expect("QEMU runs").into()
    }

    pub fn press_power_button(&mut self) {
        // It fails only if QEMU has just ended, which is what was asked for.
        writeln!(self.qemu.0.stdin.as_ref().expect("it is piped"), "system_powerdown").ok();
    }

    /// Puts another CONTEXT disk in the drive, as OpenNebula's driver does for `onevm updateconf`, and resizes disks.
    pub fn change_context(&mut self, spec: &VmSpec, disks: &Path) {
        let disk = context_disk(spec, &disks.join(spec.id.to_string()).join("changed"));
        let monitor = self.qemu.0.stdin.as_ref().expect("it is piped");
        writeln!(&*monitor, "eject -f context\nchange context \"{}\" raw", disk.display()).expect("QEMU runs");
        for (image, mib) in persistent_disks(spec) {
            writeln!(&*monitor, "block_resize image{image} {mib}M").expect("QEMU runs");
        }
    }

    /// Does what `virsh save` does, and returns when QEMU has ended.
    pub fn save(&mut self, disks: &Path) {
        let file = disks.join(self.spec.id.to_string()).join(SAVED_STATE);
        // The monitor takes no further command until the migration is over.
        let commands = format!("migrate_set_parameter max-bandwidth 10G\nmigrate \"file:{}\"\nquit", file.display());
        writeln!(self.qemu.0.stdin.as_ref().expect("it is piped"), "{commands}").expect("QEMU runs");
        self.qemu.0.wait().expect("it is our child");
    }

    pub fn kill(&mut self) {
        self.qemu.0.kill().expect("it is our child");
    }

    pub fn has_ended(&mut self) -> bool {
        self.qemu.has_ended()
    }

    /// Frees what the guest held, for its next boot.
    pub fn remove(self) {
        drop(self.qemu);
        network::remove_port(&self.tap);
    }
}

/// Each one's image, and its size in MiB.
fn persistent_disks(spec: &VmSpec) -> impl Iterator<Item = (u32, u64)> {
    spec.disks.iter().filter_map(|disk| Some((disk.image, disk.persistent_mib?)))
}

/// Made as OpenNebula makes it. Its files are for all to read, which they may well be on a real one.
fn context_disk(spec: &VmSpec, dir: &Path) -> PathBuf {
    let files = dir.join("context");
    fs::create_dir_all(&files).expect("room for a context");
    fs::write(files.join("context.sh"), spec.context.render()).expect("room for a context");
    if let Some(token) = &spec.token {
        fs::write(files.join("token.txt"), format!("{token}\n")).expect("room for a token");
    }
    let disk = dir.join("context.iso");
    program::run(Command::new("genisoimage").args(["-quiet", "-J", "-r", "-V", "CONTEXT", "-o"]).arg(&disk).arg(files));
    disk
}

/// A comma ends the value of one of QEMU's options, unless it is doubled.
fn option(path: &Path) -> String {
    path.display().to_string().replace(',', ",,")
}
