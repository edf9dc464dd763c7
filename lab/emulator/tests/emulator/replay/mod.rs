//! The emulator answers each recorded request with the recorded status and body.
//!
//! A test gives only what no reply shows: a role's limits and cooldown, how quick the real scheduler and hypervisor
//! happened to be, and what was done outside HTTP.

mod stage;

use std::time::Duration;

use oneburst_emulator::Fault;

use stage::{Cue, Stage, play_writes};

const DRIVER_FAILS: &str = "the hypervisor driver is set to fail";
const DRIVER_WORKS: &str = "the driver works again";

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// The role `nofit` asked for a host that does not exist.
fn unplaceable(stage: &mut Stage) {
    stage.role("nofit").attributes.insert("SCHED_REQUIREMENTS".into(), r#"NAME="no-such-host""#.into());
}

fn preset_ready(stage: &mut Stage, roles: &[&str]) {
    for role in roles {
        stage.role(role).attributes.insert("READY".into(), "YES".into());
    }
}

#[tokio::test(start_paused = true)]
async fn strangers_and_bad_requests_are_turned_away() {
    let mut stage = Stage::of("auth-errors");
    stage.cue("no headers", Cue::Standalone("standalone"));
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn a_body_labelled_as_a_form_arrives_empty() {
    let mut stage = Stage::of("content-types");
    stage.role("worker").max_vms = Some(6);
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn values_are_kept_mangled_or_refused() {
    for name in ["put-form", "put-raw", "put-raw-form-content-type", "put-roundtrip"] {
        play_writes(name).await;
    }
}

#[tokio::test(start_paused = true)]
async fn attributes_are_erased_unless_restricted() {
    Stage::of("put-erase-restricted").play().await;
}

#[tokio::test(start_paused = true)]
async fn roles_deploy_in_order_behind_the_ready_gate() {
    let mut stage = Stage::of("deploy");
    stage.settings.scheduler_delay = seconds(0.5);
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn a_pending_vm_holds_up_the_deployment() {
    let mut stage = Stage::of("stuck-deploying");
    unplaceable(&mut stage);
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn one_scale_runs_at_a_time_and_the_oldest_vms_go_first() {
    let mut stage = Stage::of("scale");
    (stage.settings.scheduler_delay, stage.latency) = (seconds(2.1), seconds(0.7));
    (stage.role("worker").max_vms, stage.role("worker").cooldown) = (Some(5), seconds(5.0));
    stage.role("gpu").min_vms = Some(1);
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn a_new_vm_is_no_member_until_the_scale_call_returns() {
    let mut stage = Stage::of("new-vm-not-listed-yet");
    stage.settings.creation_time = seconds(0.125);
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn a_terminated_vm_stays_listed_while_the_service_scales_or_cools_down() {
    let mut stage = Stage::of("terminate-chosen");
    stage.role("worker").cooldown = seconds(10.0);
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn oneflow_restores_min_vms() {
    let mut stage = Stage::of("terminate-below-min");
    stage.settings.autoscaler_interval = seconds(40.0);
    stage.role("worker").min_vms = Some(2);
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn a_pointless_scale_loses_the_watchdog() {
    let mut stage = Stage::of("watchdog-lost");
    stage.role("worker").max_vms = Some(6);
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn the_watchdog_overlooks_a_vm_that_has_its_role_name_in_its_context() {
    let mut stage = Stage::of("watchdog-role-name");
    stage.role("worker").context.insert("ROLE_NAME".into(), "worker".into());
    stage.cue("after the scale to 4", Cue::Ready(98));
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_never_reports_ready_holds_up_the_scale() {
    let mut stage = Stage::of("never-ready");
    stage.role("worker").cooldown = seconds(5.0);
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_never_placed_holds_up_the_scale() {
    let mut stage = Stage::of("never-scheduled");
    unplaceable(&mut stage);
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn the_scheduler_names_what_the_hosts_lack() {
    let mut stage = Stage::of("no-capacity");
    stage.role("worker").context.clear();
    stage.cue("the host has no CPU left", Cue::Start(Fault::NoCapacity));
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn with_ready_preset_a_scale_ends_at_once() {
    let mut stage = Stage::of("preset-ready");
    (stage.settings.creation_time, stage.settings.scheduler_delay) = (seconds(0.15), seconds(0.3));
    unplaceable(&mut stage);
    preset_ready(&mut stage, &["worker", "gpu", "nofit"]);
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn a_boot_failure_fails_the_scale_after_thirty_silent_seconds() {
    let mut stage = Stage::of("boot-failure");
    stage.cue(DRIVER_FAILS, Cue::Start(Fault::BootFailure));
    stage.cue(DRIVER_WORKS, Cue::End(Fault::BootFailure));
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn with_ready_preset_a_boot_failure_is_a_warning_for_good() {
    let mut stage = Stage::of("boot-failure-preset-ready");
    preset_ready(&mut stage, &["worker", "gpu"]);
    stage.cue(DRIVER_FAILS, Cue::Start(Fault::BootFailure));
    stage.cue(DRIVER_WORKS, Cue::End(Fault::BootFailure));
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn a_scale_that_runs_out_of_leases_needs_a_recover() {
    let mut stage = Stage::of("failed-scaling-no-lease");
    (stage.settings.creation_time, stage.settings.scheduler_delay) = (seconds(0.48), seconds(0.55));
    stage.cue("only 2 leases", Cue::Start(Fault::NoLease));
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_ignores_its_shutdown_runs_on() {
    let mut stage = Stage::of("shutdown-ignored");
    stage.cue(DRIVER_FAILS, Cue::Start(Fault::ShutdownIgnored));
    stage.play().await;
}

#[tokio::test(start_paused = true)]
async fn parked_vms_leave_the_service_running() {
    Stage::of("undeploy-resume").play().await;
}

#[tokio::test(start_paused = true)]
async fn any_vm_of_the_role_that_reaches_running_ends_a_warning() {
    for name in ["poweroff-resume", "warning-recovery", "warning-stuck"] {
        Stage::of(name).play().await;
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_restart_ends_the_warning_of_an_empty_role() {
    let mut stage = Stage::of("warning-oneflow-restart");
    stage.cue("oneflow-server is stopped", Cue::Start(Fault::FlowDown));
    stage.cue("oneflow-server is running again", Cue::End(Fault::FlowDown));
    stage.play().await;
}
