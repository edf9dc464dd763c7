//! What only real VMs can show. `make test-vm` runs this; arguments pick the scenarios whose names contain them.
//!
//! Each scenario starts on a cluster with two idle workers and no jobs. To add one, write a function and list it here.

mod context;
mod continuity;
mod guest;
mod jobs;
mod leaving;
mod network;
mod secrets;
mod site;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Instant;

use oneburst_vm_tests::Cluster;

macro_rules! scenarios {
    ($($scenario:path),* $(,)?) => { &[$((stringify!($scenario), $scenario)),*] };
}

type Scenario = (&'static str, fn(&mut Cluster));

/// Those that cost a worker come last, since the next scenario has to wait for another.
const SCENARIOS: &[Scenario] = scenarios![
    guest::every_vm_follows_its_context,
    guest::the_power_button_works_before_a_worker_has_joined,
    guest::each_vm_runs_its_own_roles_daemons_and_no_others,
    guest::no_two_vms_share_an_identity,
    guest::a_new_context_disk_reaches_the_running_controller,
    network::the_controller_has_its_address_from_dhcp,
    network::nodes_resolve_beside_the_sites_dns,
    network::a_link_local_onegate_gets_an_on_link_route,
    site::the_nfs_server_knows_each_worker_by_an_id_of_its_own,
    jobs::a_user_logs_in_and_runs_a_job_on_both_workers,
    jobs::cgroups_stop_a_job_that_passes_its_memory_limit,
    jobs::a_jobs_tmp_is_its_own_and_on_the_disk,
    jobs::only_a_jobs_owner_logs_in_to_its_worker_and_is_adopted,
    secrets::a_job_cannot_read_the_token_the_context_or_the_key,
    site::a_job_writes_to_the_controllers_home_which_only_workers_may_mount,
    site::the_directory_accounting_and_an_outside_export_are_switched_on,
    continuity::an_agent_restart_loses_no_job,
    continuity::a_crash_of_slurms_daemons_loses_no_job,
    continuity::a_package_upgrade_loses_no_job,
    continuity::a_controller_reboot_loses_no_job,
    continuity::a_full_home_keeps_no_daemon_from_saving,
    continuity::scontrol_reboot_brings_the_same_vm_back,
    context::each_variable_takes_effect_at_the_next_boot,
    leaving::an_acpi_shutdown_removes_the_node_and_requeues_its_job,
    leaving::a_silent_worker_that_comes_back_writes_nothing_more_to_home_and_resets_itself,
    leaving::a_killed_qemu_is_reaped,
];

fn main() -> ExitCode {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    let is_wanted = |(name, _): &&Scenario| wanted.is_empty() || wanted.iter().any(|part| name.contains(part));
    let chosen: Vec<_> = SCENARIOS.iter().filter(is_wanted).collect();
    assert!(!chosen.is_empty(), "no scenario's name contains any of {wanted:?}");

    println!("Booting a controller and two workers.");
    let mut cluster = Cluster::boot("scenarios");
    let mut passed = 0;
    for (name, scenario) in &chosen {
        if !step(&mut cluster, "settle", Cluster::settle) {
            break;
        }
        passed += usize::from(step(&mut cluster, name, *scenario));
    }
    println!("{passed} of {} scenarios passed. Logs are in {}.", chosen.len(), cluster.cloud.logs.display());
    if passed == chosen.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn step(cluster: &mut Cluster, name: &str, act: fn(&mut Cluster)) -> bool {
    let started = Instant::now();
    let passed = catch_unwind(AssertUnwindSafe(|| act(cluster))).is_ok();
    println!("{name} ... {} ({} s)", if passed { "ok" } else { "FAILED" }, started.elapsed().as_secs());
    if !passed {
        cluster.cloud.save_journals(&name.replace("::", "-"));
    }
    passed
}
