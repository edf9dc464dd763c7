//! Jobs boot the right VMs, and only jobs that more nodes would start.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use crate::elastic;

const WITH_GPUS: &str = "[pools.gpu]\nmax = 2\ngpus = 2\nidle_timeout = \"2s\"\n";

#[test]
fn a_cpu_job_and_a_gpu_job_boot_four_and_one_and_the_cluster_returns_to_zero() {
    let lab = Lab::up_with(&(elastic(8) + WITH_GPUS), &["--boot-delay", "3"]);
    let booted = lab.booted_by(["worker", "gpu"], || {
        let (cpu, gpu) = (lab.submit("-N4"), lab.submit("--gres=gpu:2"));
        let why = wait_for_words("Waiting for 4 VMs of pool worker, asked for", || cpu.why());
        assert!(why.contains("they usually take"), "{why}");
        assert!(gpu.wait_for_start(1).starts_with("gpu"));
        cpu.wait_for_start(1);
        assert_eq!(cpu.why(), "It is running on 4 nodes.");
        cpu.completes(1);
        gpu.completes(1);
    });
    assert_eq!(booted, [4, 1]);
    assert!(lab.user("oneburst events -n 100 | grep 'ask for 4 VMs of pool worker'").ends_with(": for 1 waiting job"));
}

#[test]
fn jobs_that_more_nodes_would_not_start_boot_nothing() {
    let lab = Lab::up(&(elastic(2) + "[partitions.short]\nMaxTime = 5\n[partitions.off]\nState = \"DOWN\"\n"));
    let scales = lab.scales();
    let held = lab.submit("--hold");
    let waiting = [
        (lab.submit(&format!("--dependency=afterok:{}", held.id)), "Waits for other jobs"),
        (lab.submit("--begin=now+1hour"), "Deferred until"),
        (lab.submit("-p short --time=60"), "partition short has a shorter time limit"),
        (lab.submit("-p off"), "partition off is down"),
        (lab.submit("-w worker-spare-1"), "placeholders run nothing"),
    ];
    for impossible in ["--mem=1T", "--gres=gpu:1", "-C nothing"] {
        lab.user(&format!("! sbatch {impossible} --wrap true"));
    }
    // Slurm 26.05 queues a job that is larger than its whole partition.
    for too_large in ["-N3", "-c 64"] {
        if lab.has_slurm_24_11() {
            lab.user(&format!("! sbatch {too_large} --wrap true"));
        } else {
            let job = lab.submit(too_large);
            wait_for_words("Cannot start, and boots nothing", || job.why());
        }
    }
    assert!(held.why().starts_with("Held"));
    for (job, words) in &waiting {
        wait_for_words(words, || job.why());
    }
    let doomed = lab.submit("--hold");
    let dependant = lab.submit(&format!("--dependency=afterok:{}", doomed.id));
    lab.root(&format!("scancel {}", doomed.id));
    wait_for_words("can never be met", || dependant.why());
    lab.root("scontrol create reservation=m nodes=ALL flags=maint users=root start=now+1hour duration=60");
    let long = lab.submit("--time=2:00:00");
    wait_for_words("the maintenance m", || long.why());
    lab.let_the_controller_look(4);
    assert_eq!(lab.scales(), scales);
}

/// That a hundred jobs with no such `max` ask for 25 VMs at once is a test of the planner's rules.
#[test]
fn a_loop_of_small_jobs_asks_for_max_in_one_request() {
    let lab = Lab::up("[pools.worker]\nmax = 3\ncpus = 4\n");
    let before = lab.scales().len();
    // How quickly the loop runs depends on the machine, so the agent is kept from looking meanwhile.
    lab.signal("controller", "STOP", "oneburst controller");
    lab.user("for i in $(seq 20); do sbatch -Q --wrap 'sleep 600'; done");
    lab.signal("controller", "CONT", "oneburst controller");
    wait_until("every VM to be full", || lab.root("squeue -h -t running | wc -l") == "12");
    lab.let_the_controller_look(2);
    assert_eq!(lab.scales()[before..], [("worker".to_owned(), 3)]);
    assert_eq!(lab.user("oneburst why 20"), "Needs 1 node; pool worker is at its max of 3 and 3 are busy.");
}

#[tag(slow, not_in_ci)]
#[test]
fn each_way_to_ask_for_cpus_and_memory_boots_what_slurm_then_uses() {
    let large = "[pools.large]\nmax = 2\ncpus = 8\nmemory = \"16GiB\"\nfeatures = [\"big\"]\nidle_timeout = \"2s\"\n";
    let lab = Lab::up(&(elastic(6) + large + "[slurm]\nLicenses = \"tool:1\"\n"));
    for (command, expected) in [
        ("srun -n5 true", [3, 0]),
        ("srun -N1 -n5 true", [0, 1]),
        ("salloc -N2-4 true", [2, 0]),
        ("srun --mem=3G true", [0, 1]),
        ("srun -n3 --mem-per-cpu=1500M true", [3, 0]),
        ("srun -C 'big|worker' true", [1, 0]),
        ("srun -N2 -C '[big*1&worker*1]' true", [1, 1]),
        ("sbatch --wait --array=1-3 --exclusive --wrap 'sleep 3'", [3, 0]),
        ("sbatch --wait --array=1-6%2 --wrap true", [1, 0]),
        ("sbatch --wait --array=1-3 -c2 -L tool --wrap true", [1, 0]),
        ("sbatch --wait -n1 : -p large -n1 --wrap true", [1, 1]),
    ] {
        assert_eq!(lab.booted_by(["worker", "large"], || drop(lab.user(command))), expected, "{command}");
    }
}

#[tag(slow)]
#[test]
fn each_way_to_ask_for_gpus_boots_what_slurm_then_uses() {
    let lab = Lab::up(&(elastic(1) + WITH_GPUS));
    for (command, expected) in [
        ("srun --gpus=h100:3 true", [0, 2]),
        ("srun -n2 --gpus-per-task=1 true", [0, 1]),
        ("srun -N2 --gpus-per-node=1 true", [0, 2]),
        ("sbatch --wait --array=1-4 -c2 --wrap 'sleep 1'", [1, 0]),
        ("srun -n2 --ntasks-per-gpu=1 true", [0, 1]),
        ("srun -N2 true", [1, 1]),
        // The agent lets this one onto the GPU VM, by a change that must not alter its tasks.
        ("sbatch --wait -N2 -n3 --ntasks-per-node=2 --wrap 'test $SLURM_NTASKS = 3'", [1, 1]),
    ] {
        assert_eq!(lab.booted_by(["worker", "gpu"], || drop(lab.user(command))), expected, "{command}");
    }

    // The GPU VM has a CPU to spare, and only a job that asks for that pool may have it.
    let on_a_gpu = lab.submit("--gpus=1");
    let gpu_node = on_a_gpu.wait_for_start(1);
    for options in ["", "-p all", "-C 'worker|gpu'"] {
        assert!(lab.user(&format!("srun {options} hostname")).starts_with("worker"), "{options}");
    }
    for options in ["-p gpu", "-C gpu", &format!("-w {gpu_node}")] {
        assert_eq!(lab.user(&format!("srun {options} hostname")), gpu_node, "{options}");
    }
    on_a_gpu.completes(1);
}

#[test]
fn shapes_outlive_the_state_file_and_follow_the_template() {
    let lab = Lab::up(&elastic(2));
    let ever = lab.workers_ever().len();
    lab.root("rm /var/lib/oneburst/*.*");
    lab.act("reboot --hard", "controller");
    wait_until("the controller", || lab.root("oneburst status --json || true").contains("\"ready\": true"));
    assert_eq!(lab.workers_ever().len(), ever);
    lab.user("sbatch --test-only -N2 --mem=1900M --wrap true 2>&1 | grep -v 'cannot be satisfied'; ! sbatch --mem=3G --wrap true");

    lab.run(&["resize", "worker", "--memory", "4GiB"]);
    lab.user("srun true");
    wait_for_words("3.8 GiB", || lab.status_text());
    lab.wait_for_no_workers();
    assert_eq!(lab.user("srun -N2 --mem=3G echo fits"), "fits\nfits");

    lab.wait_for_no_workers();
    lab.root("scontrol update nodename=ALL state=drain reason=x; scontrol update nodename=ALL state=resume");
    wait_for_words("put placeholder worker-spare-2 back", || lab.user("oneburst events"));
    lab.wait_for_no_workers();
}
