//! An elastic Slurm cluster on OpenNebula: the controller agent and the administrator's commands.
