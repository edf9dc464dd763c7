//! Finding a cluster's VMs and its register after renames, those of a release that did not mark them included.

use oneburst_emulator::{Account, Emulator, FrontEnd, Inventory, Settings};
use oneburst_model::encoding::encode;
use oneburst_model::{PoolName, ServiceId, VmId};
use oneburst_opennebula::Cloud;
use oneburst_opennebula::direct::{Deployment, MADE_AS, Register, Roster, names};
use tokio::net::TcpListener;

const CLUSTER: ServiceId = ServiceId(123_456_789);

async fn cloud_of(emulator: &Emulator) -> Cloud {
    let front_end = FrontEnd::new(emulator.clone(), Inventory::new(Account::new(0, "oneadmin", "secret")));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}/RPC2", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, front_end.rpc_router()).into_future());
    Cloud::with_login(&endpoint, "oneadmin", "secret", None).unwrap()
}

fn deployment() -> Deployment {
    let vms = serde_json::json!({
        "image": "oneburst", "disk_mib": 1, "worker_memory_mib": 1, "cpu_model": "", "gpu": {}, "uefi": [],
    });
    let deployment = serde_json::json!({ "cluster": CLUSTER, "name": "one", "home": "home", "clouds": {}, "vms": vms });
    serde_json::from_value(deployment).unwrap()
}

#[tokio::test]
async fn renamed_vms_are_found_by_their_contexts_and_an_older_worker_by_the_ledger_until_it_is_marked() {
    let (emulator, _hosts) = Emulator::new(Settings::default());
    let cloud = cloud_of(&emulator).await;
    let pool: PoolName = "gpu".parse().unwrap();
    let worker = |number| names::worker(CLUSTER, &pool, VmId(number));
    let make = async |name: &str, variable: &str, value: &str| {
        let template = format!("NAME = \"{name}\"\nCPU = 1\nMEMORY = 64\nCONTEXT = [{variable} = \"{value}\"]\n");
        cloud.allocate_vm(template).await.unwrap()
    };
    make("head", Deployment::VARIABLE, &encode(&deployment())).await;
    make(&worker(9), MADE_AS, &worker(1)).await;
    make(&worker(2), "CHANNEL_VM", "2").await;
    let older = make("renamed", "CHANNEL_VM", "3").await;
    make("of-another-cluster", "CHANNEL_VM", "3").await;
    make(&worker(4), MADE_AS, &names::worker(ServiceId(987_654_321), &pool, VmId(4))).await;

    let roster = Roster::default();
    let in_the_ledger = |number, id| (number == VmId(3) && id == older).then(|| pool.clone());
    let members = roster.members(&cloud, CLUSTER, in_the_ledger).await.unwrap();
    let expected = [names::controller(CLUSTER), worker(1), worker(2), worker(3)];
    assert_eq!(members.iter().map(|member| member.vm.name.clone()).collect::<Vec<_>>(), expected);

    for member in members.iter().filter(|member| !member.is_marked) {
        roster.mark(&cloud, &member.vm).await.unwrap();
        emulator.rename(member.vm.id, "renamed again").unwrap();
    }
    let without_a_ledger = Roster::default().members(&cloud, CLUSTER, |_, _| None).await.unwrap();
    assert_eq!(without_a_ledger.into_iter().map(|member| member.vm.name).collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn a_register_under_another_name_is_found_by_what_it_holds() {
    let (emulator, _hosts) = Emulator::new(Settings::default());
    let cloud = cloud_of(&emulator).await;
    let renamed = Register::create(&cloud, "something else", deployment()).await.unwrap();
    let found = Register::find(&cloud, 0, "one").await.unwrap();
    assert_eq!(found.map(|register| register.template), Some(renamed.template));
    assert!(Register::find(&cloud, 0, "two").await.unwrap().is_none());
}
