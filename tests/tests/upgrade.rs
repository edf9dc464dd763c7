//! A cluster of the released programs is upgraded under a running job. `make test-upgrade` builds those and runs this.

use std::path::PathBuf;
use std::process::Stdio;

use oneburst_tests::{Lab, Vm, release, wait_for, wait_for_words, wait_until};

const AGENTS: [&str; 2] = ["oneburst", "oneburst-worker"];

fn released_programs() -> PathBuf {
    std::env::var_os("RELEASED_PROGRAMS").expect("`make test-upgrade` sets RELEASED_PROGRAMS").into()
}

fn install_todays_programs(lab: &Lab, vm: &str) {
    for program in AGENTS {
        let install = format!("cat >/usr/bin/new; chmod 755 /usr/bin/new; mv /usr/bin/new /usr/bin/{program}");
        lab.send(vm, &Lab::programs().join(program), &install);
    }
}

/// Does what a newer package does: replaces the programs, and restarts the agent and nothing else.
fn upgrade(lab: &Lab, vm: &str, agent: &str) {
    install_todays_programs(lab, vm);
    lab.signal(vm, "TERM", agent);
}

fn isolates_jobs(lab: &Lab) -> bool {
    lab.root("scontrol show config").contains("/tmpfs")
}

#[test]
fn a_job_outlives_the_upgrade_of_its_controller_and_then_of_its_worker_and_released_workers_still_join() {
    let lab = Lab::of_programs(released_programs()).start(release::CLUSTER, &[]);
    release::exercise(&lab);
    let job = lab.submit("-p worker --exclusive");
    let node = job.wait_for_start(1);
    let logged = || ["starting slurmctld", "reconfiguring Slurm"].map(|it| lab.log("controller").matches(it).count());
    let [starts, reconfigures] = logged();

    upgrade(&lab, "controller", "oneburst controller");
    wait_for_words("Moving a cluster onto disks", || lab.root("oneburst status 2>&1 || true"));
    lab.let_the_controller_look(3);
    wait_for_words("is healthy", || lab.status_text());
    assert_eq!(logged(), [starts, reconfigures + 1], "one reconfigure brings in the new settings");
    assert_eq!(lab.root("id -Gn ada; scontrol -o show reservation class | grep -c spare"), "ada physics\n1");
    assert!(!isolates_jobs(&lab), "that cannot change under a job");
    lab.user(&format!("srun --jobid={} --overlap true", job.id));

    // New VMs still boot the released programs.
    let second = lab.submit("-p spare --time=5");
    let released_worker = second.wait_for_start(1);
    let digest_on = |vm: &str| lab.on(vm, "sha256sum /usr/bin/oneburst-worker");
    assert_ne!(digest_on(&released_worker), digest_on("controller"));
    lab.act("kill", released_worker);
    second.wait_for_start(2);
    second.completes(2);

    upgrade(&lab, &node, "oneburst-worker run");
    wait_for_words("# a node of oneburst", || lab.on(&node, "cat /etc/hosts"));
    job.completes(1);
    wait_until("jobs to get a /tmp of their own", || isolates_jobs(&lab));
    assert_eq!(lab.user("srun -p spare --time=5 stat -c %U /tmp"), "researcher");
    assert!(lab.root("sacct -anXP -o jobname,user,state").starts_with("released|ada|COMPLETED"));
}

/// Today's lab is the cloud, since the release's has no datastores. All else that it starts with is the release's.
#[test]
fn todays_upgrade_replaces_a_released_controller_on_its_disks_under_a_job() {
    let programs = tempfile::tempdir().unwrap();
    let sources = AGENTS.map(|agent| released_programs().join(agent)).into_iter();
    for source in sources.chain([Lab::programs().join("oneburst-lab")]) {
        std::fs::copy(&source, programs.path().join(source.file_name().unwrap())).unwrap();
    }
    let file = programs.path().join("cluster.toml");
    std::fs::write(&file, release::LASTING_CLUSTER).unwrap();
    let lab = Lab::of_programs(programs.path().to_owned()).start(release::LASTING_CLUSTER, &[]);
    lab.root("oneburst user add ada; runuser -l ada -c 'echo results >thesis'");
    let (old, job) = (lab.controller_id(), lab.submit(""));
    job.wait_for_start(1);

    lab.fault("controller-late on");
    let mut command = lab.command();
    command.args(["workstation", "--"]).arg(Lab::programs().join("oneburst"));
    command.args(["upgrade", "--image", "oneburst-next"]).arg(&file);
    let upgrading = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let new = wait_for("the new controller", || {
        let vms: Vec<Vm> = lab.json(&["vms"]);
        vms.into_iter().find(|vm| vm.role == "controller" && vm.id != old && vm.state == "RUNNING")
    });
    install_todays_programs(&lab, &new.id.to_string());
    lab.fault("controller-late off");
    let outcome = upgrading.wait_with_output().unwrap();
    assert!(outcome.status.success(), "{}", String::from_utf8_lossy(&outcome.stderr));

    lab.user(&format!("srun --jobid={} --overlap true", job.id));
    job.completes(1);
    wait_for_words("has not been copied off", || lab.status_text());
    assert_eq!(lab.root("runuser -l ada -c 'srun cat thesis'"), "results");
    wait_for_words("COMPLETED|0", || lab.root(&format!("sacct -nXPD -j {} -o state,restarts", job.id)));
}
