//! The OneFlow provider and the executor, against the emulator on a socket.

use std::rc::Rc;
use std::time::Duration;

use oneburst::provider::oneflow::OneFlow;
use oneburst::provider::{Executor, Provider, Request};
use oneburst_emulator::{Emulator, Fault, FaultScope, HostCommand, HostEvent, RoleSpec, ServiceSpec, Settings};
use oneburst_model::cloud::{Intake, Remedy};
use oneburst_model::{Moment, VmId, VmState};
use oneburst_onegate::{Client, Value};
use oneburst_planner::{Action, Outcome, Step};
use tokio::task::{LocalSet, spawn_local};

const CONTROLLER: VmId = VmId(1);
const WORKER: VmId = VmId(2);

async fn until(mut holds: impl FnMut() -> bool) {
    let waited = tokio::time::timeout(Duration::from_secs(120), async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    });
    waited.await.expect("the condition never held");
}

/// Runs `scenario` on a RUNNING service of a controller and that many workers.
async fn with_service(workers: u32, scenario: impl AsyncFnOnce(Emulator, Rc<OneFlow>)) {
    let whole = async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (emulator, mut commands) = Emulator::new(Settings { endpoint, ..Settings::default() });
        spawn_local(axum::serve(listener, emulator.gate_router()).into_future());
        let worker = RoleSpec { cooldown: Duration::ZERO, ..RoleSpec::new("worker", workers) };
        emulator.instantiate(ServiceSpec::new("one", vec![RoleSpec::new("controller", 1), worker])).unwrap();
        let mut gate = None;
        for _ in 0..=workers {
            let Some(HostCommand::Boot(vm)) = commands.recv().await else { panic!("the first commands are boots") };
            emulator.report(vm.id, HostEvent::Running);
            emulator.set_attribute(vm.id, "READY", "YES").unwrap();
            let dir = tempfile::tempdir().unwrap();
            std::fs::write(dir.path().join("token.txt"), vm.token.unwrap()).unwrap();
            gate.get_or_insert_with(|| Client::from_context(&vm.context, dir.path()).unwrap());
        }
        let host = emulator.clone();
        spawn_local(async move {
            while let Some(command) = commands.recv().await {
                match command {
                    HostCommand::Boot(vm) => host.report(vm.id, HostEvent::Running),
                    HostCommand::Shutdown(id) | HostCommand::Suspend(id) | HostCommand::Destroy(id) => {
                        host.report(id, HostEvent::Stopped)
                    }
                    HostCommand::Reconfigure(_) => {}
                }
            }
        });
        let provider = Rc::new(OneFlow::new(gate.unwrap()));
        let running = Rc::clone(&provider);
        spawn_local(async move { running.run().await });
        until(|| provider.latest().listing.is_some_and(|it| matches!(it.intake, Intake::Open { .. }))).await;
        scenario(emulator, provider).await;
    };
    LocalSet::new().run_until(whole).await;
}

fn grow(from: u32, to: u32) -> Request {
    Request::Grow { pool: "worker".parse().unwrap(), cloud: None, from, to }
}

#[tokio::test]
async fn a_listing_says_what_there_is_and_what_holds_the_next_request_up() {
    with_service(1, async |emulator, provider| {
        emulator.set_attribute(WORKER, "ONEBURST_PROBLEM", "no\tkey").unwrap();
        assert_eq!(provider.send(&grow(1, 2)).await, Outcome::Done);
        until(|| emulator.vm(VmId(3)).is_ok_and(|vm| vm.state == VmState::Running)).await;
        let listing = provider.read_everything().await.unwrap();
        assert!(listing.complete && matches!(listing.intake, Intake::Busy { .. }));
        assert_eq!(Vec::from_iter(listing.roles.keys()), ["worker"]);
        let blockers: Vec<_> = listing.roles["worker"].blockers.iter().map(|it| (it.vm, it.remedy)).collect();
        assert_eq!(blockers, [(VmId(3), Remedy::MarkReady)]);
        let (old, new) = (&listing.details[&WORKER], &listing.details[&VmId(3)]);
        assert_eq!((old.runs_worker_agent, old.note.as_deref(), new.runs_worker_agent), (true, Some("no key"), false));

        assert_eq!(provider.send(&Request::MarkReady(VmId(3))).await, Outcome::Done);
        until(|| {
            provider.latest().listing.is_some_and(|it| it.roles["worker"].vms.len() == 2 && it.state_name == "RUNNING")
        })
        .await;
    })
    .await;
}

#[tokio::test]
async fn a_reading_that_fails_keeps_the_last_listing_and_says_why() {
    with_service(1, async |emulator, provider| {
        for fault in [Fault::GateDown, Fault::GateEmpty, Fault::GateCut, Fault::FlowDown] {
            emulator.start_fault(fault, FaultScope::default()).unwrap();
            until(|| provider.latest().error.is_some()).await;
            assert_eq!(provider.latest().listing.unwrap().roles["worker"].vms, [WORKER], "{fault:?}");
            emulator.end_fault(fault);
            until(|| provider.latest().error.is_none()).await;
        }
    })
    .await;
}

#[tokio::test]
async fn each_request_says_what_came_of_it() {
    with_service(1, async |emulator, provider| {
        assert!(matches!(provider.send(&grow(0, 2)).await, Outcome::Skipped(_)), "the pool is not as it was planned");
        assert!(matches!(provider.send(&Request::PowerOn(WORKER)).await, Outcome::Failed(_)));
        emulator.start_fault(Fault::GateDown, FaultScope::default()).unwrap();
        assert!(matches!(provider.send(&Request::PowerOff(WORKER)).await, Outcome::Unknown(_)));
        emulator.end_fault(Fault::GateDown);
        assert!(emulator.journal().entries.iter().all(|entry| entry.cardinality.is_none()));

        emulator.start_fault(Fault::NoLease, FaultScope::default()).unwrap();
        assert!(matches!(provider.send(&grow(1, 2)).await, Outcome::Failed(_)));
        let intake = provider.read_everything().await.unwrap().intake;
        assert!(matches!(intake, Intake::Blocked { advice, refusal: Some(_) } if advice.contains("oneflow recover 1")));
    })
    .await;
}

#[tokio::test]
async fn attributes_are_published_together_with_ready() {
    with_service(0, async |emulator, provider| {
        emulator.set_attribute(CONTROLLER, "READY", "NO").unwrap();
        assert!(!provider.publication().is_readable);
        provider.publish(vec![("SLURM_MUNGE_KEY", Value::base64(b"key"))]);
        until(|| provider.publication().is_readable).await;
        let attributes = emulator.vm(CONTROLLER).unwrap().attributes;
        assert_eq!((&*attributes["SLURM_MUNGE_KEY"], &*attributes["READY"]), ("a2V5", "YES"));
    })
    .await;
}

#[tokio::test]
async fn an_action_that_is_withdrawn_while_it_waits_its_turn_is_never_sent() {
    with_service(10, async |emulator, provider| {
        emulator.start_fault(Fault::ActionUnanswered, FaultScope::default()).unwrap();
        let executor = Executor::new(provider);
        let power_off = |vm| Action::PowerOff { vm: VmId(vm) };
        (2..12).for_each(|vm| {
            executor.start(&Step::new(power_off(vm), ""), Request::PowerOff(VmId(vm)), Moment::default())
        });
        until(|| emulator.vms().iter().filter(|vm| vm.state == VmState::PoweredOff).count() == 8).await;

        // The first has been sent, so only the other can still be held back.
        executor.review(&[power_off(2), power_off(10)]);
        emulator.end_fault(Fault::ActionUnanswered);
        until(|| executor.under_way().is_empty()).await;
        let not_done = executor.take_results().into_iter().filter(|result| result.outcome != Outcome::Done);
        assert_eq!(Vec::from_iter(not_done.map(|it| (it.action, it.outcome.name()))), [(power_off(10), "skipped")]);
        assert_eq!(emulator.vm(VmId(10)).unwrap().state, VmState::Running);
        assert_ne!(emulator.vm(VmId(11)).unwrap().state, VmState::Running);
    })
    .await;
}
