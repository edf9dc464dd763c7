//! A job whose results would go with its VM is refused, or fails with the cause.

use oneburst_tests::Lab;

use crate::{assert_fails, record_at_the_end};

#[test]
fn a_job_whose_results_would_be_lost_is_refused_or_fails_and_the_sites_own_hooks_still_run() {
    let lab = Lab::up("[pools.worker]\nmin = 1\n");
    let node = lab.wait_for_idle(1).remove(0);
    for sbatch in ["cd /root; sbatch", "cd /; sbatch", "sbatch -D /tmp", "cd /home; sbatch -e /var/tmp/errors"] {
        let said = lab.root(&format!("! ({sbatch} --wrap true) 2>&1"));
        assert!(said.contains("would be on a worker's own disk, and be lost with that VM"), "{sbatch}: {said}");
    }
    lab.root("cd /root; sbatch --wait -o /dev/null --wrap true; sbatch --wait -D /tmp -o /home/out --wrap pwd");
    assert_eq!(lab.root("cd /root; cat /home/out; srun pwd; srun -D /tmp pwd"), "/tmp\n/root\n/tmp");

    // Only a worker can tell that these are not shared.
    let job = lab.root("cd /opt; sbatch --parsable --wrap 'touch /home/ran'");
    assert_fails(&lab, &job, &format!("the job's output /opt/slurm-{job}.out would be on the own disk of {node}"));
    assert!(
        lab.root(&format!("oneburst why {job}")).starts_with("It has failed before it began: the job's output /opt/")
    );
    let tasks = lab.root("cd /opt; sbatch --parsable --array=1-3 --wrap 'touch /home/ran'");
    (1..=3).for_each(|task| assert_fails(&lab, &format!("{tasks}_{task}"), "the job's output /opt/"));
    let job = lab.user("ln -s /var/tmp link; sbatch --parsable -o link/out --wrap 'touch ran'");
    assert_fails(&lab, &job, "the job's output /home/researcher/link/out would be on the own disk");
    lab.root("install -d -o researcher '/srv/my project'");
    for options in ["", "-o ~/out"] {
        let job = lab.user(&format!("cd '/srv/my project'; sbatch --parsable {options} --wrap 'touch ~/ran'"));
        assert_fails(&lab, &job, &format!("the job's folder /srv/my project does not exist on {node}"));
    }
    let said = lab.user("cd '/srv/my project'; ! srun touch ~/ran 2>&1");
    assert!(said.contains("oneburst: the job's folder /srv/my project does not exist"), "{said}");
    let job = lab.root("cd /root; sbatch --parsable -o /home/out --wrap 'touch /home/ran'");
    assert!(record_at_the_end(&lab, &job).contains("JobState=FAILED"));
    assert!(lab.root("cat /home/out").starts_with("oneburst: what the job writes in its folder /root would be on"));
    assert_eq!(lab.root("find /home -name ran"), "");
    assert_eq!(
        lab.user("sbatch -Q --wait -D made/by/slurm --wrap pwd; cat made/by/slurm/*"),
        "/home/researcher/made/by/slurm"
    );

    lab.put("prolog", "#!/bin/sh\necho prolog >/run/noted-$SLURM_JOB_ID\n");
    lab.root("printf '#!/bin/sh\\necho export WORD=task-prolog\\n' >/home/task-prolog; chmod 755 /home/task-prolog");
    let filter = "function slurm_job_submit(job)\n if job.name == 'unwanted' then return slurm.ERROR end\n \
                  job.std_out = '/home/moved'\n return slurm.SUCCESS\nend\n\
                  function slurm_job_modify() return slurm.SUCCESS end\nreturn slurm.SUCCESS -- as many do";
    lab.put("job_submit.lua", filter);
    lab.configure("[slurm]\nProlog = 'prolog'\nTaskProlog = '/home/task-prolog'\nJobSubmitPlugins = 'lua'\n");
    lab.root("oneburst config apply");
    lab.root("! sbatch -J unwanted -o /dev/null --wrap true");
    lab.root("sbatch --wait -D /tmp --wrap 'cat /run/noted-$SLURM_JOB_ID; echo $WORD'");
    assert_eq!(lab.root("cat /home/moved"), "prolog\ntask-prolog");
    assert!(lab.root("! sbatch -e /root/errors --wrap true 2>&1").contains("/root/errors would be on"));
}
