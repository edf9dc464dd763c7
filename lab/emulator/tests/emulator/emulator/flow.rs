//! OneFlow's behaviour as its source has it.

use std::time::Duration;

use futures_util::future::join_all;
use oneburst_emulator::{Emulator, Fault, FaultScope, Journal, Refusal, ServiceSpec, Settings, VmAction};
use oneburst_model::{VmId, VmState};
use oneburst_onegate::ServiceState;
use tokio::time::Instant;

use super::{CONTROLLER, with_workers};
use crate::cloud::{Cloud, cluster};

#[tokio::test(start_paused = true)]
async fn without_straight_deployment_parents_are_ignored() {
    let (emulator, _commands) = Emulator::new(Settings::default());
    emulator.instantiate(cluster(2)).unwrap();
    assert_eq!(emulator.vms().len(), 1);
    emulator.instantiate(ServiceSpec { straight: false, ..cluster(2) }).unwrap();
    assert_eq!(emulator.vms().len(), 1 + 3);
}

#[tokio::test(start_paused = true)]
async fn a_template_that_cannot_deploy_is_refused_with_its_reason() {
    let (emulator, _commands) = Emulator::new(Settings::default());
    let refusal = |edit: fn(&mut ServiceSpec)| {
        let mut spec = cluster(1);
        edit(&mut spec);
        emulator.instantiate(spec).unwrap_err().to_string()
    };
    assert!(refusal(|spec| spec.roles[1].name = "a-b".into()).starts_with("role a-b has a name"));
    assert!(refusal(|spec| spec.roles[1].name = "controller".into()).ends_with("defined twice"));
    assert!(refusal(|spec| spec.roles[1].min_vms = Some(2)).ends_with("below its min_vms"));
    assert!(refusal(|spec| spec.roles[1].max_vms = Some(0)).ends_with("above its max_vms"));
    assert!(refusal(|spec| spec.roles[0].parents = vec!["worker".into()]).contains("has a parent"));
    assert_eq!(emulator.vms(), []);
}

#[tokio::test(start_paused = true)]
async fn a_second_scale_waits_for_the_first_call_and_is_then_refused() {
    let cloud =
        Cloud::running(Settings { creation_time: Duration::from_secs(1), ..Settings::default() }, cluster(0)).await;
    let asked = Instant::now();
    let second = async { (cloud.emulator.scale(cloud.service, "worker", 5).await, asked.elapsed()) };
    let answers = tokio::join!(biased; cloud.emulator.scale(cloud.service, "worker", 3), second);
    assert_eq!(answers, (Ok(()), (Err(Refusal::CannotScale(ServiceState::Scaling)), Duration::from_secs(3))));
    assert_eq!(cloud.members("worker").len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_completed_scale_brings_the_watchdog_back() {
    let cloud = with_workers(2).await;
    assert_eq!(cloud.emulator.scale(cloud.service, "worker", 2).await, Err(Refusal::SameCardinality(2)));
    cloud.emulator.vanish(VmId(2)).unwrap();
    cloud.emulator.scale(cloud.service, "worker", 3).await.unwrap();
    assert_eq!(cloud.members("worker"), [2, 3, 4].map(VmId));
    cloud.bring_up().await;
    assert_eq!(cloud.members("worker"), [3, 4].map(VmId));
}

#[tokio::test(start_paused = true)]
async fn recovering_from_a_cooldown_loses_the_watchdog() {
    let cloud = with_workers(2).await;
    assert_eq!(cloud.emulator.recover(cloud.service), Err(Refusal::CannotRecover(ServiceState::Running)));
    cloud.emulator.edit_role(cloud.service, "worker", |role| role.cooldown = Duration::from_secs(300)).unwrap();
    cloud.emulator.scale(cloud.service, "worker", 1).await.unwrap();
    cloud.until_service(ServiceState::Cooldown).await;
    cloud.emulator.recover(cloud.service).unwrap();
    cloud.emulator.vanish(VmId(3)).unwrap();
    assert_eq!((cloud.state(), cloud.members("worker")), (ServiceState::Running, vec![VmId(3)]));
    cloud.emulator.restart_flow();
    assert_eq!(cloud.members("worker"), []);
}

#[tokio::test(start_paused = true)]
async fn a_boot_that_fails_before_the_scale_call_returns_ends_in_warning() {
    let cloud =
        Cloud::running(Settings { creation_time: Duration::from_secs(5), ..Settings::default() }, cluster(0)).await;
    cloud.emulator.start_fault(Fault::BootFailure, FaultScope::default()).unwrap();
    cloud.emulator.scale(cloud.service, "worker", 1).await.unwrap();
    assert_eq!(cloud.state(), ServiceState::Warning);
}

#[tokio::test(start_paused = true)]
async fn a_resume_that_fails_leaves_the_vm_powered_off() {
    let (cloud, vm) = (with_workers(1).await, VmId(2));
    cloud.emulator.act(vm, VmAction::PoweroffHard).unwrap();
    cloud.emulator.wait_until(|it| it.vm(vm).unwrap().state == VmState::PoweredOff).await;
    cloud.emulator.start_fault(Fault::BootFailure, FaultScope::default()).unwrap();
    cloud.emulator.act(vm, VmAction::Resume).unwrap();
    cloud.emulator.wait_until(|it| it.vm(vm).unwrap().state != VmState::Booting).await;
    assert_eq!(cloud.emulator.vm(vm).unwrap().state, VmState::PoweredOff);
}

#[tokio::test(start_paused = true)]
async fn a_failed_deployment_is_retried_by_recover() {
    let cloud = Cloud::empty(Settings::default(), Duration::ZERO);
    cloud.emulator.start_fault(Fault::BootFailure, FaultScope::default()).unwrap();
    cloud.emulator.instantiate(cluster(1)).unwrap();
    cloud.until_service(ServiceState::FailedDeploying).await;
    cloud.emulator.end_fault(Fault::BootFailure);
    cloud.emulator.recover(cloud.service).unwrap();
    cloud.bring_up().await;
    assert_eq!((cloud.members("controller"), cloud.members("worker")), (vec![CONTROLLER], vec![VmId(2)]));
}

#[tokio::test(start_paused = true)]
async fn shrinking_deletes_a_vm_that_refuses_a_terminate() {
    let cloud = with_workers(2).await;
    cloud.emulator.act(VmId(2), VmAction::Suspend).unwrap();
    cloud.emulator.scale(cloud.service, "worker", 1).await.unwrap();
    assert_eq!(cloud.emulator.vm(VmId(2)).unwrap().state, VmState::Done);
    assert_eq!((cloud.state(), cloud.members("worker")), (ServiceState::Running, vec![VmId(3)]));
}

#[tokio::test(start_paused = true)]
async fn shrinking_forgets_a_vm_that_is_powered_off_instead_of_terminated() {
    let cloud = with_workers(1).await;
    cloud.emulator.start_fault(Fault::ShutdownIgnored, FaultScope::default()).unwrap();
    cloud.emulator.scale(cloud.service, "worker", 0).await.unwrap();
    cloud.until_vm(VmId(2), VmState::Running).await;
    cloud.emulator.act(VmId(2), VmAction::PoweroffHard).unwrap();
    cloud.until_service(ServiceState::Running).await;
    assert_eq!((cloud.emulator.vm(VmId(2)).unwrap().state, cloud.members("worker")), (VmState::PoweredOff, vec![]));
}

#[tokio::test(start_paused = true)]
async fn two_hundred_vms_that_ask_at_once_all_see_the_service_as_it_is() {
    let cloud = with_workers(0).await;
    cloud.emulator.scale(cloud.service, "worker", 200).await.unwrap();
    let worker = async |id| {
        cloud.until_vm(id, VmState::Running).await;
        let (_, service) = cloud.ask(id, "GET /service", "").await;
        assert_eq!(service["SERVICE"]["roles"][1]["nodes"].as_array().unwrap().len(), 200);
        assert_eq!(cloud.ask(id, "PUT /vm", "READY=YES").await.0, 200);
    };
    join_all(cloud.members("worker").into_iter().map(worker)).await;
    assert_eq!(cloud.ask(CONTROLLER, "GET /service", "").await.1["SERVICE"]["state"], ServiceState::Running.code());
}

#[tokio::test(start_paused = true)]
async fn the_journal_keeps_the_latest_requests_and_no_values() {
    let cloud = with_workers(1).await;
    for _ in 0..Journal::LIMIT {
        cloud.ask(CONTROLLER, "GET /", "").await;
    }
    cloud.ask(CONTROLLER, "PUT /vm?data=KEY%3Ds3cret", "").await;
    cloud.ask(CONTROLLER, "GET /service?extended=true", "").await;
    cloud.ask(CONTROLLER, "PUT /service/role/worker", r#"{"cardinality": 1}"#).await;
    cloud.ask(VmId(2), "POST /vms/1/action", r#"{"action": {"perform": "terminate", "params": {}}}"#).await;

    let journal = cloud.emulator.journal();
    assert_eq!((journal.total, journal.entries.len()), (Journal::LIMIT as u64 + 4, Journal::LIMIT));
    let latest: Vec<_> = (journal.entries.range(Journal::LIMIT - 4..))
        .map(|entry| (entry.caller.unwrap().0, &*entry.path, entry.status, entry.cardinality, entry.action.as_deref()))
        .collect();
    let expected = [
        (1, "/vm", 200, None, None),
        (1, "/service?extended", 200, None, None),
        (1, "/service/role/worker", 400, Some(1), None),
        (2, "/vms/1/action", 204, None, Some("terminate-hard")),
    ];
    assert_eq!(latest, expected);
}
