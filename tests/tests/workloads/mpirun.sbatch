#!/bin/sh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2

# Open MPI takes the nodes and the number of ranks from Slurm.
mpirun ./all_reduce
