#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    char node[MPI_MAX_PROCESSOR_NAME];
    int length, rank, total;
    MPI_Init(&argc, &argv);
    MPI_Get_processor_name(node, &length);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int share = rank + 1;
    MPI_Allreduce(&share, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("RESULT %s has the sum %d\n", node, total);
    return MPI_Finalize();
}
