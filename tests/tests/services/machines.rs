//! MPI, and workers that lack what the inputs ask for. The lab has neither NFS nor InfiniBand.

use oneburst_tests::{Lab, wait_for_words};

use crate::{input, workers};

const PROGRAM: &str = r#"
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    int rank, size, sum, length;
    char host[MPI_MAX_PROCESSOR_NAME];
    MPI_Init(NULL, NULL);
    /* On a busy machine, Open MPI 5 can crash a rank that gets a message before it has left MPI_Init. */
    system("mktemp ready.XXXXXX >/dev/null; until [ $(ls ready.* | wc -l) = 2 ]; do sleep 0.1; done");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Get_processor_name(host, &length);
    rank++;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%s: %d of %d, sum %d\n", host, rank, size, sum);
    return MPI_Finalize();
}"#;

#[test]
fn an_mpi_program_compiles_on_the_controller_and_runs_on_two_nodes() {
    let lab = Lab::up(&workers(2));
    let nodes = lab.wait_for_idle(2);
    lab.user(&format!("cat >sum.c <<'END'{PROGRAM}\nEND\nmpicc -o sum sum.c"));
    if lab.has_slurm_24_11() {
        lab.user("srun -N2 --mpi=pmix ./sum >out");
    } else {
        // Debian forky's Slurm has no PMIx plugin, and its Open MPI 6.0.0rc2 finds no interface unless one is named.
        lab.user("salloc -N2 mpirun --mca btl_tcp_if_include eth0 -N 1 ./sum >out");
    }
    // Ranks follow the order in which the nodes joined.
    assert_eq!(lab.user("cut -d: -f1 out | sort"), nodes.join("\n"));
    assert_eq!(lab.user("cut -d' ' -f2- out | sort"), "1 of 2, sum 3\n2 of 2, sum 3");
}

/// A worker that is kept out, and what `status` says of it.
fn kept_out(inputs: &str) -> (Lab, String) {
    let lab = Lab::up(&(workers(0) + inputs));
    lab.run(&["scale", "worker", "1"]);
    let said = wait_for_words("takes no jobs", || lab.status_text());
    assert_eq!(lab.nodes(), []);
    (lab, said)
}

#[test]
fn a_worker_without_its_mount_takes_no_jobs_and_says_why() {
    let (_lab, said) = kept_out(&input("SLURM_NFS_SCRATCH", " 10.77.0.2:/scratch "));
    assert!(said.contains("cannot mount 10.77.0.2:/scratch on /scratch") && said.contains("nfs-common"), "{said}");
}

#[test]
fn infiniband_sets_slurm_up_for_mpi_and_keeps_out_a_worker_without_an_adapter() {
    let (lab, said) =
        kept_out(&(input("SLURM_INFINIBAND_ENABLE", "YES") + &input("SLURM_IPOIB_SUBNET", "10.9.0.0/16")));
    assert!(said.contains("has no InfiniBand interface"), "{said}");
    let settings = lab.root("scontrol show config | grep -E '^(MpiDefault|PropagateResourceLimitsExcept)' | tr -d ' '");
    assert_eq!(settings, "MpiDefault=pmix\nPropagateResourceLimitsExcept=MEMLOCK");
    assert!(lab.on(lab.workers()[0].id, "cat /etc/security/limits.d/*").contains("* - memlock unlimited"));
}
