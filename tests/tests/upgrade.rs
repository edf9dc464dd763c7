//! Clusters of the released programs are upgraded under running jobs. `make test-upgrade` builds those and runs this.
//!
//! The lab is today's in every case, since it plays the cloud.

use std::path::PathBuf;
use std::process::Stdio;

use oneburst_tests::{Job, Lab, Vm, release, wait_for, wait_for_words, wait_until};
use tempfile::TempDir;

const AGENTS: [&str; 2] = ["oneburst", "oneburst-worker"];

/// A folder with the released agents and today's lab.
fn released_programs() -> TempDir {
    let released: PathBuf =
        std::env::var_os("RELEASED_PROGRAMS").expect("`make test-upgrade` sets RELEASED_PROGRAMS").into();
    let folder = tempfile::tempdir().unwrap();
    let agents = AGENTS.map(|agent| released.join(agent));
    for source in agents.into_iter().chain([Lab::programs().join("oneburst-lab")]) {
        std::fs::copy(&source, folder.path().join(source.file_name().unwrap())).unwrap();
    }
    folder
}

fn boot_new_vms_with_todays_programs(lab: &Lab) {
    lab.run(&["programs", Lab::programs().to_str().unwrap()]);
}

/// Does what a newer package does: replaces the programs, and restarts the agent and nothing else.
fn upgrade_package(lab: &Lab, vm: &str, agent: &str) {
    for program in AGENTS {
        let install = format!("cat >/usr/bin/new; chmod 755 /usr/bin/new; mv /usr/bin/new /usr/bin/{program}");
        lab.send(vm, &Lab::programs().join(program), &install);
    }
    lab.signal(vm, "TERM", agent);
}

/// Checks that the released worker under `job` keeps the job, its name and `/home`, and gets no other job. Returns a job
/// that runs on a new VM.
fn check_outdated_worker<'a>(lab: &'a Lab, job: &Job, partition: &str) -> Job<'a> {
    let node = job.wait_for_start(1);
    wait_for_words("to be replaced", || lab.root(&format!("sinfo --noheader --nodes={node} --format=%E")));
    let later_job = lab.submit(&format!("--partition={partition} --time=9"));
    let new_node = later_job.wait_for_start(1);
    assert_ne!(new_node, node);
    assert!(lab.on(&new_node, &format!("getent hosts {node}")).contains(&node));
    assert_eq!(lab.user(&format!("srun --jobid={} --overlap sh -c 'hostname >seen'; cat seen", job.id)), node);
    assert_eq!(lab.root("bash -c ': </dev/tcp/127.0.0.1/6816' 2>/dev/null && echo open || echo closed"), "closed");
    later_job
}

/// Lets the job end, checks that it ran once, and waits for its VM to go.
fn finish_on_outdated_worker(lab: &Lab, job: &Job) {
    let old_vm = lab.vm_of(&job.wait_for_start(1)).id;
    job.completes(1);
    wait_until("the outdated VM to go", || lab.workers().iter().all(|vm| vm.id != old_vm));
}

fn isolates_jobs(lab: &Lab) -> bool {
    lab.root("scontrol show config").contains("/tmpfs")
}

fn the_package_upgrades_a_cluster_under_jobs(clouds: &str) {
    let programs = released_programs();
    let lab = Lab::of_programs(programs.path().to_owned()).start(&format!("{}{clouds}", release::CLUSTER), &[]);
    release::exercise(&lab);
    let job = lab.submit("--partition=worker");
    let upgraded_job = lab.submit("--partition=spare --time=9 --exclusive");
    job.wait_for_start(1);
    let upgraded_node = upgraded_job.wait_for_start(1);
    let starts_of_slurmctld = || lab.log("controller").matches("starting slurmctld").count();
    let starts = starts_of_slurmctld();

    boot_new_vms_with_todays_programs(&lab);
    upgrade_package(&lab, "controller", "oneburst controller");
    upgrade_package(&lab, &upgraded_node, "oneburst-worker run");
    let later_job = check_outdated_worker(&lab, &job, "worker");
    assert_eq!(starts_of_slurmctld(), starts);
    assert_eq!(lab.root("id -Gn ada; scontrol -o show reservation class | grep -c spare"), "ada physics\n1");
    assert_eq!(lab.on(job.wait_for_start(1), "id -Gn ada"), "ada physics");
    assert!(!isolates_jobs(&lab), "that cannot change under a job");

    finish_on_outdated_worker(&lab, &job);
    upgraded_job.completes(1);
    later_job.completes(1);
    wait_until("jobs to get a /tmp of their own", || isolates_jobs(&lab));
    assert_eq!(lab.user("srun -p spare --time=5 stat -c %U /tmp"), "researcher");
    assert!(lab.root("sacct -anXP -o jobname,user,state").starts_with("released|ada|COMPLETED"));
    wait_for_words("is healthy", || lab.status_text());
}

#[test]
fn the_package_upgrades_a_oneflow_service_under_jobs() {
    the_package_upgrades_a_cluster_under_jobs("");
}

#[test]
fn the_package_upgrades_a_direct_cluster_under_jobs() {
    the_package_upgrades_a_cluster_under_jobs("[clouds.home]\n");
}

#[test]
fn the_package_upgrades_an_attached_site_under_jobs() {
    let programs = released_programs();
    let lab = Lab::of_programs(programs.path().to_owned()).start_site("[pools.cloud]\nmax = 3\n", "", &[]);
    lab.attach();
    let job = lab.submit("--partition=cloud");
    let sites_own_job = lab.submit("--partition=batch");
    job.wait_for_start(1);
    sites_own_job.wait_for_start(1);

    boot_new_vms_with_todays_programs(&lab);
    upgrade_package(&lab, "controller", "oneburst controller");
    // A site's host has no systemd to start the agent again.
    lab.root("flock /run/oneburst/agent.lock true; setsid -f oneburst controller </dev/null >>/var/log/oneburst/agent.log 2>&1");
    let later_job = check_outdated_worker(&lab, &job, "cloud");

    finish_on_outdated_worker(&lab, &job);
    later_job.completes(1);
    sites_own_job.completes(1);
    wait_for_words("is healthy", || lab.status_text());
}

#[test]
fn upgrade_replaces_a_released_controller_on_its_disks_under_jobs() {
    let programs = released_programs();
    let cluster =
        format!("{}login = {{ count = 1, cpus = 1 }}\n", release::LASTING_CLUSTER.replace("max = 2", "max = 3"));
    let file = programs.path().join("cluster.toml");
    std::fs::write(&file, &cluster).unwrap();
    let lab = Lab::of_programs(programs.path().to_owned()).start(&cluster, &[]);
    lab.root("oneburst user add ada; runuser -l ada -c 'echo results >thesis'");
    let job = lab.submit("");
    job.wait_for_start(1);
    let login_node = || lab.json::<Vec<Vm>>(&["vms"]).into_iter().find(|vm| vm.role == "login");
    let login = wait_for("the login node", login_node).id;
    wait_for_words("ada", || lab.on(login, "sinfo >/dev/null && id -un ada || true"));
    let interactive =
        "srun -J interactive sh -c \"touch began; until [ -e end ]; do sleep 0.5; done\"; echo $? >status";
    lab.on(login, &format!("setsid -f runuser -l ada -c '{interactive}' >/dev/null 2>&1 </dev/null"));
    wait_for_words("began", || lab.root("ls ~ada"));

    boot_new_vms_with_todays_programs(&lab);
    let mut command = lab.command();
    command.args(["workstation", "--"]).arg(Lab::programs().join("oneburst"));
    command.args(["upgrade", "--image", "oneburst-next"]).arg(&file);
    let outcome = command.stdin(Stdio::null()).output().unwrap();
    assert!(outcome.status.success(), "{}", String::from_utf8_lossy(&outcome.stderr));

    let later_job = check_outdated_worker(&lab, &job, "worker");
    finish_on_outdated_worker(&lab, &job);
    later_job.completes(1);
    wait_for_words("COMPLETED|0", || lab.root(&format!("sacct -nXPD -j {} -o state,restarts", job.id)));

    // The login node is outdated too, and is left to the administrator, since its sessions would end with it.
    wait_for_words("pool refresh login", || lab.status_text());
    lab.root("touch ~ada/end");
    assert_eq!(
        wait_for("srun to end", || Some(lab.root("cat ~ada/status 2>/dev/null || true"))
            .filter(|status| !status.is_empty())),
        "0"
    );
    wait_for_words("has not been copied off", || lab.status_text());
    assert_eq!(lab.root("runuser -l ada -c 'srun cat thesis'"), "results");
}
