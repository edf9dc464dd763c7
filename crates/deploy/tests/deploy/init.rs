//! `init`, and what `deploy --dry-run` says of the file that it writes.

use oneburst_cluster::{ClusterFile, Config, Size};
use oneburst_emulator::{Inventory, Network};
use serde_json::json;

use crate::rig::{KEY, Rig, alice};

const INIT: &str = "init --user ada --ssh-key @/key.pub --controller-endpoint https://one.example.org/RPC2";

async fn without_a_file(edit: impl FnOnce(&mut Inventory)) -> Rig {
    let rig = Rig::with("", edit).await;
    std::fs::remove_file(rig.path("cluster.toml")).unwrap();
    rig.write("key.pub", &format!("{KEY} ada@laptop\r\n"));
    rig
}

fn written(rig: &Rig) -> Config {
    ClusterFile::load(rig.path("cluster.toml")).unwrap().config
}

#[tokio::test]
async fn with_no_quota_it_writes_the_complete_example_and_never_overwrites_that() {
    let rig = without_a_file(|_| ()).await;
    rig.run(INIT).await.ok();
    assert_eq!(rig.read("cluster.toml"), include_str!("../../../../templates/complete.toml"));
    rig.assert_untouched();

    rig.write("cluster.toml", "mine");
    rig.run(&format!("{INIT} --yes")).await.fails_with(&["exists, and is left as it is"]);
    assert_eq!(rig.read("cluster.toml"), "mine");
}

#[tokio::test]
async fn the_pool_is_the_largest_that_the_quotas_allow_beside_the_controller_and_the_login_node() {
    for (quota, workers, cpus) in [
        ("VM=[CPU=100]", 24, 4),
        ("VM=[VMS=5]", 3, 4),
        ("VM=[RUNNING_MEMORY=16384]", 2, 2),
        ("VM=[CPU=4]", 1, 1),
        ("NETWORK=[ID=0, LEASES=9]", 7, 4),
    ] {
        let rig = without_a_file(|_| ()).await;
        rig.front_end.set_user_quotas(alice().id, quota).unwrap();
        rig.run(INIT).await.ok();
        let pool = written(&rig).pool("worker").unwrap().clone();
        assert_eq!((pool.max, pool.cpus), (Some(workers), Some(cpus)), "{quota}");

        let exceeded =
            async || rig.run("deploy --dry-run --json").await.json()["largest"]["clouds"][0]["exceeded"].take();
        assert_eq!(exceeded().await, json!([]), "{quota}");
        let one_more =
            rig.read("cluster.toml").replace(&format!("\nmax = {workers}"), &format!("\nmax = {}", workers + 1));
        rig.write("cluster.toml", &one_more);
        assert!(exceeded().await[0].as_str().unwrap().starts_with("the account has a quota of"), "{quota}");
    }
    let rig = without_a_file(|_| ()).await;
    rig.front_end.set_user_quotas(alice().id, "VM=[VMS=2]").unwrap();
    rig.run(INIT).await.fails_with(&["no room for a controller", "a quota of 2 for VMS"]);
    assert!(!rig.path("cluster.toml").exists());
}

#[tokio::test]
async fn the_disks_leave_room_for_their_copies_and_a_dry_run_shows_them_and_the_cost() {
    let rig = without_a_file(|cloud| {
        cloud.datastores.pop();
        cloud.datastores[1].free_mib = 120 << 10;
    })
    .await;
    rig.run(INIT).await.ok();
    assert_eq!(written(&rig).state.unwrap().home, Size::from_mib(30 << 10));
    let said = rig.run("deploy --dry-run").await.ok().all();
    for words in [
        "It is copied off that host",
        "\"oneburst-one (home)\" of 30GiB, to be made",
        "up to 80GiB of copies",
        "18 VMs, 68 CPUs, 136GiB of memory, 0 GPUs, 360GiB of VMs' disks and 18 IP leases. That is within the quotas.",
        "16.00 an hour, or 11680 a month",
    ] {
        assert!(said.contains(words), "{said}");
    }
    rig.assert_untouched();
}

#[tokio::test]
async fn with_no_image_init_says_to_build_one_and_deploy_offers_to() {
    let rig = without_a_file(|cloud| cloud.images.clear()).await;
    assert!(rig.run(INIT).await.ok().output.contains("`oneburst image build"));
    let declined = rig.answer("deploy", "no\n").await;
    declined.fails_with(&["no image called \"oneburst\"", "oneburst image build"]);
    assert!(declined.messages.contains("Build one in the cloud now?"), "{}", declined.messages);
    assert!(!rig.run("deploy --yes").await.messages.contains('?'));
    rig.assert_untouched();
}

#[tokio::test]
async fn it_asks_only_for_what_it_cannot_work_out_and_takes_no_name_that_has_data() {
    let rig = without_a_file(|cloud| {
        cloud.networks.push(Network { id: 7, name: "12".into() });
        cloud.accounts[1].ssh_key = None;
    })
    .await;
    let init = "init --user ada --ssh-key @/key.pub";
    rig.run(&format!("{init} --yes")).await.fails_with(&["--controller-endpoint"]);
    rig.run(&format!("{INIT} --yes")).await.fails_with(&["2 virtual networks", "--network"]);
    rig.answer(init, "one.example.org\n7\n").await.fails_with(&["plain address"]);
    rig.answer(&INIT.replace("ada", "Ada!"), "7\n").await.fails_with(&["first_user.name", "a-z"]);
    assert!(!rig.path("cluster.toml").exists());

    let asked = rig.answer(init, " https://one.example.org/RPC2\r\n7 \r\n").await.ok().messages;
    assert_eq!(asked.matches('?').count(), 2, "{asked}");
    let config = written(&rig);
    assert_eq!(config.clouds.iter().next().unwrap().1.network.as_deref(), Some("7"));
    rig.run("deploy --no-wait").await.ok();
    rig.until(|cloud| cloud.vms()[0].attributes.contains_key("READY")).await;
    assert_eq!(rig.guest("controller").context.get("SSH_PUBLIC_KEY"), Some(KEY));

    rig.write("other.pub", &KEY.replace("AAAAAAAAAAAA", "AAAAAAAAAAAB"));
    rig.run("deploy --yes --ssh-key @/other.pub").await.fails_with(&["SSH_PUBLIC_KEY would override --ssh-key"]);

    rig.run("destroy --yes").await.ok();
    std::fs::remove_file(rig.path("cluster.toml")).unwrap();
    rig.run(&format!("{INIT} --network private")).await.ok();
    assert_eq!(written(&rig).name, "one2");
}
