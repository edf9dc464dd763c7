//! `[state]` on real disks, and an upgrade between two releases of Slurm. `make test-state-vm` runs this.

use std::process::Command;

use oneburst_vm_tests::program::run;
use oneburst_vm_tests::{Cloud, Login, Watched};

const DEPLOY: &str =
    "deploy --yes --timeout=30m --image=trixie --ssh-key=key.pub --controller-cpus=1 --controller-memory=2GiB";
/// The usual limits are for real CPUs.
const CLUSTER: &str = "slurm = { MessageTimeout = 60, BatchStartTimeout = 120, SlurmdTimeout = 900 }\n\
                       state = { home = '2GiB', size = '2GiB' }\n";
const WORKERS: &str = "[pools.worker]\ncpus = 1\nmemory = '1GiB'\nboot_timeout = '30m'\nidle_timeout = '1h'\n";

fn ready_controller(cloud: &Cloud) -> Login {
    let controller = cloud.login(&cloud.controller());
    controller.until("oneburst status --json || true", |status| status.contains("\"ready\": true"));
    controller
}

#[test]
fn files_users_keys_and_the_queue_outlive_a_destroy_and_a_foreign_disk_is_left_as_it_is() {
    let Watched(cloud) = &Watched(Cloud::empty("state", &["trixie"]));
    let file = format!(
        "inputs.ONEAPP_LDAP_ENABLE = 'yes'\n{CLUSTER}login = {{ cpus = 1, memory = '1GiB' }}\n{WORKERS}min = 1\nmax = 1\n\
         packages = ['greeter']\n"
    );
    cloud.workstation(DEPLOY, &file).unwrap();
    let controller = ready_controller(cloud);
    controller.run(
        "ssh-keygen -q -t ed25519 -N '' -f /etc/oneburst/key; useradd --create-home --groups staff grace
         printf 'User;SSH key\\r\\nada;%s\\r\\n' \"$(cat /etc/oneburst/key.pub)\" | oneburst user import -
         mkdir /home/modulefiles; echo 'setenv(\"GREETER\", \"greet\")' >/home/modulefiles/greeting.lua",
    );
    let as_ada = |controller: &Login, script: &str| {
        let address = cloud.running("login")[0].address;
        let ssh =
            "ssh -i /etc/oneburst/key -o StrictHostKeyChecking=accept-new -o UserKnownHostsFile=/etc/oneburst/known";
        controller
            .until(&format!("echo '{script}' | {ssh} -o HashKnownHosts=no -o HostKeyAlias=login ada@{address}"), |_| {
                true
            })
    };
    let said = as_ada(&controller, "module load greeting && srun $GREETER >kept && cat kept && which git tmux seff");
    assert!(said.contains("all (default)") && said.contains("greetings"), "{said}");
    let job = controller.run("runuser -l grace -c 'sbatch --parsable --hold --output=ran --wrap greet'");
    let identity = "cat /etc/ssh/ssh_host_*.pub /home/ada/kept; id ada; id grace; sha256sum /etc/munge/munge.key";
    let before = controller.run(identity);
    let disks = cloud.spec(cloud.controller().id).disks;

    cloud.workstation("destroy --yes", &file).unwrap();
    let larger = file.replace("home = '2GiB'", "home = '3GiB'");
    cloud.workstation(DEPLOY, &larger).unwrap();
    let controller = ready_controller(cloud);
    assert_eq!(controller.run(identity), before);
    controller.run(&format!("scontrol release {job}"));
    controller.until("cat /home/grace/ran", |output| output == "greetings");
    assert_eq!(controller.run("sinfo --noheader --Node --partition=all | wc -l"), "1");
    controller.until("df --output=size -BG /home", |size| size.ends_with("3G"));
    assert!(as_ada(&controller, "cat kept").ends_with("greetings"), "the login node's host key is the one it had");

    cloud.workstation("destroy --yes --hard", &larger).unwrap();
    run(Command::new("mkfs.ext4").args(["-qF", "-L", "theirs"]).arg(cloud.file_of(disks[2].image)));
    let sums = || run(Command::new("cksum").args(disks[1..].iter().map(|disk| cloud.file_of(disk.image))));
    let before = sums();
    let refusal = cloud.workstation(DEPLOY, &larger).unwrap_err();
    assert!(refusal.contains("neither blank nor oneburst's") && refusal.contains("theirs"), "{refusal}");
    assert_eq!(sums(), before);
}

#[test]
fn an_upgrade_to_slurm_26_05_is_taken_back_and_then_made_under_a_job_that_writes_throughout() {
    let Watched(cloud) = &Watched(Cloud::empty("upgrade", &["trixie", "forky", "broken"]));
    let file = format!("accounting = true\n{CLUSTER}[clouds.home]\n{WORKERS}min = 2\n");
    cloud.workstation(DEPLOY, &file).unwrap();
    let controller = ready_controller(cloud);
    controller.run("useradd --create-home grace");
    let writer = "#!/bin/sh\nsrun sh -ec 'exec 3>>log-$SLURM_PROCID; n=0\n\
                  until [ -e end ]; do n=$((n + 1)); echo $n >&3; sync log-$SLURM_PROCID; sleep 2; done'\n";
    let job = controller.feed("runuser -l grace -c 'sbatch --parsable -N2'", writer.as_bytes());
    let waiting =
        controller.run("runuser -l grace -c 'sbatch --parsable --wrap \"/usr/sbin/slurmd -V\" --output=release'");
    let lines =
        |controller: &Login| controller.until("cat /home/grace/log-{0,1} | wc -l", |_| true).parse::<u32>().unwrap();
    let goes_on = |controller: &Login| {
        let before = lines(controller);
        controller.until("cat /home/grace/log-{0,1} | wc -l", |now| now.parse::<u32>().unwrap() > before + 4);
        assert_eq!(controller.run("squeue -h --sort=i -o '%i %T'"), format!("{job} RUNNING\n{waiting} PENDING"));
    };
    goes_on(&controller);

    let failure = cloud.workstation("upgrade --timeout=30m --image=broken", &file).unwrap_err();
    assert!(failure.contains("back on its old image") && failure.contains("cannot list the jobs"), "{failure}");
    let controller = ready_controller(cloud);
    assert!(controller.run("sinfo --version").contains(" 24.11."));
    controller.until("sacct -anXP -o state", |states| states.starts_with("RUNNING"));
    goes_on(&controller);

    cloud.workstation("upgrade --timeout=30m --image=forky", &file).unwrap();
    let controller = ready_controller(cloud);
    assert!(controller.run("sinfo --version").contains(" 26.05."));
    goes_on(&controller);
    controller.run("touch /home/grace/end");
    controller.until(&format!("sacct -nXPD -j {job} -o state"), |states| states != "RUNNING");
    assert_eq!(controller.run(&format!("sacct -nXPD -j {job} -o state,restarts")), "COMPLETED|0");
    controller.run("cd /home/grace; for log in log-0 log-1; do seq $(wc -l <$log) | cmp - $log; done");
    controller.until("cat /home/grace/release; sinfo -hN -p all -o %v", |said| said.matches("26.05.").count() >= 2);
    assert_eq!(controller.run("systemctl --failed --no-legend"), "");
}
