//! End-to-end scenarios of site configuration, CPU binding and GPU health. Each has a lab of its own.

mod binding;
mod changing;
mod effects;
mod gpus;
mod refusing;

const ONE_WORKER: &str = "[pools.worker]\nmin = 1\n";
