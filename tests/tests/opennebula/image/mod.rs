//! The appliance image under OpenNebula's own QEMU driver and libvirt, in software emulation.

mod data;

use oneburst_tests::Workstation;
use test_tag::tag;

use crate::{as_the_owner, assert_nothing_is_left, prefix};

const IMAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/image/oneburst.qcow2");
const DEPLOY: &str = "--yes --cpu-model qemu64 --controller-cpus 1 --controller-memory 1GiB --timeout 50m";

/// The usual limits are for real CPUs.
const CLUSTER: &str = "
slurm = { MessageTimeout = 60, BatchStartTimeout = 120 }
pools.worker = { min = 1, cpus = 1, memory = '1GiB', boot_timeout = '30m' }
";

#[tag(needs_qemu)]
#[test]
fn the_image_boots_by_bios_and_by_uefi_from_oneds_context_disk_and_runs_a_job() {
    let here = Workstation::new(&["--opennebula", &prefix(), "--qemu", IMAGE]);
    here.write("cluster.toml", CLUSTER);
    let login = here.deploy(&format!("{DEPLOY} --uefi worker"));

    let firmware = "test -d /sys/firmware/efi && echo UEFI || echo BIOS";
    assert_eq!(here.ssh(&login, firmware), "BIOS");
    let on_the_worker = |script: &str| here.ssh(&login, &format!("srun --chdir=/ sh -c '{script}'"));
    assert_eq!(on_the_worker(firmware), "UEFI");
    assert!(on_the_worker("cat /sys/class/dmi/id/product_name").contains("Q35"));
    assert_eq!(on_the_worker("findmnt -n -o FSTYPE /home"), "nfs4");
    assert_eq!(here.ssh(&login, "getent hosts $(sinfo -h -p all -o %N) | xargs"), "10.77.0.3 worker-0--service-1");

    let record = as_the_owner(&here, "onevm show 1 --json");
    let record: serde_json::Value = serde_json::from_str(&record).unwrap();
    let port = record["VM"]["TEMPLATE"]["GRAPHICS"]["PORT"].as_str().unwrap();
    assert_eq!(here.run(&format!("bash -c 'head -c 3 </dev/tcp/127.0.0.1/{port}'")), "RFB", "its console");

    here.run("oneburst destroy cluster.toml --yes");
    assert_nothing_is_left(&here);
}

#[tag(needs_qemu)]
#[test]
fn with_the_direct_provider_a_worker_joins_over_the_channel_and_a_change_arrives_on_a_new_context_disk() {
    let here = Workstation::new(&["--opennebula", &prefix(), "--qemu", IMAGE]);
    let file = CLUSTER.to_owned() + "[clouds.home]\n";
    here.write("cluster.toml", &file);
    let login = here.deploy(DEPLOY);
    here.ssh(&login, "until oneburst status --json | grep -q '\"idle\": 1'; do sleep 5; done");
    assert_eq!(here.ssh(&login, "srun --chdir=/ findmnt -n -o FSTYPE /home"), "nfs4");
    assert!(here.ssh(&login, "findmnt -n -o OPTIONS /home").contains("nosuid"));

    here.write("cluster.toml", file.replace("slurm = {", "slurm = { KillWait = 41,"));
    here.run("oneburst deploy cluster.toml --yes --timeout 10m");
    assert!(here.ssh(&login, "scontrol show config | grep ^KillWait").contains("41"));
    here.run("oneburst destroy cluster.toml --yes");
    assert_nothing_is_left(&here);
}
