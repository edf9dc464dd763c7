//! Typed Slurm: nodes, jobs, reservations, hostlists and configuration files.
