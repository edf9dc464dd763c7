//! `deploy` against the emulator.

use std::sync::atomic::Ordering;

use oneburst_emulator::{Fault, Image, Network, Size, VmAction};
use oneburst_model::{ServiceId, VmId, VmState};
use oneburst_onegate::ServiceState;
use serde_json::json;

use crate::rig::{KEY, Rig, administrator, alice};

const TWO_WORKERS: &str = "[pools.worker]\nmin = 2\nmax = 8\ncpus = 4\nmemory = '8GiB'\n";
const H100: &str = "NAME=h100\nCPU=8\nVCPU=8\nMEMORY=9000\nPCI=[DEVICE=2330]\nCONTEXT=[START_SCRIPT=true]\n";

#[tokio::test]
async fn a_cluster_starts_as_its_file_says_and_the_ssh_line_is_all_that_is_printed() {
    let rig = Rig::new(TWO_WORKERS).await;
    let run = rig.run("deploy --controller-memory 6GiB").await.ok();

    let (controller, worker) = (rig.guest("controller"), rig.guest("worker"));
    assert_eq!(run.output, format!("ssh root@{}\n", controller.address));
    assert_eq!(rig.live_vms(), 3);
    assert_eq!(controller.size, Size { cpus: 2, memory_mib: 6144, gpus: 0 });
    assert_eq!(worker.size, Size { cpus: 4, memory_mib: 8192, gpus: 0 });
    for vm in [&controller, &worker] {
        assert!(vm.token.is_some());
        assert_eq!(vm.context.get("ONEBURST_ROLE"), Some(vm.role.as_str()));
        assert_eq!(vm.context.get("ROLE_NAME"), None);
        assert_eq!(vm.context.get("SET_HOSTNAME"), Some(vm.name.as_str()));
        assert_eq!(vm.context.get("SSH_PUBLIC_KEY"), alice().ssh_key.as_deref());
        assert_eq!(vm.context.get("REPORT_READY"), None);
    }
    assert_eq!(worker.context.get("ONEBURST_CLUSTER_FILE"), None);
    assert_eq!(rig.controller_config().pool("worker").unwrap().max, Some(8));
    assert_eq!(rig.front_end.template_names(), ["oneburst-one (deployed)"]);
}

#[tokio::test]
async fn the_user_is_told_that_an_empty_pool_takes_no_jobs_at_first() {
    for (file, told) in [("pools.worker.max = 2", true), (TWO_WORKERS, false)] {
        assert_eq!(Rig::new(file).await.run("deploy").await.ok().messages.contains("`oneburst status`"), told);
    }
}

#[tokio::test]
async fn a_second_deploy_makes_nothing_and_notices_a_changed_file() {
    let rig = Rig::new(TWO_WORKERS).await;
    let mut first = rig.run("deploy --json").await.json();
    assert_eq!((&first["created"], &first["differs"]), (&json!(true), &json!(false)));

    rig.write("cluster.toml", &format!("# Only a comment.\n{TWO_WORKERS}"));
    first["created"] = json!(false);
    assert_eq!(rig.run("deploy --json").await.json(), first);

    for changed in [TWO_WORKERS.replace("max = 8", "max = 9"), format!("inputs.A = 'b'\n{TWO_WORKERS}"), String::new()]
    {
        rig.write("cluster.toml", &changed);
        assert_eq!(rig.run("deploy --dry-run --json").await.json()["differs"], true, "{changed}");
        rig.run("deploy").await.fails_with(&["change"]);
    }
    assert_eq!((rig.emulator.services().len(), rig.emulator.vms().len()), (1, 3));
}

#[tokio::test]
async fn two_deploys_at_the_same_moment_leave_one_cluster() {
    let rig = Rig::new(TWO_WORKERS).await;
    let (one, other) = tokio::join!(rig.run("deploy --json"), rig.run("deploy --json"));
    assert_eq!(one.json()["ssh"], other.json()["ssh"]);
    rig.until(|cloud| cloud.services().iter().filter(|service| service.state != ServiceState::Done).count() == 1).await;
    assert_eq!(rig.live_vms(), 3);
}

#[tokio::test]
async fn a_dry_run_makes_nothing_and_shows_no_password() {
    let rig = Rig::new(&format!("inputs.ONEAPP_LDAP_ADMIN_PASSWORD = 'hunter2'\n{TWO_WORKERS}")).await;
    let text = rig.run("deploy --dry-run").await.ok().all();
    assert!(
        text.contains("2 to 8") && text.contains("ONEAPP_LDAP_ADMIN_PASSWORD") && !text.contains("hunter2"),
        "{text}"
    );
    let plan = rig.run("deploy --dry-run --json").await.json();
    assert_eq!((&plan["roles"][1]["max"], &plan["inputs"]), (&json!(8), &json!(["ONEAPP_LDAP_ADMIN_PASSWORD"])));
    assert!(!plan.to_string().contains("hunter2"));
    rig.assert_untouched();
}

#[tokio::test]
async fn any_password_reaches_the_controller_as_typed_and_is_never_printed() {
    let passwords =
        ["007", "it's \"q\" [x] a\\b `id`", "pa$word $NAME", "a${x.y}b", "end\\", "a|b\nc", "]]>", " é<&> "];
    for (version, password) in ["7.4.0", "6.10.5"].into_iter().flat_map(|it| passwords.map(|password| (it, password))) {
        let file = format!("inputs.ONEAPP_LDAP_BIND_PASSWORD = {}\n{TWO_WORKERS}", json!(password));
        let rig = Rig::with(&file, |cloud| cloud.version = version.into()).await;
        assert!(!rig.run("deploy").await.ok().all().contains(password));
        assert_eq!(rig.controller_config().inputs["ONEAPP_LDAP_BIND_PASSWORD"], password, "on {version}");
    }
}

#[tokio::test]
async fn an_input_that_oneflow_would_spoil_or_mistake_is_refused() {
    for (input, words) in [("START_SCRIPT = 'echo ${HOME}'", "would change"), ("MEMORY = 1", "would overwrite")] {
        let rig = Rig::new(&format!("inputs.{input}")).await;
        rig.run("deploy").await.fails_with(&["the input", words]);
        rig.assert_untouched();
    }
}

#[tokio::test]
async fn an_ambiguous_network_is_answered_with_the_choices() {
    let rig = Rig::with("", |cloud| cloud.networks.push(Network { id: 7, name: "R&D net".into() })).await;
    rig.run("deploy").await.fails_with(&["2 virtual networks", "--network", "0  private", "7  R&D net"]);
    rig.run("deploy --network public").await.fails_with(&["no virtual network called \"public\"", "7  R&D net"]);
    rig.assert_untouched();
    assert_eq!(rig.run("deploy --dry-run --json --network 'R&D net'").await.json()["network"]["id"], 7);
    rig.run("deploy --network 7").await.ok();
}

#[tokio::test]
async fn the_image_is_the_users_own_first_and_must_be_fit_to_share() {
    let images = [
        Image { size_mib: 30_000, ..Image::new(1, "oneburst", alice().id) },
        Image { persistent: true, ..Image::new(2, "kept", 0) },
        Image { state: 5, ..Image::new(3, "broken", 0) },
    ];
    let rig = Rig::with("", |cloud| cloud.images.extend(images)).await;
    rig.run("deploy --image other").await.fails_with(&["no image called \"other\"", "oneburst image build"]);
    rig.run("deploy --image kept").await.fails_with(&["oneimage nonpersistent 2"]);
    rig.run("deploy --image 3").await.fails_with(&["oneimage show 3"]);
    let plan = rig.run("deploy --dry-run --json").await.json();
    assert_eq!((&plan["image"]["id"], &plan["disk_mib"]), (&json!(1), &json!(30_000)));
    rig.run("deploy").await.ok();
}

#[tokio::test]
async fn a_cluster_that_nobody_could_log_in_to_is_not_started() {
    let rig = Rig::with("", |cloud| cloud.accounts[1].ssh_key = None).await;
    rig.run("deploy").await.fails_with(&["--ssh-key"]);
    rig.write("key.pub", &format!("{KEY} $USER\n"));
    rig.run("deploy --ssh-key @/key.pub").await.ok();
    assert_eq!(rig.guest("controller").context.get("SSH_PUBLIC_KEY"), Some(KEY));
}

#[tokio::test]
async fn oneflow_notices_a_worker_that_ends() {
    let rig = Rig::new(TWO_WORKERS).await;
    rig.run("deploy").await.ok();
    rig.emulator.vanish(rig.guest("worker").id).unwrap();
    assert_eq!(rig.emulator.service(ServiceId(1)).unwrap().role("worker").unwrap().cardinality, 1);
}

#[tokio::test]
async fn an_ordinary_user_gets_gpus_by_asking_or_from_a_template_that_has_them() {
    let rig = Rig::new("[pools.gpu]\nmax = 2\ngpus = 2").await;
    rig.run("deploy").await.ok();
    rig.emulator.scale(ServiceId(1), "gpu", 1).await.unwrap();
    rig.until(|cloud| cloud.vms().last().unwrap().state == VmState::Running).await;
    assert_eq!(rig.guest("gpu").size.gpus, 2);
    assert_eq!(rig.front_end.template_names().len(), 1);

    rig.front_end.create_vm_template(&administrator(), H100).unwrap();
    rig.write("cluster.toml", "name = 'two'\n[pools.gpu]\nmin = 1\ngpus = 1\nmemory = '16GiB'\ntemplate = 'h100'");
    assert_eq!(rig.run("deploy --json").await.json()["service"], 2);
    let worker = rig.guest("gpu");
    assert_eq!(worker.size, Size { cpus: 8, memory_mib: 16_384, gpus: 1 });
    assert_eq!((worker.context.get("START_SCRIPT"), worker.token.is_some()), (Some("true"), true));
}

#[tokio::test]
async fn on_6_10_an_existing_template_must_bring_its_own_token_and_before_it_nothing_works() {
    let rig = Rig::with("pools.gpu.template = 'h100'", |cloud| cloud.version = "6.10.5".into()).await;
    rig.front_end.create_vm_template(&administrator(), H100).unwrap();
    rig.run("deploy").await.fails_with(&["pool gpu", "TOKEN"]);
    Rig::with("", |cloud| cloud.version = "6.8.3".into()).await.run("deploy").await.fails_with(&["6.8.3", "6.10"]);
}

#[tokio::test]
async fn a_failure_gives_oneflows_own_reason_each_time() {
    let rig = Rig::new(TWO_WORKERS).await;
    rig.fault(Fault::NoLease, 2);
    for _ in 0..2 {
        rig.run("deploy").await.fails_with(&[
            "FAILED_DEPLOYING",
            "Role worker",
            "Cannot get IP/MAC lease",
            "recover 1",
        ]);
    }
    assert_eq!(rig.emulator.services().len(), 1);
}

#[tokio::test]
async fn a_vm_that_fails_to_boot_gives_the_hypervisors_reason() {
    let rig = Rig::new(TWO_WORKERS).await;
    rig.fault(Fault::BootFailure, 0);
    rig.run("deploy").await.fails_with(&["FAILED_DEPLOYING", "VM 1", "could not start the VM"]);
}

#[tokio::test]
async fn a_wait_that_runs_out_says_what_is_missing_and_the_next_deploy_takes_it_up() {
    let rig = Rig::new(TWO_WORKERS).await;
    rig.fault(Fault::NoCapacity, 0);
    rig.guests_report.store(false, Ordering::Relaxed);
    rig.run("deploy --timeout 0s").await.fails_with(&["not ready", "pending: no CPU capacity on host 0"]);

    rig.emulator.end_fault(Fault::NoCapacity);
    rig.until(|cloud| cloud.vms()[0].state == VmState::Running).await;
    rig.run("deploy --timeout 0s").await.fails_with(&["not READY yet", "cannot reach OneGate"]);

    rig.guests_report.store(true, Ordering::Relaxed);
    rig.emulator.set_attribute(VmId(1), "READY", "YES").unwrap();
    assert_eq!(rig.run("deploy --json").await.json()["created"], false);
}

#[tokio::test]
async fn a_cluster_whose_controller_is_off_is_not_called_ready() {
    let rig = Rig::new("").await;
    rig.run("deploy").await.ok();
    rig.emulator.act(VmId(1), VmAction::Poweroff).unwrap();
    rig.until(|cloud| cloud.vms()[0].state == VmState::PoweredOff).await;
    rig.run("deploy").await.fails_with(&["no running controller", "powered off"]);
}

#[tokio::test]
async fn wrong_credentials_and_wrong_addresses_name_the_variable_to_check() {
    let mut rig = Rig::new("").await;
    for (credentials, words) in [("alice:hunter2", "does not accept"), ("hunter2", "USER:PASSWORD")] {
        rig.write("one_auth", credentials);
        let run = rig.run("deploy").await;
        run.fails_with(&["ONE_AUTH", words]);
        assert!(!run.all().contains("hunter2"));
    }
    rig.log_in(&alice());
    rig.fault(Fault::FlowDown, 0);
    rig.run("deploy").await.fails_with(&["cannot reach OneFlow", "ONEFLOW_URL", "opennebula-flow"]);
    rig.oneflow = rig.oned.clone();
    rig.run("deploy").await.fails_with(&["does not speak as OneFlow", "ONEFLOW_URL"]);
    rig.oned += "/elsewhere";
    rig.run("deploy").await.fails_with(&["does not speak as oned", "ONE_XMLRPC"]);
    rig.assert_untouched();
}
