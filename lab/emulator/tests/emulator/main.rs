//! All of the crate's tests, in one binary because each one more costs a link.

mod client;
mod cloud;
mod emulator;
mod front_end;
mod properties;
mod recording;
mod replay;
mod rpc;
mod rpc_disks;
