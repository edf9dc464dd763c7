//! Real tools, each run as its own documentation says, on a cluster that has no worker yet. `make test-workloads`
//! installs them, and runs this.

mod recipes;

use oneburst_tests::Lab;

/// Starts a cluster at zero workers, with these files in the user's home.
fn cluster(settings: &str, files: &[(&str, &str)]) -> Lab {
    let layer = concat!(env!("CARGO_TARGET_TMPDIR"), "/workloads");
    let pool = "[pools.worker]\nmax = 4\nmemory = \"4GiB\"\nidle_timeout = \"5s\"\n";
    let lab = Lab::up_with(&format!("{settings}\n{pool}"), &["--layer", layer]);
    lab.wait_for_no_workers();
    for (name, text) in files {
        lab.user(&format!("cat >{name} <<'END-OF-FILE'\n{text}\nEND-OF-FILE"));
    }
    lab
}

/// Runs a shell line as the user, through sshd, and returns the lines that it printed after the word RESULT, sorted.
#[track_caller]
fn results(lab: &Lab, line: &str) -> Vec<String> {
    let script = format!("PATH=/opt/workloads/bin:$PATH timeout 300 sh -c '{line}' 2>&1");
    let output = lab.run(&["ssh", "--", &script]);
    println!("{output}");
    let mut results: Vec<_> =
        output.lines().filter_map(|line| Some(line.split_once("RESULT ")?.1.to_owned())).collect();
    results.sort();
    results
}

/// The last `count` workers that there were, which must all have gone again.
fn last_workers(lab: &Lab, count: usize) -> Vec<String> {
    lab.wait_for_no_workers();
    let mut names: Vec<_> = lab.workers_ever().into_iter().rev().take(count).map(|vm| vm.hostname).collect();
    names.sort();
    names
}

const RUN_JOB: &str = "sbatch --wait --output=out job.sh; status=$?; cat out; exit $status";

#[test]
fn torchrun_reduces_over_two_nodes() {
    let lab =
        cluster("", &[("job.sh", include_str!("torchrun.sbatch")), ("all_reduce.py", include_str!("all_reduce.py"))]);
    let results = results(&lab, RUN_JOB);
    assert_eq!(results, Vec::from_iter(last_workers(&lab, 2).iter().map(|node| format!("{node} has the sum 3"))));
}

#[test]
fn mpirun_reduces_over_two_nodes() {
    let lab = cluster("", &[("job.sh", include_str!("mpirun.sbatch")), ("all_reduce.c", include_str!("all_reduce.c"))]);
    let results = results(&lab, &format!("mpicc -o all_reduce all_reduce.c && {RUN_JOB}"));
    let on_each_node = last_workers(&lab, 2).into_iter().flat_map(|node| vec![format!("{node} has the sum 10"); 2]);
    assert_eq!(results, Vec::from_iter(on_each_node));
}

#[test]
fn dask_jobqueue_scales_to_two_nodes_and_moves_data_between_them() {
    let lab = cluster("", &[("squares.py", include_str!("squares.py"))]);
    let results = results(&lab, "python squares.py");
    assert_eq!(results, [format!("328350 from {}", last_workers(&lab, 2).join(" "))]);
}

#[test]
fn snakemake_runs_each_rule_as_a_job() {
    // Its Slurm executor follows jobs with sacct.
    let lab = cluster("accounting = true", &[("Snakefile", include_str!("Snakefile"))]);
    let results = results(&lab, "snakemake --executor slurm --jobs 3 --default-resources && cat report.txt");
    let samples: Vec<_> = results.iter().map(|line| line.split_once(" on worker-").map(|it| it.0)).collect();
    assert_eq!(samples, [Some("a"), Some("b"), Some("c")]);
    assert_eq!(
        lab.root("sacct --allusers --allocations --noheader --state=completed -S now-1hour -E now | wc -l"),
        "4"
    );
    lab.wait_for_no_workers();
}
