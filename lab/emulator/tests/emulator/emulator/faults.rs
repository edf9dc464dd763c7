//! Each fault does what it says, to whom it says, until it ends.

use std::pin::pin;
use std::time::Duration;

use oneburst_emulator::{Fault, FaultScope, Refusal, VmAction};
use oneburst_model::{VmId, VmState};
use oneburst_onegate::ServiceState;
use tokio::time::{Instant, timeout};

use super::{CONTROLLER, with_workers};

const AN_HOUR: Duration = Duration::from_secs(3600);

#[test]
fn faults_are_read_by_the_names_that_they_print() {
    for fault in Fault::ALL {
        assert_eq!(fault.to_string().parse(), Ok(fault));
        assert_eq!(serde_json::to_value(fault).unwrap(), fault.name());
    }
    assert!("gate".parse::<Fault>().unwrap_err().to_string().contains("choose from gate-down, flow-down"));
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_would_do_nothing_is_refused() {
    let emulator = with_workers(0).await.emulator;
    assert_eq!(emulator.start_fault(Fault::NoLease, FaultScope::role("wroker")), Err(Refusal::NoRole("wroker".into())));
    assert!(emulator.start_fault(Fault::FlowDown, FaultScope::role("worker")).is_err());
    assert!(emulator.start_fault(Fault::GateDown, FaultScope { role: None, room: 1 }).is_err());
    assert_eq!(emulator.faults(), []);
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_is_down_for_one_role_carries_out_none_of_its_requests() {
    let cloud = with_workers(1).await;
    cloud.emulator.start_fault(Fault::GateDown, FaultScope::role("worker")).unwrap();
    assert_eq!(cloud.ask(VmId(2), "PUT /vms/1", "A=1").await.0, 503);
    let (status, vm) = cloud.ask(CONTROLLER, "GET /vm", "").await;
    assert_eq!((status, vm["VM"]["USER_TEMPLATE"].get("A")), (200, None));
}

#[tokio::test(start_paused = true)]
async fn a_slow_gate_answers_late() {
    let cloud = with_workers(0).await;
    cloud.emulator.start_fault(Fault::GateSlow, FaultScope::default()).unwrap();
    let asked = Instant::now();
    assert_eq!(cloud.ask(CONTROLLER, "GET /vm", "").await.0, 200);
    assert_eq!(asked.elapsed(), Duration::from_secs(16));
}

#[tokio::test(start_paused = true)]
async fn oneflow_catches_up_with_what_happened_while_it_was_down() {
    let cloud = with_workers(1).await;
    cloud.emulator.scale(cloud.service, "worker", 2).await.unwrap();
    cloud.emulator.start_fault(Fault::FlowDown, FaultScope::default()).unwrap();
    cloud.emulator.vanish(VmId(2)).unwrap();
    cloud.until_vm(VmId(3), VmState::Running).await;
    assert_eq!(cloud.ask(VmId(3), "PUT /vm", "READY=YES").await.0, 200);
    assert_eq!(cloud.emulator.recover(cloud.service), Err(Refusal::FlowDown));
    assert!(timeout(AN_HOUR, cloud.emulator.wait_until(|_| cloud.state() != ServiceState::Scaling)).await.is_err());

    cloud.emulator.end_fault(Fault::FlowDown);
    assert_eq!((cloud.state(), cloud.members("worker")), (ServiceState::Running, vec![VmId(3)]));
}

#[tokio::test(start_paused = true)]
async fn vms_wait_for_room_and_say_why() {
    let cloud = with_workers(0).await;
    let waiting = || -> Vec<_> {
        let pending = cloud.emulator.vms().into_iter().filter(|vm| vm.state == VmState::Pending);
        pending
            .inspect(|vm| assert!(vm.attributes["SCHED_MESSAGE"].contains("Not enough CPU")))
            .map(|vm| vm.id.0)
            .collect()
    };
    cloud.emulator.start_fault(Fault::NoCapacity, FaultScope { role: None, room: 1 }).unwrap();
    cloud.emulator.scale(cloud.service, "worker", 3).await.unwrap();
    assert_eq!(waiting(), [3, 4]);

    cloud.emulator.vanish(VmId(2)).unwrap();
    assert_eq!(waiting(), [4]);

    cloud.emulator.end_fault(Fault::NoCapacity);
    cloud.bring_up().await;
    assert_eq!(cloud.members("worker"), [3, 4].map(VmId));
    assert!(!cloud.emulator.vm(VmId(4)).unwrap().attributes.contains_key("SCHED_MESSAGE"));
}

#[tokio::test(start_paused = true)]
async fn recover_fails_again_until_there_are_leases() {
    let cloud = with_workers(0).await;
    cloud.emulator.start_fault(Fault::NoLease, FaultScope::default()).unwrap();
    assert_eq!(cloud.emulator.scale(cloud.service, "worker", 2).await, Err(Refusal::NoLease));
    cloud.emulator.recover(cloud.service).unwrap();
    assert_eq!((cloud.state(), cloud.members("worker")), (ServiceState::FailedScaling, vec![]));

    cloud.emulator.end_fault(Fault::NoLease);
    cloud.emulator.recover(cloud.service).unwrap();
    cloud.bring_up().await;
    assert_eq!(cloud.members("worker").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_failed_terminate_leaves_the_vm_running() {
    let cloud = with_workers(1).await;
    cloud.emulator.start_fault(Fault::TerminateFails, FaultScope::default()).unwrap();
    cloud.emulator.act(VmId(2), VmAction::TerminateHard).unwrap();
    assert_eq!(cloud.emulator.vm(VmId(2)).unwrap().state, VmState::ShuttingDown);
    cloud.until_vm(VmId(2), VmState::Running).await;
}

#[tokio::test(start_paused = true)]
async fn an_unanswered_request_is_carried_out_and_answered_when_the_fault_ends() {
    let cases = [
        (Fault::ScaleUnanswered, "PUT /service/role/worker", r#"{"cardinality": 0}"#, 200),
        (Fault::ActionUnanswered, "POST /vms/2/action", r#"{"action": {"perform": "terminate"}}"#, 204),
    ];
    for (fault, line, body, status) in cases {
        let cloud = with_workers(1).await;
        cloud.emulator.start_fault(fault, FaultScope::role("worker")).unwrap();
        let mut answer = pin!(cloud.ask(CONTROLLER, line, body));
        assert!(timeout(AN_HOUR, &mut answer).await.is_err(), "{fault}");
        assert_eq!((cloud.members("worker"), cloud.emulator.journal().total), (vec![], 1), "{fault}");
        cloud.emulator.end_fault(fault);
        assert_eq!(answer.await.0, status, "{fault}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_scale_goes_on_when_its_caller_hangs_up() {
    let cloud = with_workers(0).await;
    let call = cloud.ask(CONTROLLER, "PUT /service/role/worker", r#"{"cardinality": 10}"#);
    assert!(timeout(Duration::from_millis(12), call).await.is_err());
    cloud.until(|emulator| emulator.journal().total == 1).await;
    assert_eq!(cloud.members("worker").len(), 10);
}
