//! Properties that hold for any input. The seed is fixed, so a failure repeats.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_emulator::{Fault, FaultScope, HostEvent, Settings, VmAction};
use oneburst_model::{VmId, VmState};
use oneburst_onegate::{Context, ServiceState, Value};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::client::{client, serve};
use crate::cloud::{Cloud, cluster};
use crate::recording;

/// Short text that is dense in what the shell, OneGate and oned treat specially.
const AWKWARD: &str = "[an_A1='\"\\\\$`#,\\[\\]>&%+ \t\né世]{0,12}";

fn runtime(paused: bool) -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().start_paused(paused).build().unwrap()
}

fn value() -> impl Strategy<Value = Value> {
    prop_oneof![
        vec(any::<u8>(), 0..9).prop_map(|bytes| Value::base64(&bytes)),
        vec(any::<u8>(), 0..9).prop_map(|bytes| Value::base64url(&bytes)),
        "[ -~é世]{0,8}".prop_filter_map("refused", |text| Value::plain(&text).ok()),
    ]
}

#[derive(Clone, Debug)]
enum Step {
    Scale(u32),
    Act(u32, VmAction),
    Report(u32, HostEvent),
    Ready(u32),
    Vanish(u32),
    Start(Fault),
    End(Fault),
    Recover,
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    use {HostEvent::*, VmAction::*};
    let vm = || 1..8_u32;
    let fault = || select(&Fault::ALL[..]);
    let actions = &[Terminate, TerminateHard, Poweroff, Reboot, UndeployHard, Suspend, Stop, Resume][..];
    prop_oneof![
        (0..5_u32).prop_map(Step::Scale),
        (vm(), select(actions)).prop_map(|(id, action)| Step::Act(id, action)),
        (vm(), select(&[Running, BootFailed, Stopped, Lost][..])).prop_map(|(id, event)| Step::Report(id, event)),
        vm().prop_map(Step::Ready),
        vm().prop_map(Step::Vanish),
        fault().prop_map(Step::Start),
        fault().prop_map(Step::End),
        Just(Step::Recover),
        (1..40_u64).prop_map(Step::Wait),
    ]
}

/// Refusals are part of the game, so no answer is looked at.
async fn take(cloud: &Cloud, step: Step) {
    let emulator = &cloud.emulator;
    match step {
        Step::Scale(cardinality) => _ = emulator.scale(cloud.service, "worker", cardinality).await,
        Step::Act(id, action) => _ = emulator.act(VmId(id), action),
        Step::Report(id, event) => emulator.report(VmId(id), event),
        Step::Ready(id) => _ = emulator.set_attribute(VmId(id), "READY", "YES"),
        Step::Vanish(id) => _ = emulator.vanish(VmId(id)),
        Step::Start(fault) => _ = emulator.start_fault(fault, FaultScope::default()),
        Step::End(fault) => emulator.end_fault(fault),
        Step::Recover => _ = emulator.recover(cloud.service),
        Step::Wait(seconds) => tokio::time::sleep(Duration::from_secs(seconds)).await,
    }
}

#[test]
fn the_recorded_context_is_read_as_it_was_typed() {
    let context = Context::load(&recording::folder()).unwrap();
    assert_eq!(context.get("TRICKY"), Some(r#"it's "q" [x] a\b `id` =="#));
    assert_eq!(context.get("DOLLAR"), Some("pa$word $NAME"));
    assert_eq!((context.get("MULTI"), context.get("EMPTY")), (Some("line1\nline2"), None));
    assert_eq!(context.ipv4_nics(), [([192, 0, 2, 38].into(), Some([255, 255, 255, 0].into()))]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_context_is_read_as_it_was_written(variables in btree_map("[A-Z_][A-Z0-9_]{0,4}", AWKWARD, 0..6)) {
        let context: Context = variables.into_iter().collect();
        prop_assert_eq!(Context::parse(&context.render()).unwrap(), context);
    }

    #[test]
    fn any_text_is_a_context_or_an_error_that_quotes_none_of_it(lines in vec(AWKWARD, 0..4)) {
        let text: String = lines.iter().map(|line| format!("K=s3cret{line}\n")).collect();
        match Context::parse(&text) {
            Ok(context) => prop_assert_eq!(Context::parse(&context.render()).unwrap(), context),
            Err(error) => prop_assert!(!error.to_string().contains("s3cret")),
        }
    }

    #[test]
    fn every_value_that_can_be_made_is_read_back_intact(values in btree_map("K[A-Z0-9_]{0,2}", value(), 1..6)) {
        let stored = runtime(false).block_on(async {
            let cloud = Cloud::empty(Settings::default(), Duration::ZERO);
            cloud.emulator.instantiate(cluster(0)).unwrap();
            cloud.until_vm(VmId(1), VmState::Running).await;
            let client = client(serve(cloud.emulator.gate_router()).await, &cloud.booted(VmId(1)).token.unwrap());
            let attributes: Vec<_> = values.iter().map(|(key, value)| (key.as_str(), value.clone())).collect();
            client.publish(VmId(1), &attributes).await.unwrap();
            client.vm(VmId(1)).await.unwrap().attributes
        });
        let stored: BTreeMap<_, _> =
            stored.iter().filter(|(key, _)| key.starts_with('K')).map(|(key, text)| (key, &**text)).collect();
        prop_assert_eq!(stored, values.iter().map(|(key, value)| (key, value.as_str())).collect());
    }

    #[test]
    fn any_write_is_stored_or_changes_nothing(text in AWKWARD) {
        runtime(true).block_on(async {
            let cloud = Cloud::running(Settings::default(), cluster(0)).await;
            let before = cloud.ask(VmId(1), "GET /vm", "").await;
            let (status, _) = cloud.ask(VmId(1), "PUT /vm", &format!("K={text}")).await;
            let after = cloud.ask(VmId(1), "GET /vm", "").await;
            assert_eq!(status, if after == before { 500 } else { 200 });
            assert_eq!(cloud.emulator.journal().total, 3, "a request that panics is not journalled");
        });
    }

    #[test]
    fn whatever_happens_no_address_is_shared_and_a_running_service_adds_up(steps in vec(step(), 0..40)) {
        runtime(true).block_on(async {
            let cloud = Cloud::running(Settings::default(), cluster(2)).await;
            for step in steps {
                take(&cloud, step).await;
                let service = cloud.emulator.service(cloud.service).unwrap();
                let mut addresses = BTreeMap::new();
                for vm in cloud.emulator.vms().into_iter().filter(|vm| vm.state != VmState::Done) {
                    assert_eq!(addresses.insert(vm.address, vm.id), None);
                }
                if service.state == ServiceState::Running {
                    let adds_up = service.roles.iter().all(|role| role.nodes.len() == role.cardinality as usize);
                    assert!(adds_up, "{service:?}");
                }
            }
        });
    }
}
