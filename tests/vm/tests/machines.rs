//! The image boots on the other machines that a VM template can ask for. The scenarios use BIOS and a virtio disk.

use std::fs;
use std::process::{Command, Stdio};

use oneburst_vm_tests::program::{self, Owned};
use oneburst_vm_tests::{built, wait_for};

const MAC: &str = "02:00:c0:00:02:09";
const START_SCRIPT: &str = "echo \"root=$(findmnt -no SOURCE /) $(ls /sys/firmware | grep efi).\" >/dev/ttyS0";

/// Boots with these options of QEMU, which attach the drive `root`. Returns what the context's start script prints.
fn boot(machine: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    let context =
        format!("ETH0_MAC='{MAC}'\nETH0_IP='192.0.2.9'\nONEBURST_ROLE='none'\nSTART_SCRIPT='{START_SCRIPT}'\n");
    fs::write(dir.path().join("context.sh"), context).unwrap();
    let pack = ["-quiet", "-r", "-V", "CONTEXT", "-o", "context.iso", "context.sh"];
    program::run(Command::new("genisoimage").args(pack).current_dir(&dir));
    std::os::unix::fs::symlink(built("image/oneburst.qcow2", "image"), dir.path().join("image")).unwrap();

    // The NIC leads nowhere.
    let options = format!(
        "-nodefaults -no-user-config -display none -accel tcg -m 1024 -serial file:console \
         -drive file=image,format=qcow2,if=none,id=root,snapshot=on -cdrom context.iso \
         -netdev hubport,id=nic,hubid=0 -device virtio-net-pci,netdev=nic,mac={MAC},romfile= {machine}"
    );
    let mut command = Command::new("qemu-system-x86_64");
    let mut qemu = Owned::spawn(command.args(options.split_whitespace()).current_dir(&dir).stdin(Stdio::null()));
    wait_for("the start script", || {
        assert!(!qemu.has_ended(), "QEMU has ended");
        let console = String::from_utf8_lossy(&fs::read(dir.path().join("console")).unwrap_or_default()).into_owned();
        let said = console.rsplit_once("root=/dev/").and_then(|(_, rest)| rest.split_once('.'));
        said.map(|(said, _)| said.trim().to_owned()).ok_or(console.clone())
    })
}

#[test]
fn by_uefi_on_a_q35_machine() {
    assert_eq!(boot("-machine q35 -bios OVMF.fd -device virtio-blk-pci,drive=root"), "vda3 efi");
}

#[test]
fn from_a_scsi_disk() {
    assert_eq!(boot("-device virtio-scsi-pci -device scsi-hd,drive=root"), "sda3");
}

#[test]
fn from_an_ide_disk() {
    assert_eq!(boot("-device ide-hd,drive=root"), "sda3");
}
