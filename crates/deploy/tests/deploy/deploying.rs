//! `deploy` against the emulator.

use std::sync::atomic::Ordering;

use oneburst_emulator::{Fault, Image, Network, Size, VmAction};
use oneburst_model::{ServiceId, VmId, VmState};
use oneburst_onegate::ServiceState;
use serde_json::json;

use crate::site::{KEY, Site, administrator, alice};

const TWO_WORKERS: &str = "[pools.worker]\nmin = 2\nmax = 8\ncpus = 4\nmemory = '8GiB'\n";
const H100: &str = "NAME=h100\nCPU=8\nVCPU=8\nMEMORY=9000\nPCI=[DEVICE=2330]\nCONTEXT=[START_SCRIPT=true]\n";

#[tokio::test]
async fn a_cluster_starts_as_its_file_says_and_the_ssh_line_is_all_that_is_printed() {
    let site = Site::new(TWO_WORKERS).await;
    let run = site.run("deploy --controller-memory 6GiB").await.ok();

    let (controller, worker) = (site.guest("controller"), site.guest("worker"));
    assert_eq!(run.output, format!("ssh root@{}\n", controller.address));
    assert_eq!(site.live_vms(), 3);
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
    assert_eq!(site.controller_config().pool("worker").unwrap().max, Some(8));
    assert_eq!(site.front_end.template_names(), ["oneburst-one (deployed)"]);
}

#[tokio::test]
async fn the_user_is_told_that_an_empty_pool_takes_no_jobs_at_first() {
    for (file, told) in [("pools.worker.max = 2", true), (TWO_WORKERS, false)] {
        assert_eq!(Site::new(file).await.run("deploy").await.ok().messages.contains("`oneburst status`"), told);
    }
}

#[tokio::test]
async fn a_second_deploy_makes_nothing_and_notices_a_changed_file() {
    let site = Site::new(TWO_WORKERS).await;
    let mut first = site.run("deploy --json").await.json();
    assert_eq!((&first["created"], &first["differs"]), (&json!(true), &json!(false)));

    site.write("cluster.toml", &format!("# Only a comment.\n{TWO_WORKERS}"));
    first["created"] = json!(false);
    assert_eq!(site.run("deploy --json").await.json(), first);

    for changed in [TWO_WORKERS.replace("max = 8", "max = 9"), format!("inputs.A = 'b'\n{TWO_WORKERS}"), String::new()]
    {
        site.write("cluster.toml", &changed);
        assert!(site.run("deploy").await.ok().messages.contains("oneburst config apply"), "{changed}");
    }
    assert_eq!((site.emulator.services().len(), site.emulator.vms().len()), (1, 3));
}

#[tokio::test]
async fn two_deploys_at_the_same_moment_leave_one_cluster() {
    let site = Site::new(TWO_WORKERS).await;
    let (one, other) = tokio::join!(site.run("deploy --json"), site.run("deploy --json"));
    assert_eq!(one.json()["ssh"], other.json()["ssh"]);
    site.until(|cloud| cloud.services().iter().filter(|service| service.state != ServiceState::Done).count() == 1)
        .await;
    assert_eq!(site.live_vms(), 3);
}

#[tokio::test]
async fn a_dry_run_makes_nothing_and_shows_no_password() {
    let site = Site::new(&format!("inputs.ONEAPP_LDAP_ADMIN_PASSWORD = 'hunter2'\n{TWO_WORKERS}")).await;
    let text = site.run("deploy --dry-run").await.ok().all();
    assert!(
        text.contains("2 to 8") && text.contains("ONEAPP_LDAP_ADMIN_PASSWORD") && !text.contains("hunter2"),
        "{text}"
    );
    let plan = site.run("deploy --dry-run --json").await.json();
    assert_eq!((&plan["roles"][1]["max"], &plan["inputs"]), (&json!(8), &json!(["ONEAPP_LDAP_ADMIN_PASSWORD"])));
    assert!(!plan.to_string().contains("hunter2"));
    site.assert_untouched();
}

#[tokio::test]
async fn any_password_reaches_the_controller_as_typed_and_is_never_printed() {
    let passwords =
        ["007", "it's \"q\" [x] a\\b `id`", "pa$word $NAME", "a${x.y}b", "end\\", "a|b\nc", "]]>", " é<&> "];
    for (version, password) in ["7.4.0", "6.10.5"].into_iter().flat_map(|it| passwords.map(|password| (it, password))) {
        let file = format!("inputs.ONEAPP_LDAP_BIND_PASSWORD = {}\n{TWO_WORKERS}", json!(password));
        let site = Site::with(&file, |cloud| cloud.version = version.into()).await;
        assert!(!site.run("deploy").await.ok().all().contains(password));
        assert_eq!(site.controller_config().inputs["ONEAPP_LDAP_BIND_PASSWORD"], password, "on {version}");
    }
}

#[tokio::test]
async fn an_input_that_oneflow_would_spoil_or_mistake_is_refused() {
    for (input, words) in [("START_SCRIPT = 'echo ${HOME}'", "would change"), ("MEMORY = 1", "would overwrite")] {
        let site = Site::new(&format!("inputs.{input}")).await;
        site.run("deploy").await.fails_with(&["the input", words]);
        site.assert_untouched();
    }
}

#[tokio::test]
async fn an_ambiguous_network_is_answered_with_the_choices() {
    let site = Site::with("", |cloud| cloud.networks.push(Network { id: 7, name: "R&D net".into() })).await;
    site.run("deploy").await.fails_with(&["2 virtual networks", "--network", "0  private", "7  R&D net"]);
    site.run("deploy --network public").await.fails_with(&["no virtual network called \"public\"", "7  R&D net"]);
    site.assert_untouched();
    assert_eq!(site.run("deploy --dry-run --json --network 'R&D net'").await.json()["network"]["id"], 7);
    site.run("deploy --network 7").await.ok();
}

#[tokio::test]
async fn the_image_is_the_users_own_first_and_must_be_fit_to_share() {
    let images = [
        Image { size_mib: 30_000, ..Image::new(1, "oneburst", alice().id) },
        Image { persistent: true, ..Image::new(2, "kept", 0) },
        Image { state: 5, ..Image::new(3, "broken", 0) },
    ];
    let site = Site::with("", |cloud| cloud.images.extend(images)).await;
    site.run("deploy --image other").await.fails_with(&["no image called \"other\"", "oneimage create"]);
    site.run("deploy --image kept").await.fails_with(&["oneimage nonpersistent 2"]);
    site.run("deploy --image 3").await.fails_with(&["oneimage show 3"]);
    let plan = site.run("deploy --dry-run --json").await.json();
    assert_eq!((&plan["image"]["id"], &plan["disk_mib"]), (&json!(1), &json!(30_000)));
    site.run("deploy").await.ok();
}

#[tokio::test]
async fn a_cluster_that_nobody_could_log_in_to_is_not_started() {
    let site = Site::with("", |cloud| cloud.accounts[1].ssh_key = None).await;
    site.run("deploy").await.fails_with(&["--ssh-key"]);
    site.write("key.pub", &format!("{KEY} $USER\n"));
    site.run("deploy --ssh-key @/key.pub").await.ok();
    assert_eq!(site.guest("controller").context.get("SSH_PUBLIC_KEY"), Some(KEY));
}

#[tokio::test]
async fn oneflow_notices_a_worker_that_ends() {
    let site = Site::new(TWO_WORKERS).await;
    site.run("deploy").await.ok();
    site.emulator.vanish(site.guest("worker").id).unwrap();
    assert_eq!(site.emulator.service(ServiceId(1)).unwrap().role("worker").unwrap().cardinality, 1);
}

#[tokio::test]
async fn an_ordinary_user_gets_gpus_by_asking_or_from_a_template_that_has_them() {
    let site = Site::new("[pools.gpu]\nmax = 2\ngpus = 2").await;
    site.run("deploy").await.ok();
    site.emulator.scale(ServiceId(1), "gpu", 1).await.unwrap();
    site.until(|cloud| cloud.vms().last().unwrap().state == VmState::Running).await;
    assert_eq!(site.guest("gpu").size.gpus, 2);
    assert_eq!(site.front_end.template_names().len(), 1);

    site.front_end.create_vm_template(&administrator(), H100).unwrap();
    site.write("cluster.toml", "name = 'two'\n[pools.gpu]\nmin = 1\ngpus = 1\nmemory = '16GiB'\ntemplate = 'h100'");
    assert_eq!(site.run("deploy --json").await.json()["service"], 2);
    let worker = site.guest("gpu");
    assert_eq!(worker.size, Size { cpus: 8, memory_mib: 16_384, gpus: 1 });
    assert_eq!((worker.context.get("START_SCRIPT"), worker.token.is_some()), (Some("true"), true));
}

#[tokio::test]
async fn on_6_10_an_existing_template_must_bring_its_own_token_and_before_it_nothing_works() {
    let site = Site::with("pools.gpu.template = 'h100'", |cloud| cloud.version = "6.10.5".into()).await;
    site.front_end.create_vm_template(&administrator(), H100).unwrap();
    site.run("deploy").await.fails_with(&["pool gpu", "TOKEN"]);
    Site::with("", |cloud| cloud.version = "6.8.3".into()).await.run("deploy").await.fails_with(&["6.8.3", "6.10"]);
}

#[tokio::test]
async fn a_failure_gives_oneflows_own_reason_each_time() {
    let site = Site::new(TWO_WORKERS).await;
    site.fault(Fault::NoLease, 2);
    for _ in 0..2 {
        site.run("deploy").await.fails_with(&[
            "FAILED_DEPLOYING",
            "Role worker",
            "Cannot get IP/MAC lease",
            "recover 1",
        ]);
    }
    assert_eq!(site.emulator.services().len(), 1);
}

#[tokio::test]
async fn a_vm_that_fails_to_boot_gives_the_hypervisors_reason() {
    let site = Site::new(TWO_WORKERS).await;
    site.fault(Fault::BootFailure, 0);
    site.run("deploy").await.fails_with(&["FAILED_DEPLOYING", "VM 1", "could not start the VM"]);
}

#[tokio::test]
async fn a_wait_that_runs_out_says_what_is_missing_and_the_next_deploy_takes_it_up() {
    let site = Site::new(TWO_WORKERS).await;
    site.fault(Fault::NoCapacity, 0);
    site.guests_report.store(false, Ordering::Relaxed);
    site.run("deploy --timeout 0s").await.fails_with(&["not ready", "pending: no CPU capacity on host 0"]);

    site.emulator.end_fault(Fault::NoCapacity);
    site.until(|cloud| cloud.vms()[0].state == VmState::Running).await;
    site.run("deploy --timeout 0s").await.fails_with(&["not READY yet", "cannot reach OneGate"]);

    site.guests_report.store(true, Ordering::Relaxed);
    site.emulator.set_attribute(VmId(1), "READY", "YES").unwrap();
    assert_eq!(site.run("deploy --json").await.json()["created"], false);
}

#[tokio::test]
async fn a_cluster_whose_controller_is_off_is_not_called_ready() {
    let site = Site::new("").await;
    site.run("deploy").await.ok();
    site.emulator.act(VmId(1), VmAction::Poweroff).unwrap();
    site.until(|cloud| cloud.vms()[0].state == VmState::PoweredOff).await;
    site.run("deploy").await.fails_with(&["no running controller", "powered off"]);
}

#[tokio::test]
async fn wrong_credentials_and_wrong_addresses_name_the_variable_to_check() {
    let mut site = Site::new("").await;
    for (credentials, words) in [("alice:hunter2", "does not accept"), ("hunter2", "USER:PASSWORD")] {
        site.write("one_auth", credentials);
        let run = site.run("deploy").await;
        run.fails_with(&["ONE_AUTH", words]);
        assert!(!run.all().contains("hunter2"));
    }
    site.log_in(&alice());
    site.fault(Fault::FlowDown, 0);
    site.run("deploy").await.fails_with(&["cannot reach OneFlow", "ONEFLOW_URL", "opennebula-flow"]);
    site.oneflow = site.oned.clone();
    site.run("deploy").await.fails_with(&["does not speak as OneFlow", "ONEFLOW_URL"]);
    site.oned += "/elsewhere";
    site.run("deploy").await.fails_with(&["does not speak as oned", "ONE_XMLRPC"]);
    site.assert_untouched();
}
