//! What `destroy` and `stop` keep.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use crate::{DIRECT, STATE, Site, WORKERS, outcome};

const IDENTITY: &str = "cat /etc/ssh/ssh_host_ed25519_key.pub /etc/oneburst/note; id ada; id grace; sha256sum /etc/munge/munge.key; \
                        sacct -anXP --starttime=now-1day --name=first -o user,state";

fn a_destroyed_cluster_goes_on_where_it_was(clouds: &str) {
    let file = format!("accounting = true\ninputs.ONEAPP_LDAP_ENABLE = 'yes'\n{clouds}{STATE}{WORKERS}");
    let site = Site::new(&file);
    let lab = &site.lab;
    site.deploy();
    lab.root("oneburst user add ada; useradd --uid 2000 --groups staff grace; echo kept >/etc/oneburst/note");
    lab.user("srun --job-name=first true");
    let (cut_short, waiting) = (lab.submit(""), lab.submit("--hold"));
    let old_node = cut_short.wait_for_start(1);
    let before = wait_for_words("researcher|COMPLETED", || lab.root(IDENTITY));
    wait_for_words("staff", || lab.root("cat /srv/oneburst/current/identity.json"));

    assert!(site.run("destroy --yes").contains("Its data is kept"));
    assert!(site.vms("worker").is_empty() && site.vms("controller").is_empty());
    site.write(&file.replace(STATE, "[state]\nkeep = false\n"));
    assert!(site.attempt("deploy").unwrap_err().contains("take `keep = false` out"));
    site.write(&file.replace("2GiB", "1GiB"));
    assert!(site.attempt("deploy").unwrap_err().contains("cannot shrink"));
    site.write(&file.replace("2GiB", "3GiB"));
    assert!(site.deploy().contains("grows to 3GiB"));
    assert_eq!(lab.root(IDENTITY), before);
    cut_short.completes(2);
    lab.user(&format!("scontrol release {}", waiting.id));
    waiting.completes(1);
    wait_until("the earlier node to go", || lab.nodes().iter().all(|node| node.name != old_node));
    assert!(!site.deploy().contains("grows"));

    assert!(outcome(site.begin("destroy --delete-data", "no\n")).unwrap_err().contains("lost for good"));
    assert!(outcome(site.begin("destroy --delete-data", "yes\n")).unwrap().contains("Deleted the disk"));
    assert!(site.run("destroy").contains("You have no cluster"));
    assert!(site.deploy().contains("Made the disk"));
    assert_eq!(lab.root("oneburst user list --json; squeue --noheader --states=all"), "[]");
}

#[tag(not_in_ci)]
#[test]
fn with_oneflow_a_destroyed_cluster_goes_on_where_it_was() {
    a_destroyed_cluster_goes_on_where_it_was("");
}

#[test]
fn with_clouds_a_destroyed_cluster_goes_on_where_it_was() {
    a_destroyed_cluster_goes_on_where_it_was(DIRECT);
}

#[test]
fn stop_lets_the_running_job_end_and_start_runs_the_waiting_one() {
    let site = Site::new(&format!("{DIRECT}{STATE}{WORKERS}[login]\n"));
    let lab = &site.lab;
    site.deploy();
    let (address, running) = (site.controller().ip, lab.submit(""));
    running.wait_for_start(1);
    assert!(site.attempt("stop --timeout=3s").unwrap_err().contains("have not ended"));
    wait_for_words("being stopped", || lab.problems());
    site.run("start");
    wait_until("the cluster to take jobs again", || lab.problems().is_empty());

    let stop = site.begin("stop", "");
    wait_for_words("being stopped", || lab.problems());
    let waiting = lab.submit("");
    wait_for_words("being stopped", || waiting.why());
    lab.user(&format!("touch end-{}", running.id));
    assert!(outcome(stop).unwrap().contains("is stopped"));
    assert!(["controller", "worker", "login"].iter().all(|role| site.vms(role).is_empty()));
    site.run("stop");

    let file = std::fs::read_to_string(&site.file).unwrap();
    site.write(&format!("slurm.NoSuchKey = 1\n{file}"));
    let refused = site.attempt("start").unwrap_err();
    assert!(refused.contains("refuses its settings") && refused.contains("NoSuchKey"), "{refused}");
    site.write(&file);
    site.run("deploy --yes");
    assert_eq!((site.controller().ip, running.state().as_str(), site.vms("login").len()), (address, "COMPLETED", 1));
    waiting.completes(1);
}

#[test]
fn stop_can_skip_a_cloud_that_is_gone_and_the_next_controller_forgets_its_vms() {
    let only_home = "[pools.worker]\nmin = 1\nmax = 1\n[clouds.home]\n";
    let file = only_home.replace("max = 1", "max = 1\nclouds = ['partner']") + "[clouds.partner]\n";
    let lab = Lab::up(&file);
    let node = lab.wait_for_idle(1).remove(0);
    lab.fault("gate-down on --cloud partner");
    wait_for_words("cloud partner cannot be read", || lab.problems());
    lab.act("kill", &node);

    for (command, file) in [("stop --skip-cloud partner", file.as_str()), ("start --yes", only_home)] {
        let output = lab.on_the_workstation(&format!("{command} --timeout=100s"), file);
        assert!(output.status.success(), "{output:?}");
    }
    wait_for_words("is healthy", || lab.status_text());
    wait_until("a new node in place of the old", || lab.wait_for_idle(1) != [node.as_str()]);
    assert_eq!(lab.clouds(), ["home"]);
}

/// To its guest, a VM that OpenNebula restarts from shared storage has had a power cut.
#[test]
fn a_controller_that_is_restarted_after_its_host_was_lost_goes_on_with_its_jobs_and_workers() {
    let site = Site::with(&format!("{DIRECT}{STATE}{WORKERS}"), &["--datastore=shared"]);
    let lab = &site.lab;
    let running = lab.submit("");
    let worker = lab.vm_of(&running.wait_for_start(1)).id;
    let held = lab.submit("--hold");
    lab.let_slurm_save();

    lab.act("crash", "controller");
    wait_until("the cloud to show the loss", || site.controller().state == "UNKNOWN");
    lab.reboot_controller("resume");
    lab.root(&format!("scontrol release {}", held.id));
    assert_ne!(lab.vm_of(&held.wait_for_start(1)).id, worker);
    [running, held].iter().for_each(|job| job.completes(1));
}

#[test]
fn a_terminated_controller_is_replaced_under_a_job_and_one_that_failed_leaves_no_disk_unusable() {
    let site = Site::new(&format!("{DIRECT}{STATE}{WORKERS}"));
    let lab = &site.lab;
    site.deploy();
    let job = lab.submit("");
    job.wait_for_start(1);
    lab.let_slurm_save();
    lab.act("terminate", "controller");
    lab.fault("boot-failure on --pool controller");
    assert!(site.attempt("start").unwrap_err().contains("does not run"));
    lab.fault("boot-failure off");
    site.deploy();
    job.completes(1);

    let controller = site.controller().id;
    lab.fault("terminate-fails on");
    lab.act("crash", controller);
    // The real servers' dummy datastore leaves no data on the host.
    let advice = if Lab::has_real_servers() { "see that it is off" } else { "bring the host back" };
    for command in ["deploy --yes", "upgrade --image oneburst-next", "stop"] {
        wait_for_words(advice, || site.attempt(&format!("{command} --timeout=1s")).err().unwrap_or_default());
    }
    assert_eq!(site.controller().id, controller);
}
