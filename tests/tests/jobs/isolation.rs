//! A worker keeps each job's temporary files and logins to that job.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::{FIND_FILES, LEAVE_FILES, assert_ssh_is_refused, by_ssh};

#[test]
fn a_job_has_its_own_tmp_and_only_its_owner_and_root_log_in_to_its_workers() {
    let lab = Lab::up("[pools.worker]\nmin = 2\n");
    let [node, other] = lab.wait_for_idle(2).try_into().unwrap();
    assert_ssh_is_refused(&lab, &node);
    lab.on(&node, "install -D -m 600 /home/researcher/.ssh/id_ed25519.pub /root/.ssh/authorized_keys");
    assert_eq!(lab.root(&format!("ssh -i /home/researcher/.ssh/id_ed25519 {node} id -un")), "root");

    lab.root(&format!("sbatch -o /dev/null --exclusive -w {other} --wrap 'sleep 9999'"));
    let job = lab.submit_doing(&format!("-w {node}"), &format!("{LEAVE_FILES}; touch made"));
    wait_until("the job's files", || lab.user("ls made 2>/dev/null || true") == "made");
    assert_eq!(lab.root(&format!("srun -w {node} {FIND_FILES}")), "");
    assert_eq!(lab.on(&node, FIND_FILES), "");
    assert_eq!(lab.user(&format!("srun --jobid={} --overlap {FIND_FILES} | wc -l", job.id)), "3");
    assert_eq!(by_ssh(&lab, &node, &format!("echo $SLURM_JOB_ID; {FIND_FILES} | wc -l")), format!("{}\n3", job.id));
    assert_ssh_is_refused(&lab, &other);

    by_ssh(&lab, &node, "setsid sleep 9998 >/dev/null 2>&1 &");
    lab.on(&node, "pgrep -fx \"sleep 9998\"");
    job.completes(1);
    let leftovers = "pgrep --uid researcher; find /var/spool -name left-behind; true";
    wait_until("all of the job to go", || lab.on(&node, &format!("set +e; {leftovers}")).is_empty());
    assert_ssh_is_refused(&lab, &node);

    // This is how MPI starts its daemons where it does not use srun.
    lab.root("scancel --user=root");
    let script = "for host in $(scontrol show hostnames); do ssh $host echo \\$SLURM_JOB_ID; done; echo $SLURM_JOB_ID";
    let said = lab.user(&format!("sbatch -Q --wait -N2 -o out --wrap '{script}'; uniq -c out"));
    assert!(said.trim().starts_with("3 ") && said.lines().count() == 1, "{said}");

    // The end of one job leaves the user's other alone, also when the worker cannot look the user up.
    let [first, second] = [(); 2].map(|()| lab.submit(&format!("-w {node} --mem=1")));
    [&first, &second].iter().for_each(|job| drop(job.wait_for_start(1)));
    lab.on(&node, "grep -v ^researcher: /etc/passwd >/run/passwd; mount --bind /run/passwd /etc/passwd");
    first.completes(1);
    wait_until("its epilog to end", || lab.root(&format!("squeue -h -j {} -t completing", first.id)).is_empty());
    lab.on(&node, "umount /etc/passwd");
    second.completes(1);
}

/// Without `Contain` the cluster is as an earlier release left it. `NoHold` is the one way to ask for that.
#[test]
fn on_a_cluster_that_began_without_it_isolation_waits_until_no_job_runs() {
    let lab = Lab::up("[pools.worker]\nmin = 2\n[slurm]\nPrologFlags = 'NoHold'\n");
    lab.wait_for_idle(2);
    let job = lab.submit("--nodes=2");
    let node = job.wait_for_start(1);
    lab.configure("slurm.PrologFlags = 'Alloc'");
    lab.root("oneburst config apply");
    wait_for_words("from the first moment at which no job runs", || lab.log("controller"));
    let is_isolated = || lab.root("scontrol show config").contains("/tmpfs");
    lab.let_the_controller_look(2);
    assert!(!is_isolated());
    lab.user(&format!("srun --jobid={} --overlap -N2 {LEAVE_FILES}", job.id));
    wait_for_words("3", || by_ssh(&lab, &node, &format!("{FIND_FILES} | wc -l")));

    job.completes(1);
    wait_until("the epilog to delete the files", || lab.on(&node, FIND_FILES).is_empty());
    wait_until("isolation", is_isolated);
    assert_eq!(lab.user("srun -N2 stat -c %U /tmp"), "researcher\nresearcher");
    wait_until("the reservation to go", || !lab.root("scontrol show reservations").contains("oneburst"));
}
