//! The copy of the data off the controller's host, and what else `deploy` changes in a running cluster.
//!
//! Real servers have a datastore on the host, or one for backups, only in `make test-opennebula-vm`.

use oneburst_tests::{wait_for_words, wait_until};
use test_tag::tag;

use crate::{DIRECT, KEY, OTHER_KEY, STATE, Site, WORKERS};

fn copied_at(site: &Site) -> Option<u64> {
    site.lab.status()["data_copy"]["made_at_ms"].as_u64()
}

#[tag(needs_emulator)]
#[test]
fn the_controller_copies_its_data_by_itself_and_deploy_brings_it_back_when_the_host_is_lost() {
    let site = Site::new(&format!("inputs.ONEAPP_LDAP_ENABLE = 'yes'\n{DIRECT}{STATE}copy_every = '4s'\n{WORKERS}"));
    let lab = &site.lab;
    site.deploy();
    lab.root("oneburst user add ada; runuser -l ada -c 'srun sh -c \"echo results >thesis\"'");
    let written_at: u64 = lab.root("date +%s%3N").parse().unwrap();
    wait_until("a copy that has the file", || copied_at(&site) > Some(written_at));
    assert!(lab.status_text().contains("last copied off the controller's host"));
    lab.fault("copy-fails on");
    wait_for_words("cannot be copied off the controller's host", || lab.problems());
    let old_worker = lab.workers()[0].id;
    lab.act("kill", "controller");
    lab.fault("copy-fails off");

    assert!(site.attempt("deploy --yes").unwrap_err().contains("--from-copy"));
    site.run("deploy --from-copy");
    assert!(lab.workers().iter().all(|vm| vm.id != old_worker));
    assert_eq!(lab.root("runuser -l ada -c 'srun cat thesis'"), "results");
    wait_until("the older copies to go", || {
        lab.call_oned("one.imagepool.info", &["-2", "-1", "-1"]).matches("home, copy of").count() == 1
    });

    // An idle worker would be replaced.
    let busy_worker = lab.vm_of(&lab.submit("").wait_for_start(1));
    site.deploy_with_key(OTHER_KEY);
    for vm in [site.controller().id, busy_worker.id] {
        let keys = wait_for_words(OTHER_KEY, || lab.on(vm, "cat /root/.ssh/authorized_keys"));
        assert!(!keys.contains(KEY), "{keys}");
    }
}

#[tag(needs_emulator)]
#[test]
fn a_service_gets_disks_and_backups_by_default_and_deploy_shrinks_a_fixed_pool_around_a_job() {
    let file = "[pools.worker]\nmin = 3\ncpus = 1\nmemory = '1GiB'\nidle_timeout = '1s'\n";
    let site = Site::with(file, &["--backup-datastore"]);
    let lab = &site.lab;
    assert!(site.deploy().contains("It is backed up to datastore"));
    let oldest = lab.workers()[0].clone();
    lab.wait_for_idle(3);
    let job = lab.submit(&format!("--nodelist={}", oldest.hostname));
    job.wait_for_start(1);
    wait_for_words("has not been copied off", || lab.status_text());
    lab.run(&["run-backups"]);

    lab.configure("pools.worker.boot_timeout = '9m'");
    lab.root("oneburst config apply");
    site.write(&format!("{}boot_timeout = '8m'\n", file.replace("min = 3", "min = 1")));
    let said = site.attempt("deploy --yes").unwrap_err();
    assert!(said.contains("overrides pools.worker.boot_timeout") && !said.contains("The change is in force"), "{said}");
    wait_until("the idle VMs to go", || lab.workers().iter().map(|vm| vm.id).eq([oldest.id]));
    job.completes(1);
    wait_until("the backup to show", || copied_at(&site).is_some());
}
