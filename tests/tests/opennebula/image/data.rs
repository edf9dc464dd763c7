//! A cluster's data on a stock cloud: the stock scheduler, and a `local` datastore that copies disks to the host.

use oneburst_tests::{Vm, Workstation};
use test_tag::tag;

use super::{DEPLOY, IMAGE};
use crate::{as_the_owner, prefix};

/// All is as by default, but for the sizes and the time limits, which are for real CPUs.
const CLUSTER: &str = "
inputs.ONEAPP_LDAP_ENABLE = 'YES'
slurm = { MessageTimeout = 60, BatchStartTimeout = 120 }
pools.worker = { max = 1, cpus = 1, memory = '1GiB', boot_timeout = '30m' }
[clouds.home]
[state]
home = '2GiB'
size = '1GiB'
";

fn stock_cloud(options: &[&str], cluster_file: &str) -> Workstation {
    let here =
        Workstation::new(&[&["--opennebula", &prefix(), "--qemu", IMAGE, "--stock-scheduler"], options].concat());
    here.write("cluster.toml", cluster_file);
    here
}

#[tag(needs_qemu)]
#[test]
fn a_jobs_result_outlives_a_stop_whose_copy_back_fails() {
    let here = stock_cloud(&[], CLUSTER);
    let lab = &here.lab;
    let login = here.deploy(DEPLOY);
    here.ssh(&login, "oneburst user add ada");
    here.ssh(&login, "until oneburst status --json | grep -q '\"ready\": true'; do sleep 2; done");
    as_the_owner(&here, "while onevm list --csv --list NAME | grep -q worker; do sleep 2; done");
    here.ssh(&login, "su - ada -c \"sbatch --wait --output=result --wrap 'id -un; hostname'\"");
    let result = here.ssh(&login, "cat /home/ada/result");
    assert!(result.starts_with("ada\nworker-"), "{result}");

    lab.fault("copy-back-fails on");
    let said = here.run("if oneburst stop cluster.toml --timeout 20m 2>&1; then echo 'it succeeded' >&2; exit 1; fi");
    let controller = lab.json::<Vec<Vm>>(&["vms"]).into_iter().find(|vm| vm.role == "controller").unwrap();
    assert_eq!(controller.state, "EPILOG_FAILURE");
    let advice = format!("onevm recover --retry {}", controller.id);
    assert!([&advice, "only current copy", "administrator"].iter().all(|words| said.contains(words)), "{said}");
    assert!(here.run("! oneburst start cluster.toml 2>&1").contains(&advice));

    // The lab makes that very call, as the cloud's administrator.
    lab.fault("copy-back-fails off");
    lab.act("retry", controller.id);
    assert!(here.run("oneburst stop cluster.toml 2>&1").contains("is stopped"));
    here.run("oneburst start cluster.toml --timeout 50m");
    assert_eq!(here.ssh(&login, "su - ada -c 'cat result'"), result);
}

/// Deletes the controller with its disks, after a copy that `begin_copy` brings about.
fn the_cluster_comes_back_from_its_copy(here: &Workstation, begin_copy: impl Fn()) {
    let login = here.deploy(DEPLOY);
    here.ssh(&login, "oneburst user add ada; su - ada -c 'echo copied >note'; sync");
    let images = "oneimage list --csv --no-header --list ID,STAT,TYPE,NAME";
    let newest = as_the_owner(here, &format!("{images} | cut -d, -f1 | sort -n | tail -n 1"));
    begin_copy();
    let is_a_later_copy = format!("$1 > {newest} && $2 == \"rdy\" && /BK|home/");
    as_the_owner(here, &format!("until {images} | awk -F, '{is_a_later_copy}' | grep -q .; do sleep 2; done"));

    here.lab.act("kill", "controller");
    assert!(here.run("! oneburst deploy cluster.toml --ssh-key key.pub --yes </dev/null 2>&1").contains("--from-copy"));
    let login = here.run(&format!("oneburst deploy cluster.toml --ssh-key key.pub --from-copy {DEPLOY}"));
    assert_eq!(here.ssh(&login, "su - ada -c 'cat note'"), "copied");
}

#[tag(needs_qemu)]
#[test]
fn a_lost_controller_comes_back_from_the_images_that_it_has_saved() {
    let here = stock_cloud(&[], &format!("{CLUSTER}copy_every = '1m'\n"));
    the_cluster_comes_back_from_its_copy(&here, || ());
}

#[tag(needs_qemu)]
#[test]
fn a_lost_controller_comes_back_from_one_of_opennebulas_backups() {
    let here = stock_cloud(&["--backup-datastore"], CLUSTER);
    the_cluster_comes_back_from_its_copy(&here, || drop(here.lab.run(&["run-backups"])));
}
