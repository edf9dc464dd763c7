//! Changing a running cluster.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use super::{one_cloud, two_clouds};

#[test]
fn deploy_shows_a_change_and_with_yes_adds_resizes_and_removes_pools_under_a_job() {
    let file = one_cloud(2) + "cpus = 1\n";
    let lab = Lab::up(&file);
    let job = lab.submit("");
    let old = job.wait_for_start(1);
    lab.configure("pools.worker.max = 3\n");
    lab.root("oneburst config apply");

    let resized = one_cloud(4) + "cpus = 2\n";
    let larger = resized.clone() + "[pools.gpu]\nmin = 1\ngpus = 1\n";
    let shown = wait_for_words("pools.worker.max: 2 -> 4 (the controller's own file overrides this)", || {
        lab.deploy("--dry-run", &larger)
    });
    assert!(shown.contains("pools.gpu.gpus: unset -> 1") && shown.contains("They were not changed"), "{shown}");
    assert_eq!(lab.status()["pools"].as_array().unwrap().len(), 1);

    let partly = lab.on_the_workstation("deploy --yes", &larger);
    let said = String::from_utf8_lossy(&partly.stderr);
    assert!(!partly.status.success() && said.contains("own file overrides pools.worker.max: take it out"), "{said}");
    let run = |options| {
        lab.attempt(&["exec", "--user", "researcher", "controller", "--", "sh", "-c", options]).status.success()
    };
    wait_until("a job with a GPU", || run("srun --gres=gpu:1 true"));
    wait_until("a job of the new size", || run("srun -p worker -c2 true"));
    let last = lab.submit("-p gpu");
    last.wait_for_start(1);
    let of_all = lab.submit("--gres=gpu:1");
    of_all.wait_for_start(1);

    let waiting = ["-p gpu --exclusive", "--gres=gpu:1 --hold"].map(|options| lab.submit(options).id);
    let refused = lab.on_the_workstation("deploy --yes", &resized);
    let said = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && said.contains("removing pool gpu would strand 2 waiting jobs"), "{said}");
    lab.user(&format!("scancel {} {}", waiting[0], waiting[1]));
    lab.deploy("--yes", &resized);
    wait_for_words("drain", || lab.root("sinfo -h -p gpu -o %T"));
    for command in ["sbatch -p gpu -o /dev/null --wrap true", "sbatch --gres=gpu:1 -o /dev/null --wrap true"] {
        assert!(!run(command), "{command} is refused");
    }
    of_all.completes(1);
    last.completes(1);
    wait_until("the pool to go", || !lab.root("sinfo -a -h -o %R").contains("gpu"));
    assert_eq!(lab.vm_of(&old).state, "RUNNING");
    job.completes(1);
    lab.wait_for_no_workers();
}

#[test]
fn a_change_that_the_controller_refuses_is_taken_back() {
    let file = one_cloud(1);
    let lab = Lab::up(&file);
    let refused = lab.on_the_workstation("deploy --yes", &(file.clone() + "[slurm]\nSchedulerType = \"sched/none\"\n"));
    assert!(String::from_utf8_lossy(&refused.stderr).contains("has refused the change"), "{refused:?}");
    assert!(!lab.deploy("", &file).contains("differ"));
    wait_until("no problem to be left", || lab.problems().is_empty());
    lab.submit("").completes(1);
}

#[tag(not_in_ci)]
#[test]
fn a_cloud_that_is_removed_is_drained_and_its_token_kept_until_its_last_vm_has_gone() {
    let lab = Lab::up(&two_clouds(2));
    let job = lab.submit("--constraint=partner");
    let node = job.wait_for_start(1);
    let has_token = || lab.root("cat /var/lib/oneburst/direct/tokens.json").contains("partner");
    lab.configure("clouds.partner.remove = true\n");
    assert!(lab.root("oneburst config apply").contains("partner"));
    wait_for_words("draining", || lab.state_and_reason(&node));
    lab.submit("--exclusive").completes(1);
    assert!(has_token());
    job.completes(1);
    lab.wait_for_no_workers();
    wait_until("the token to be given up", || !has_token());

    lab.configure("");
    lab.root("oneburst config apply");
    wait_for_words("run `oneburst deploy` again", || lab.problems());
    lab.deploy("", &two_clouds(2));
    lab.submit("--constraint=partner").completes(1);
}

#[test]
fn a_new_size_in_the_controllers_file_replaces_the_idle_vms_of_a_fixed_pool() {
    let lab = Lab::up("[clouds.home]\n[pools.worker]\nmin = 2\ncpus = 1\n");
    lab.configure("pools.worker.cpus = 2\n");
    lab.root("oneburst config apply; oneburst pool refresh worker");
    wait_for_words("2 2", || lab.root("sinfo -hN -p all -t idle -o %c | xargs"));
    assert_eq!(lab.workers().len(), 2);
}
