//! VMs and clouds are known by what does not change.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use serde_json::Value;
use test_tag::tag;

use super::{one_cloud, two_clouds};

/// The controller's token for each cloud, with the address that it is for.
fn tokens(lab: &Lab) -> Value {
    serde_json::from_str::<Value>(&lab.root("cat /var/lib/oneburst/direct/tokens.json")).unwrap()["clouds"].take()
}

fn wait_for_tokens(lab: &Lab, clouds: &[&str]) {
    wait_until(&format!("tokens for just {clouds:?}"), || tokens(lab).as_object().unwrap().keys().eq(clouds));
}

#[test]
fn a_renamed_worker_keeps_its_job_and_destroy_ends_it_and_the_renamed_controller() {
    let file = one_cloud(2);
    let lab = Lab::up(&file);
    let job = lab.submit("");
    let worker = lab.vm_of(&job.wait_for_start(1));
    lab.run(&["rename", &worker.id.to_string(), "my-experiment"]);
    lab.run(&["rename", &lab.controller_id().to_string(), "head"]);
    lab.let_the_controller_look(3);

    // An agent that has lost its ledger has only the cloud's records to go by.
    lab.root("pkill -STOP -f '^[a-z/]*oneburst controller'; rm /var/lib/oneburst/direct/ledger.json");
    lab.signal("controller", "KILL", "oneburst controller");
    lab.let_the_controller_look(3);
    assert!(lab.deploy("--yes", &one_cloud(3)).contains("in force"));
    assert_eq!((job.state(), job.starts().len(), lab.workers().len()), ("RUNNING".to_owned(), 1, 1));

    let destroyed = lab.on_the_workstation("destroy --yes --hard", &file);
    assert!(destroyed.status.success(), "{destroyed:?}");
    assert_eq!(lab.json::<Value>(&["vms"]), serde_json::json!([]));
}

#[tag(not_in_ci)]
#[test]
fn a_table_that_is_renamed_or_pointed_at_another_oned_drains_its_vms_and_leaves_none_behind() {
    let pool = "[pools.worker]\nmax = 3\nidle_timeout = \"2s\"\n";
    let lab = Lab::up(&format!("[clouds.home]\n[clouds.partner]\n[clouds.spare]\n{pool}"));
    wait_for_tokens(&lab, &["home", "partner", "spare"]);
    let first_tokens = tokens(&lab);
    let friend_at = |cloud: &str| {
        format!("[clouds.home]\n[clouds.friend]\nendpoint = {}\n{pool}", first_tokens[cloud]["access"]["endpoint"])
    };
    let start_in = |feature: &str, cloud: &str| {
        let job = lab.submit(&format!("--exclusive --constraint={feature}"));
        let node = job.wait_for_start(1);
        assert_eq!(lab.vm_of(&node).cloud.unwrap(), cloud);
        (job, node)
    };

    let (before_the_rename, node) = start_in("partner", "partner");
    lab.deploy("--yes", &friend_at("partner"));
    wait_for_words("draining", || lab.state_and_reason(&node));
    let (before_the_move, node) = start_in("friend", "partner");
    before_the_rename.completes(1);
    wait_for_tokens(&lab, &["friend", "home"]);

    lab.deploy("--yes", &friend_at("spare"));
    wait_for_words("draining", || lab.state_and_reason(&node));
    start_in("friend", "spare").0.completes(1);
    before_the_move.completes(1);
    lab.wait_for_no_workers();
    wait_for_tokens(&lab, &["friend", "home"]);
    wait_until("no problem to be left", || lab.problems().is_empty());
}

#[test]
fn no_command_forgets_a_cloud_that_the_file_lacks_and_destroy_knows_one_under_another_name() {
    let state = "[state]\nkeep = false\n";
    let lab = Lab::up(&(two_clouds(1) + "min = 1\nclouds = [\"partner\"]\n" + state));
    let endpoint = tokens(&lab)["partner"]["access"]["endpoint"].to_string();
    let only_home = one_cloud(1) + state;
    wait_until("the register to have the cloud", || {
        lab.call_oned("one.templatepool.info", &["-3", "-1", "-1"]).contains("CLOUDS_IN_USE")
    });
    lab.act("kill", lab.controller_id());
    for (command, words) in [("deploy --yes", "a new controller would never end"), ("destroy --yes", "--skip-cloud")] {
        let refused = lab.on_the_workstation(command, &only_home);
        assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains(words), "{refused:?}");
    }
    let renamed = format!("{only_home}[clouds.friend]\nendpoint = {endpoint}\n");
    let destroyed = lab.on_the_workstation("destroy --yes --hard", &renamed);
    assert!(destroyed.status.success(), "{destroyed:?}");
    assert_eq!(lab.workers().len(), 0);
}

#[tag(needs_emulator)]
#[test]
fn two_zones_of_a_federation_keep_each_others_tokens() {
    let lab = Lab::up_with(&two_clouds(2), &["--federation"]);
    wait_for_tokens(&lab, &["home", "partner"]);
    let first_tokens = tokens(&lab);
    // Each request for a VM has the controller look for spent tokens in that cloud.
    for job in ["partner", "home"].map(|cloud| lab.submit(&format!("--constraint={cloud}"))) {
        job.completes(1);
    }
    lab.wait_for_no_workers();
    assert_eq!(tokens(&lab), first_tokens);
    assert!(!lab.log("controller").contains("cannot be read"));
}
