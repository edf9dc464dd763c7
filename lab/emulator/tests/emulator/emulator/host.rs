//! What the host is told, and what its answers lead to.

use std::net::Ipv4Addr;
use std::time::Duration;

use oneburst_emulator::{Emulator, HostCommand, HostEvent, Refusal, RoleSpec, ServiceSpec, Settings, VmAction};
use oneburst_model::{ServiceId, VmId, VmState};
use oneburst_onegate::{Context, ServiceState};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;

use super::{CONTROLLER, with_workers};
use crate::cloud::{Cloud, cluster};
use crate::recording;

const VM: VmId = VmId(1);

/// A service of one running VM, whose host is the test itself.
fn one_vm() -> (Emulator, UnboundedReceiver<HostCommand>) {
    let (emulator, mut commands) = Emulator::new(Settings::default());
    let spec = ServiceSpec { ready_gate: false, ..ServiceSpec::new("one", vec![RoleSpec::new("worker", 1)]) };
    emulator.instantiate(spec).unwrap();
    assert!(matches!(commands.try_recv(), Ok(HostCommand::Boot(_))));
    emulator.report(VM, HostEvent::Running);
    (emulator, commands)
}

fn state(emulator: &Emulator) -> VmState {
    emulator.vm(VM).unwrap().state
}

#[tokio::test(start_paused = true)]
async fn a_vm_gets_the_context_that_opennebula_wrote() {
    let real = Context::load(&recording::folder()).unwrap();
    let mut spec = ServiceSpec::new("one", vec![RoleSpec::new("worker", 1)]);
    let inputs =
        "DIRECT DOLLAR EMPTY FROM_PARENT LDAP_BASE MULTI MY_ROLE MY_SERVICE PARENT_KEY REPORT_READY SECRET TRICKY";
    spec.inputs = inputs.split(' ').map(|key| (key.into(), real.get(key).unwrap_or_default().into())).collect();
    let address = Ipv4Addr::new(192, 0, 2, 38);
    let settings = Settings {
        first_service_id: ServiceId(17),
        first_vm_id: VmId(36),
        leases: address..=address,
        ..Settings::default()
    };

    let vm = Cloud::running(settings, spec).await.booted(VmId(36));

    assert_eq!(vm.context.render(), std::fs::read_to_string(recording::folder().join("context.sh")).unwrap());
    let printed = format!("{vm:?}");
    assert!(!printed.contains("s3cret") && !printed.contains(&vm.token.unwrap()), "{printed}");
}

#[tokio::test(start_paused = true)]
async fn an_edited_role_changes_later_vms_only() {
    let cloud = with_workers(1).await;
    let edit = |role: &mut RoleSpec| {
        role.size.gpus = 2;
        role.name_template = "$SERVICE_NAME-w$VM_NUMBER".into();
        role.context.insert("TOKEN".into(), "NO".into());
    };
    cloud.emulator.edit_role(cloud.service, "worker", edit).unwrap();
    cloud.emulator.scale(cloud.service, "worker", 2).await.unwrap();
    cloud.bring_up().await;

    let (old, new) = (cloud.booted(VmId(2)), cloud.booted(VmId(3)));
    assert_eq!((old.size.gpus, old.context.get("SET_HOSTNAME")), (0, Some("worker_0_(service_1)")));
    assert_eq!((new.size.gpus, new.context.get("SET_HOSTNAME")), (2, Some("one-w1")));
    assert_eq!((new.context.get("ONEGATE_ENDPOINT"), new.token.as_deref()), (None, None));
}

#[tokio::test(start_paused = true)]
async fn a_dead_vms_address_is_reused_once_its_guest_is_gone() {
    let (emulator, mut commands) = one_vm();
    let address_of_another =
        || emulator.vm(emulator.instantiate_vm("next", &RoleSpec::new("", 1)).unwrap()).unwrap().address;
    let address = emulator.vm(VM).unwrap().address;

    emulator.vanish(VM).unwrap();
    assert!(matches!(commands.try_recv(), Ok(HostCommand::Destroy(VM))));
    assert_eq!(state(&emulator), VmState::Done);
    assert_ne!(address_of_another(), address);

    emulator.report(VM, HostEvent::Stopped);
    assert_eq!(address_of_another(), address);
}

#[tokio::test(start_paused = true)]
async fn a_reboot_brings_the_new_lease_and_never_leaves_running() {
    let cloud = with_workers(0).await;
    let old = cloud.booted(CONTROLLER).address;
    let new = cloud.emulator.new_lease(CONTROLLER).unwrap();
    cloud.emulator.act(CONTROLLER, VmAction::Reboot).unwrap();
    let mut changes = 0;
    // The guest stops, and then it runs.
    cloud
        .until(|emulator| {
            assert_eq!(emulator.vm(CONTROLLER).unwrap().state, VmState::Running);
            changes += 1;
            changes > 2
        })
        .await;
    assert_eq!(cloud.booted(CONTROLLER).context.get("ETH0_IP"), Some(&*new.to_string()));

    cloud.emulator.scale(cloud.service, "worker", 1).await.unwrap();
    assert_eq!(cloud.emulator.vm(VmId(2)).unwrap().address, old);
}

#[tokio::test(start_paused = true)]
async fn a_terminate_is_refused_during_a_boot_and_only_a_hard_one_cuts_a_shutdown_short() {
    let (emulator, mut commands) = one_vm();
    emulator.report(VM, HostEvent::Stopped);
    assert_eq!(state(&emulator), VmState::PoweredOff);
    emulator.act(VM, VmAction::Resume).unwrap();
    let refusal = emulator.act(VM, VmAction::TerminateHard).unwrap_err();
    assert_eq!(refusal.to_string(), "cannot terminate-hard VM 1 in state BOOT");

    emulator.report(VM, HostEvent::Running);
    emulator.act(VM, VmAction::Terminate).unwrap();
    assert!(matches!(emulator.act(VM, VmAction::Terminate), Err(Refusal::WrongState { .. })));
    emulator.act(VM, VmAction::TerminateHard).unwrap();
    let sent = [(); 3].map(|()| commands.try_recv().unwrap());
    assert!(matches!(sent, [HostCommand::Boot(_), HostCommand::Shutdown(VM), HostCommand::Destroy(VM)]), "{sent:?}");
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_that_never_ends_is_given_up_after_five_minutes() {
    let (emulator, _commands) = one_vm();
    let asked = Instant::now();
    emulator.act(VM, VmAction::Terminate).unwrap();
    emulator.wait_until(|emulator| state(emulator) != VmState::ShuttingDown).await;
    assert_eq!((state(&emulator), asked.elapsed()), (VmState::Running, Duration::from_secs(300)));
}

#[tokio::test(start_paused = true)]
async fn a_terminate_that_fails_on_a_lost_host_shows_the_vm_as_running_for_a_while() {
    let (emulator, _commands) = one_vm();
    let states = |emulator: &Emulator| (state(emulator), emulator.service(ServiceId(1)).unwrap().state);
    emulator.report(VM, HostEvent::Lost);
    assert_eq!(states(&emulator), (VmState::Lost, ServiceState::Warning));

    emulator.act(VM, VmAction::TerminateHard).unwrap();
    emulator.report(VM, HostEvent::Lost);
    assert_eq!(states(&emulator), (VmState::Running, ServiceState::Running));

    emulator.wait_until(|emulator| state(emulator) != VmState::Running).await;
    assert_eq!(states(&emulator), (VmState::Lost, ServiceState::Warning));
}

#[tokio::test(start_paused = true)]
async fn the_host_is_let_go_when_the_last_handle_is_dropped() {
    let (emulator, mut commands) = Emulator::new(Settings::default());
    emulator.instantiate(cluster(0)).unwrap();
    assert!(commands.recv().await.is_some());
    drop(emulator);
    assert!(commands.recv().await.is_none());
}
