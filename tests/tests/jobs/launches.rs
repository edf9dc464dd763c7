//! A job is not left waiting for a prolog that a slurmctld has failed to send before it ended.

use oneburst_tests::{Lab, wait_for_words, wait_until};

#[test]
fn an_srun_waits_out_the_agents_reconfigure_and_a_job_whose_launch_or_script_was_lost_runs_again() {
    let lab = Lab::up("[pools.worker]\nmin = 1\n");
    let node = lab.wait_for_idle(1).remove(0);
    // This scontrol starts an srun just before the agent's reconfigure, and goes on once slurmctld has answered that.
    let scontrol = "#!/bin/sh\nif [ \"$1\" = reconfigure ]; then\n  setsid -f srun echo ran >/run/srun 2>&1\n  \
                    until [ -s /run/srun ]; do sleep 0.1; done\nfi\nexec /usr/lib/scontrol \"$@\"\n";
    lab.put("scontrol", scontrol);
    lab.root("cp -L /usr/bin/scontrol /usr/lib/; install /etc/oneburst/scontrol /usr/bin/new; mv /usr/bin/new /usr/bin/scontrol");
    lab.configure("slurm.KillWait = 41");
    lab.root("oneburst config apply; mv /usr/lib/scontrol /usr/bin/");
    let said = wait_for_words("ran", || lab.root("cat /run/srun"));
    assert!(said.contains("sleeping and retrying"), "{said}");

    // slurmctld saves the job as started, and is killed while the worker cannot be reached.
    lab.wait_for_idle(1);
    let drop_packets = "table ip lost { chain input { type filter hook input priority -10; tcp dport 6818 drop; }; }";
    lab.on(&node, &format!("nft '{drop_packets}'"));
    let job = lab.submit("");
    job.wait_for_state("RUNNING");
    lab.let_slurm_save();
    lab.signal("controller", "KILL", "slurmctld$");
    wait_until("slurmctld to be back", || lab.log("controller").matches("starting slurmctld").count() == 2);
    lab.on(&node, "nft delete table ip lost");
    job.wait_for_start(1);

    // The job's extern step remains, which Slurm takes for a sign of life.
    lab.on(&node, &format!("pkill -KILL -f '^slurmstepd: .{}.batch'", job.id));
    job.wait_for_start(2);
    job.completes(2);
}

#[test]
fn a_slurmctld_that_hangs_in_a_reconfigure_is_started_again_under_its_jobs() {
    let lab = Lab::up("slurm.MessageTimeout = 3\n[pools.worker]\nmin = 1\n");
    let job = lab.submit("");
    job.wait_for_start(1);
    lab.let_slurm_save();
    let hangs_once = "#!/bin/sh\ncase $* in *reconfigure*) mkdir /run/hung && pkill -STOP -x slurmctld;; esac\n\
                      exec /usr/bin/scontrol.real \"$@\"\n";
    lab.put("scontrol", hangs_once);
    lab.root("cp /usr/bin/scontrol /usr/bin/scontrol.real; install /etc/oneburst/scontrol /usr/bin/scontrol");
    lab.configure("slurm.MaxArraySize = 77");
    lab.root("oneburst config apply || true");
    wait_for_words("has hung in a reconfigure", || lab.log("controller"));
    lab.wait_until_ready();
    job.completes(1);
}
