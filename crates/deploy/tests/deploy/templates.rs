//! `template`, and the ready-made files in `templates/`.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use clap::CommandFactory;
use oneburst_emulator::Size;
use oneburst_onegate::ServiceState;
use oneburst_opennebula::Cloud;
use serde_json::{Value as Json, json};

use crate::rig::{Cli, Rig, administrator, alice};

async fn written(rig: &Rig, options: &str) -> Json {
    rig.run(&format!("template --output @ {options}")).await.ok();
    serde_json::from_str(&rig.read("cluster.service.json")).unwrap()
}

#[tokio::test]
async fn the_ready_made_templates_are_what_the_command_writes() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../templates");
    let ready_made = |name: String| std::fs::read_to_string(folder.join(name)).unwrap();
    for (version, prefix) in [("7", ""), ("6.10", "6.10/")] {
        for name in ["basic", "elastic", "gpu"] {
            let rig = Rig::new(&ready_made(format!("{name}.toml"))).await;
            rig.write("one_auth", "");
            written(&rig, &format!("--opennebula {version}")).await;
            for ending in ["vm.tmpl", "service.json", "state.image.tmpl", "home.image.tmpl"] {
                assert!(
                    rig.read(&format!("cluster.{ending}")) == ready_made(format!("{prefix}{name}.{ending}")),
                    "run `oneburst template templates/{name}.toml --opennebula {version} --output templates/{prefix}`"
                );
            }
        }
    }
}

#[tokio::test]
async fn both_formats_start_the_same_vms() {
    let file = "inputs.A = 'short'\ninputs.AB = 'long'\n[pools.gpu]\nmin = 1\nmax = 3\ngpus = 2\ncpus = 8";
    for (version, inputs) in [("7", "user_inputs"), ("6.10", "custom_attrs")] {
        let rig = Rig::new(file).await;
        let template = written(&rig, &format!("--opennebula {version} --vm-template 0 --network private")).await;
        let default = |(name, form): (&String, &Json)| (name.clone(), json!(form.as_str().unwrap().rsplit('|').next()));
        let values: Json = template[inputs].as_object().unwrap().iter().map(default).collect();

        let (cloud, owner) = (&rig.front_end, &alice());
        let client = Cloud::with_login(&rig.oned, &owner.name, &owner.password, None).unwrap();
        for disk in ["state", "home"] {
            client.create_image(rig.read(&format!("cluster.{disk}.image.tmpl")), 1).await.unwrap();
        }
        cloud.create_vm_template(owner, &rig.read("cluster.vm.tmpl")).unwrap();
        let template = cloud.create_service_template(owner, template).unwrap();
        let id = cloud.instantiate(owner, template, json!({ format!("{inputs}_values"): values })).unwrap();
        rig.until(|cloud| cloud.service(id).unwrap().state == ServiceState::Running).await;

        let worker = rig.guest("gpu");
        assert_eq!(worker.size, Size { cpus: 8, memory_mib: 4096, gpus: 2 });
        assert_eq!(
            ["ONEBURST_ROLE", "A", "AB"].map(|name| worker.context.get(name).unwrap()),
            ["gpu", "short", "long"]
        );
        assert_eq!(rig.controller_config().pool("gpu").unwrap().max, Some(3));
        let controller = rig.guest("controller");
        let persistent: Vec<_> = controller.disks.iter().filter_map(|disk| disk.persistent_mib).collect();
        assert_eq!(persistent, [10 << 10, 100 << 10]);
        assert!(controller.context.get("STATE_DISKS").is_some() && worker.context.get("STATE_DISKS").is_none());
    }
}

#[tokio::test]
async fn an_image_is_named_with_its_owner_or_the_lack_of_one_is_remarked_on() {
    let rig = Rig::new("").await;
    let disk = async |options: &str| {
        let remarks = rig.run(&format!("template --output @ {options}")).await.ok().messages;
        let template = rig.read("cluster.vm.tmpl");
        let owner = template.split_once("IMAGE_UNAME = ").and_then(|(_, rest)| rest.split('"').nth(1));
        (owner.map(str::to_owned), remarks.contains("--image-owner"))
    };
    assert_eq!(disk("").await, (Some("oneadmin".to_owned()), false));
    rig.write("one_auth", "");
    assert_eq!(disk("").await, (None, true));
    assert_eq!(disk("--image-owner bob").await, (Some("bob".to_owned()), false));
    assert_eq!(disk("--image 7").await, (None, false));
}

#[tokio::test]
async fn every_vm_has_a_console_and_those_with_gpus_or_that_ask_for_it_boot_by_uefi() {
    let rig = Rig::new("pools.a.gpus = 1\npools.b.min = 1\npools.c.min = 1").await;
    let template = written(&rig, "--uefi B").await;
    let systems: Json = (0..4).map(|role| template["roles"][role]["template_contents"]["OS"].clone()).collect();
    let uefi = json!({ "FIRMWARE": "UEFI", "MACHINE": "q35" });
    assert_eq!(systems, json!([null, uefi, uefi, null]));
    assert!(
        rig.read("cluster.vm.tmpl").contains(r#"GRAPHICS = [LISTEN = "0.0.0.0", RANDOM_PASSWD = "YES", TYPE = "VNC"]"#)
    );

    let older = written(&rig, "--opennebula 6.10").await;
    assert!(older["roles"][1]["vm_template_contents"].as_str().unwrap().contains("/usr/share/OVMF/OVMF_CODE.fd"));
    rig.run("template --output @ --uefi d").await.fails_with(&["--uefi names d"]);
}

#[tokio::test]
async fn a_login_network_is_the_first_nic_of_the_controller_and_of_no_worker() {
    let template = written(&Rig::new("").await, "--login-network 7").await;
    let networks = |role: usize| -> Json {
        let nics = template["roles"][role]["template_contents"]["NIC"].as_array().unwrap();
        nics.iter().map(|nic| nic["NETWORK_ID"].clone()).collect()
    };
    assert_eq!([networks(0), networks(1)], [json!(["7", "$Service"]), json!(["$Service"])]);
}

#[tokio::test]
async fn oneflow_orders_the_roles_and_leaves_their_size_to_the_controller() {
    let template = written(&Rig::new("[pools.worker]\nmin = 2\nmax = 5\ntemplate = '42'").await, "").await;
    assert_eq!((&template["deployment"], &template["ready_status_gate"]), (&json!("straight"), &json!(true)));
    let worker = &template["roles"][1];
    let fields = ["parents", "cardinality", "min_vms", "max_vms", "cooldown", "template_id"].map(|key| &worker[key]);
    assert_eq!(json!(fields), json!([["controller"], 2, 0, null, 0, 42]));
}

#[tokio::test]
async fn no_password_is_written_not_even_one_in_a_comment() {
    let file = "# was 'hunter1'\n[inputs]\nONEAPP_LDAP_BIND_PASSWORD = 'hunter2'\nONEAPP_LDAP_BIND_USER = 'cn=a|b'";
    let rig = Rig::new(file).await;
    let run = rig.run("template --output @").await.ok();
    assert!(run.messages.contains("ONEAPP_LDAP_BIND_PASSWORD is left out"), "{}", run.messages);

    let template = written(&rig, "").await;
    let carried = template["roles"][0]["template_contents"]["CONTEXT"]["ONEBURST_CLUSTER_FILE"].as_str().unwrap();
    let carried = String::from_utf8(URL_SAFE_NO_PAD.decode(carried).unwrap()).unwrap();
    assert_eq!(carried, "[inputs]\nONEAPP_LDAP_BIND_USER = \"cn=a|b\"\n");
    for name in ["cluster.vm.tmpl", "cluster.service.json"] {
        assert!(!rig.read(name).contains("hunter"));
        assert_eq!(rig.path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[tokio::test]
async fn only_the_name_of_a_template_or_a_network_makes_the_command_need_the_cloud() {
    let rig = Rig::new("pools.gpu.template = 'h100'").await;
    rig.run("template --output @").await.fails_with(&["no VM template called \"h100\"", "pool gpu"]);
    rig.front_end.create_vm_template(&administrator(), "NAME=h100").unwrap();
    assert_eq!(written(&rig, "").await["roles"][1]["template_id"], 0);

    rig.write("one_auth", "");
    rig.write("cluster.toml", "pools.gpu.template = 5");
    assert!(written(&rig, "--network 3").await["networks"]["Service"].as_str().unwrap().ends_with("|id:3"));
}

#[test]
fn every_command_has_an_example_of_itself_that_parses() {
    Cli::command().debug_assert();
    for command in Cli::command().get_subcommands() {
        let help = command.get_after_help().unwrap().to_string();
        let words = shlex::split(help.lines().last().unwrap()).unwrap();
        assert_eq!(Cli::command().try_get_matches_from(words).unwrap().subcommand_name(), Some(command.get_name()));
    }
}
