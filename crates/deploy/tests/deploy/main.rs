//! All of the crate's tests, in one binary because each one more costs a link.

mod authority;
mod changing;
mod data_disks;
mod data_loss;
mod deploying;
mod destroying;
mod direct;
mod guest;
mod init;
mod persistent_state;
mod real_servers;
mod rig;
mod templates;
