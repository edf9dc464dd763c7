//! Jobs on the VMs of an attached site, whose slurm.conf is its own.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::{FIND_FILES, LEAVE_FILES, assert_fails, assert_ssh_is_refused, by_ssh};

const ONE_VM: &str = "[pools.cloud]\nmin = 1\nmax = 1\n";

#[test]
fn a_sites_vm_loses_no_result_and_passes_on_neither_files_nor_the_key() {
    let lab = Lab::site(ONE_VM, "", &[]);
    // The site has given a person the ids that the image gives to munge.
    let ids = lab.root("echo $(id -u munge):$(id -g munge)");
    lab.root(&format!(
        "sed -i '1i ada:x:{ids}::/home/ada:/bin/sh' /etc/passwd; sed -i \"1i ada:x:$(id -g munge):\" /etc/group"
    ));
    lab.attach();
    let as_ada = |script: &str| lab.root(&format!("runuser -u ada -- srun -p cloud -D /tmp sh -ec '{script}'"));
    let node = as_ada("hostname");
    assert_eq!(as_ada("echo $(id -u):$(id -g) $(id -un):$(id -gn)"), format!("{ids} ada:ada"));
    assert_eq!(
        as_ada("find /etc /run /var -user $(id -u) 2>/dev/null || true; pgrep -x -u $(id -u) munged || true"),
        ""
    );
    lab.on(&node, "test ! -e /etc/munge/munge.key");
    let key_sum = lab.root("md5sum </etc/munge/munge.key | cut -c -32");
    let copies =
        format!("find /etc /var /tmp /root /run -type f -size -2 -exec md5sum {{}} + | grep {key_sum} | cut -c 35-");
    assert_eq!(lab.on(&node, &format!("stat -c '%n %U %a' $({copies})")), "/run/oneburst/munge.key root 600");

    lab.root("install -d -o researcher /srv/project");
    let job = lab.user("cd /srv/project; sbatch --parsable -p cloud -o ~/out --wrap 'touch ~/ran'");
    assert_fails(&lab, &job, &format!("the job's folder /srv/project does not exist on {node}"));
    let job = lab.root("cd /root; sbatch --parsable -p cloud --wrap 'touch /home/ran'");
    assert_fails(&lab, &job, "the job's output /root/slurm-");
    assert_eq!(lab.root("find /home -name ran"), "");

    // Without `Contain`, Slurm has no step to adopt a login into, or to hold a /tmp.
    assert_ssh_is_refused(&lab, &node);
    let job = lab.submit_doing("-p cloud", LEAVE_FILES);
    job.wait_for_start(1);
    wait_for_words("3", || by_ssh(&lab, &node, &format!("{FIND_FILES} | wc -l")));
    by_ssh(&lab, &node, "setsid sleep 9998 >/dev/null 2>&1 &");
    lab.user("srun -p cloud true");
    wait_until("the second job's epilog", || lab.root("squeue -h").lines().count() == 1);
    assert_eq!(lab.on(&node, &format!("{FIND_FILES} | wc -l; pgrep -cfx 'sleep 9998'")), "3\n1");
    job.completes(1);
    wait_until("all of the job to go", || {
        lab.on(&node, &format!("{FIND_FILES}; pgrep -U researcher || true")).is_empty()
    });

    lab.root("echo PrologFlags=Contain >>/etc/slurm/slurm.conf; scontrol reconfigure");
    wait_for_words("Contain", || lab.on(&node, "cat /etc/slurm/slurm.conf | grep ^PrologFlags || true"));
    assert!(!lab.on(&node, "cat /etc/slurm/slurm.conf").contains("JobContainerType"), "a job may have been running");
    lab.root("oneburst pool refresh cloud");
    wait_until("a new VM", || lab.workers().iter().all(|vm| vm.hostname != node));
    let job = lab.submit_doing("-p cloud", LEAVE_FILES);
    let node = job.wait_for_start(1);
    wait_for_words(&format!("{}\n3", job.id), || {
        by_ssh(&lab, &node, &format!("echo $SLURM_JOB_ID; {FIND_FILES} | wc -l"))
    });
    // The new VM's shape leads to a reconfigure, and a site's slurmctld has no filter that holds an srun back for that.
    wait_for_words("end the refresh", || lab.root("oneburst events"));
    lab.let_the_controller_look(2);
    assert_eq!(lab.user(&format!("srun -p cloud {FIND_FILES}")), "");
    assert_eq!(lab.user("srun -p batch stat -c %U /tmp"), "root");
}
