//! Jobs whose needs depend on how Slurm counts. `make test-differential` tries thousands more.

use oneburst_tests::{Lab, wait_for_words};
use test_tag::tag;

use crate::elastic;

#[tag(not_in_ci)]
#[test]
fn each_job_boots_the_vms_that_slurm_needs_for_it() {
    let lab = Lab::up(
        &(elastic(3)
            + "[pools.big]\nmax = 2\nmemory = '16GiB'\nfeatures = ['roomy']\nidle_timeout = '2s'\n\
               [pools.gpu]\nmax = 2\ngpus = 2\nidle_timeout = '2s'\n\
               [partitions.short]\nMaxTime = 30\n"),
    );
    for (options, expected) in [
        ("-N1 --gres=gpu:2 --gpus-per-node=2", [0, 0, 1]),
        ("-n2 --ntasks-per-socket=1", [2, 0, 0]),
        ("--exclusive --mem-per-cpu=1500M", [0, 1, 0]),
        ("-p short -t 60 --time-min=10", [1, 0, 0]),
        ("--tmp=10M", [1, 0, 0]),
        ("--prefer=roomy", [0, 1, 0]),
    ] {
        let run = || drop(lab.user(&format!("sbatch --wait {options} --wrap true")));
        assert_eq!(lab.booted_by(["worker", "big", "gpu"], run), expected, "{options}");
    }
    assert!(!lab.user("oneburst events -n 200").contains("set aside"));

    let one_task_with_four_gpus = || {
        let job = lab.submit("-n1 --gpus=4");
        wait_for_words("Cannot start, and boots nothing", || job.why());
        lab.let_the_controller_look(2);
    };
    assert_eq!(lab.booted_by(["gpu"], one_task_with_four_gpus), [0]);
}

#[test]
fn where_slurm_does_not_count_memory_two_large_jobs_share_a_vm() {
    let lab = Lab::up(&(elastic(2) + "[slurm]\nSelectTypeParameters = 'CR_CPU'\n"));
    let booted = lab.booted_by(["worker"], || {
        let jobs = [lab.submit("--mem=1500M"), lab.submit("--mem=1500M")];
        assert_eq!(jobs[0].wait_for_start(1), jobs[1].wait_for_start(1));
        jobs.iter().for_each(|job| job.completes(1));
    });
    assert_eq!(booted, [1]);
}

/// The planner has no rule for `--exclusive=user`, and takes the node to have room.
#[test]
fn a_job_that_the_planner_misjudges_gets_another_vm_and_why_says_so() {
    let lab = Lab::up_with(&elastic(3), &["--boot-delay", "3"]);
    let first = lab.submit("--exclusive=user");
    let taken = first.wait_for_start(1);
    let second = lab.root("sbatch --parsable --output=/dev/null --wrap 'sleep 600'");
    let why = || lab.user(&format!("oneburst why {second}"));
    wait_for_words("but Slurm has not started it", why);
    wait_for_words("so it gets up to 1 node more of pool worker", why);
    wait_for_words("It is running on", why);
    assert_ne!(lab.root(&format!("squeue -h -j {second} -o %N")), taken);
    assert_eq!(lab.workers().len(), 2);
    first.completes(1);
}
