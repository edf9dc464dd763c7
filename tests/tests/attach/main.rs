//! oneburst on the head node of a site's own cluster.

mod bursting;
mod detaching;
mod obstacles;
mod restraint;
mod workers;

const SLURM_CONF: &str = "/etc/slurm/slurm.conf";
