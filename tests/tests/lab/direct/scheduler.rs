//! A stock scheduler, and a front-end that elects a leader.

use oneburst_tests::{Lab, wait_until};
use test_tag::tag;

use super::two_clouds;

#[tag(needs_emulator)]
#[test]
fn neither_a_queue_that_moves_nor_an_election_is_a_failure() {
    let lab = Lab::up_with(&two_clouds(4), &["--stock-scheduler", "--prolog-time", "2"]);
    lab.wait_for_no_workers();
    let before = lab.requests_for_vms();
    let job = lab.submit("-N4");
    job.wait_for_start(1);
    assert_eq!(lab.clouds(), ["home"; 4]);
    assert_eq!(lab.requests_for_vms(), before + 4);

    let terminates = || lab.requests().iter().filter(|request| request["path"] == "one.vm.action").count();
    let earlier = terminates();
    lab.fault("election on --cloud home");
    job.completes(1);
    wait_until("the controller to notice", || terminates() > earlier || !lab.problems().is_empty());
    lab.fault("election off");
    lab.wait_for_no_workers();
    let log = lab.log("controller");
    assert!(!log.contains("refused") && !log.contains("not placed"), "{log}");
}
