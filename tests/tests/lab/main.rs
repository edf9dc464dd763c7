//! End-to-end scenarios. Each has a lab of its own.

mod at_rest;
mod bookings;
mod browsing;
mod cloud_faults;
mod commands;
mod cost;
mod dashboard;
mod demand;
mod direct;
mod doctor;
mod fitting;
mod forming;
mod joining;
mod losses;
mod names;
mod networks;
mod outages;
mod reboots;
mod reservations;
mod restarts;
mod roles;
mod secrets;
mod sharing;
mod shrinking;
mod silence;
mod soak;
mod sooner;
mod state;
mod steps;

/// A pool of `size` workers that is scaled by hand.
fn fixed(size: u32) -> String {
    format!("[pools.worker]\nmin = {size}\n")
}

/// A pool that grows from zero, and gives idle VMs back almost at once.
fn elastic(max: u32) -> String {
    format!("[pools.worker]\nmax = {max}\nidle_timeout = \"2s\"\n")
}
