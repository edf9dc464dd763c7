//! Each failure has a reason in `status` and `why`, and heals when its cause ends.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use super::one_cloud;

#[test]
fn no_more_is_asked_for_than_the_quota_allows_and_a_raised_one_is_noticed() {
    let lab = Lab::up(&one_cloud(4));
    lab.wait_for_no_workers();
    let before = lab.requests_for_vms();
    lab.fault("no-quota on --room 1");
    let jobs = [(); 3].map(|()| lab.submit("--exclusive"));
    jobs[0].wait_for_start(1);
    wait_for_words("the account has a quota of 2 for VMS", || jobs[2].why());
    wait_for_words("the account has a quota of 2 for VMS", || lab.problems());
    assert_eq!(lab.requests_for_vms(), before + 1);
    lab.fault("no-quota off");
    jobs[2].wait_for_start(1);
    assert_eq!(lab.requests_for_vms(), before + 3);
    wait_until("no problem to be left", || lab.problems().is_empty());
}

#[tag(not_in_ci)]
#[test]
fn no_lease_no_host_and_a_failed_boot_are_named_and_need_no_administrator() {
    // A real oned's network is not filled. Its user is given a quota of leases.
    let no_lease = if Lab::has_real_servers() { "LEASES" } else { "Cannot get IP/MAC lease" };
    let lab = Lab::up(&one_cloud(2));
    for (fault, words) in [("no-lease", no_lease), ("no-capacity", "capacity"), ("boot-failure", "failed to boot")] {
        lab.wait_for_no_workers();
        lab.fault(&format!("{fault} on"));
        let job = lab.submit("");
        wait_for_words(words, || job.why());
        wait_for_words(words, || lab.problems());
        lab.fault(&format!("{fault} off"));
        job.completes(1);
    }
    lab.wait_for_no_workers();
}

#[test]
fn a_locked_vm_is_named_and_goes_once_it_is_unlocked() {
    let lab = Lab::up(&one_cloud(2));
    let job = lab.submit("");
    let vm = lab.vm_of(&job.wait_for_start(1)).id;
    lab.fault("locked on");
    job.completes(1);
    wait_for_words(&format!("`onevm unlock {vm}`"), || lab.problems());
    lab.fault("locked off");
    lab.wait_for_no_workers();
}

#[test]
fn a_vm_on_a_lost_host_is_abandoned_across_a_restart_and_ended_when_that_can_be() {
    let lab = Lab::up(&one_cloud(1));
    let job = lab.submit("");
    let lost = lab.vm_of(&job.wait_for_start(1));
    lab.fault("terminate-fails on");
    lab.act("crash", lost.id);
    assert_ne!(job.wait_for_start(2), lost.hostname, "it does not count against a max of 1");
    let report = format!("`onevm recover --delete {}`", lost.id);
    wait_for_words(&report, || lab.problems());

    lab.signal("controller", "KILL", "oneburst controller");
    lab.let_the_controller_look(3);
    assert_eq!(wait_for_words(&report, || lab.problems()).matches(&report).count(), 1);
    assert_eq!(lab.status()["pools"][0]["vms"], 1);
    lab.fault("terminate-fails off");
    job.completes(2);
    lab.wait_for_no_workers();
    wait_until("no problem to be left", || lab.problems().is_empty());
}
