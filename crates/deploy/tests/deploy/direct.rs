//! `deploy` and `destroy` with `[clouds.NAME]`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn};
use axum::response::IntoResponse;
use oneburst_emulator::Network;
use oneburst_opennebula::Cloud;

use crate::rig::{Rig, alice, serve};

/// Two clouds, of which the first has the workstation's folder.
async fn two_clouds(rest: &str) -> (Rig, Rig) {
    let (home, partner) = (Rig::new("").await, Rig::new("").await);
    home.write("partner.auth", &format!("\u{feff}alice:{}  \r\n", alice().password));
    write_file(&home, &partner, rest);
    (home, partner)
}

fn write_file(home: &Rig, partner: &Rig, rest: &str) {
    let clouds = format!(
        "[clouds.home]\nendpoint = '{}'\n[clouds.partner]\nendpoint = '{}'\nauth = 'partner.auth'",
        home.oned, partner.oned
    );
    home.write("cluster.toml", &format!("{rest}\n{clouds}"));
}

async fn tokens(rig: &Rig) -> usize {
    Cloud::with_login(&rig.oned, "alice", &alice().password, None).unwrap().account().await.unwrap().tokens.len()
}

async fn remains(home: &Rig, partner: &Rig) -> [usize; 4] {
    [home.live_vms(), home.front_end.template_names().len(), tokens(home).await, tokens(partner).await]
}

#[tokio::test]
async fn deploy_makes_one_vm_with_a_token_for_each_cloud_and_no_password_and_destroy_leaves_nothing() {
    let (home, partner) = two_clouds("pools.worker.min = 2").await;
    assert_eq!(home.run("deploy --dry-run --json").await.json()["roles"][2]["cloud"], "partner");
    assert_eq!(remains(&home, &partner).await, [0; 4]);

    let run = home.run("deploy").await.ok();
    let controller = home.guest("controller");
    assert_eq!(run.output, format!("ssh root@{}\n", controller.address));
    assert!(controller.token.is_none() && !run.all().contains(controller.context.get("ONED_TOKENS").unwrap()));
    assert!(home.controller_config().clouds.iter().all(|(_, cloud)| cloud.auth.is_none()));
    assert_eq!(home.run("deploy --json").await.json()["created"], false);
    assert_eq!(remains(&home, &partner).await, [1; 4]);

    home.answer("destroy", "no").await.fails_with(&["nothing was destroyed"]);
    home.run("destroy --yes --delete-data").await.ok();
    assert_eq!(remains(&home, &partner).await, [0; 4]);
}

#[tokio::test]
async fn a_deploy_that_is_cut_off_after_any_call_can_be_run_again_or_destroyed() {
    let cut_off_after = async |calls: usize, is_run_again: bool| {
        let (mut home, partner) = two_clouds("").await;
        let left = Arc::new(AtomicUsize::new(calls));
        let cut = move |request: Request, next: Next| {
            let before = left.try_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1));
            async move {
                let answer = if before.is_ok() { Some(next.run(request).await) } else { None };
                answer.filter(|_| before != Ok(1)).unwrap_or_else(|| StatusCode::BAD_REQUEST.into_response())
            }
        };
        let cutting = serve(home.front_end.rpc_router().layer(from_fn(cut))).await + "/RPC2";
        let whole = std::mem::replace(&mut home.oned, cutting);
        let was_cut = home.run("deploy").await.error.is_some();
        home.oned = whole;
        if is_run_again {
            home.run("deploy").await.ok();
            assert_eq!(remains(&home, &partner).await, [1; 4], "after {calls} calls");
        }
        home.run("destroy --yes --delete-data").await.ok();
        assert_eq!(remains(&home, &partner).await, [0; 4], "after {calls} calls");
        was_cut
    };
    let outcomes = futures_util::future::join_all((2..162).map(|case| cut_off_after(case / 2, case % 2 == 0))).await;
    assert!(outcomes[0] && !outcomes[159], "every call has had its turn");
}

#[tokio::test]
async fn two_deploys_at_the_same_moment_leave_one_controller() {
    let (home, partner) = two_clouds("").await;
    let (one, other) = tokio::join!(home.run("deploy --json"), home.run("deploy --json"));
    assert_eq!(one.json()["ssh"], other.json()["ssh"]);
    assert_eq!(remains(&home, &partner).await, [1; 4]);
}

#[tokio::test]
async fn an_option_that_is_left_out_stays_and_a_refused_change_is_taken_back() {
    let (home, partner) = two_clouds("pools.worker.max = 2").await;
    home.run("deploy --disk 40GiB").await.ok();
    assert_eq!(home.run("deploy --json").await.json()["differs"], false);
    assert_eq!(home.run("deploy --dry-run").await.ok().output, "Cluster one is running.\n");
    let unanswered = home.run("deploy --json --disk 50GiB").await;
    unanswered.fails_with(&["old settings", "--yes"]);
    assert!(
        unanswered.messages.contains("disk_mib: 40960 -> 51200") && unanswered.output.contains("\"differs\": true")
    );

    write_file(&home, &partner, "pools.worker.max = 3\nslurm.MaxJobCount = 1");
    home.run("deploy --yes").await.fails_with(&["refused the change"]);
    write_file(&home, &partner, "pools.worker.max = 2");
    assert_eq!(home.run("deploy --json").await.json()["differs"], false);
}

#[tokio::test]
async fn a_file_that_would_lose_sight_of_vms_is_refused() {
    let (home, partner) = two_clouds("").await;
    home.run("deploy").await.ok();
    let table = |name: &str, rig: &Rig| format!("[clouds.{name}]\nendpoint = '{}'\nauth = 'partner.auth'\n", rig.oned);
    for (command, file, words) in [
        ("deploy --yes", table("partner", &partner) + &table("home", &home), "must stay the first"),
        ("deploy --yes", table("renamed", &home), "be called home"),
        ("deploy --yes", table("home", &home) + &table("again", &home), "the account of cloud home"),
        ("deploy", String::new(), "was deployed with [clouds.NAME]"),
        ("destroy --yes", String::new(), "was deployed with [clouds.NAME]"),
        ("template", table("home", &home), "has no templates"),
        ("destroy --yes", table("home", &home), "--skip-cloud partner"),
        ("stop", table("home", &home), "--skip-cloud partner"),
    ] {
        home.write("cluster.toml", &file);
        home.run(command).await.fails_with(&[words]);
    }
    assert!(
        home.run("destroy --yes --delete-data --skip-cloud partner")
            .await
            .ok()
            .messages
            .contains("In cloud partner, delete")
    );
    assert_eq!(remains(&home, &partner).await, [0, 0, 0, 1]);
}

#[tokio::test]
async fn a_cloud_that_is_gone_can_be_skipped_and_only_the_commands_that_can_skip_it_say_so() {
    let (home, mut partner) = two_clouds("").await;
    assert_eq!(home.run("deploy --no-wait").await.ok().output, "Cluster one is deploying.\n");
    home.run("deploy").await.ok();
    partner.oned = serve(axum::Router::new()).await + "/RPC2";
    write_file(&home, &partner, "");
    for command in ["stop", "destroy --yes"] {
        home.run(command).await.fails_with(&["cloud partner", "--skip-cloud partner"]);
    }
    for command in ["deploy", "start", "upgrade --image oneburst"] {
        home.run(command).await.fails_with(&["cloud partner"]);
    }
    let stopped = home.run("stop --skip-cloud partner --skip-cloud unknown").await.ok();
    assert!(stopped.messages.contains("In cloud partner, delete") && !stopped.all().contains("unknown"));
    assert_eq!(home.live_vms(), 0);

    home.write("cluster.toml", &format!("[clouds.home]\nendpoint = '{}'\n", home.oned));
    home.run("start").await.ok();
    home.run("stop").await.ok();
}

#[tokio::test]
async fn start_takes_the_yes_that_it_asks_for() {
    let home = Rig::new("[clouds.home]\nendpoint = 'http://one.invalid/RPC2'").await;
    home.run("deploy --yes").await.ok();
    home.write("cluster.toml", "pools.more.max = 1\n[clouds.home]\nendpoint = 'http://one.invalid/RPC2'");
    home.run("start").await.fails_with(&["old settings", "--yes"]);
    home.run("start --yes").await.ok();
    assert!(home.controller_config().pool("more").is_some());
}

#[tokio::test]
async fn what_a_cloud_lacks_is_said_before_anything_is_made() {
    let home = Rig::with("", |cloud| cloud.networks.push(Network { id: 7, name: "other".into() })).await;
    let table = format!("[clouds.home]\nendpoint = '{}'\n", home.oned);
    for (file, words) in [
        ("[clouds.home]".to_owned(), &["cloud home", "set `endpoint`"][..]),
        (table.clone(), &["cloud home", "2 virtual networks", "7  other"]),
        (table.clone() + "network = 7\n[pools.gpu]\nimage = 'cuda'", &["pool gpu", "no image called \"cuda\""]),
        (table + "auth = 'missing'", &["cloud home", "cannot read the file of credentials"]),
    ] {
        home.write("cluster.toml", &file);
        home.run("deploy").await.fails_with(words);
        home.assert_untouched();
    }
}

/// The workstation calls oned on loopback, as through a tunnel, and nothing calls the controller's endpoint.
#[tokio::test]
async fn an_endpoint_without_tls_is_asked_about_once_and_before_any_token_is_made() {
    let home = Rig::new("[clouds.home]\nendpoint = 'http://one.invalid/RPC2'").await;
    let refused = home.run("deploy").await;
    refused.fails_with(&["nothing was made"]);
    assert!(refused.messages.contains("http://one.invalid/RPC2 are not encrypted"), "{}", refused.messages);
    assert_eq!((tokens(&home).await, home.own_image_names().await), (0, vec![]));
    home.assert_untouched();

    home.answer("deploy", "yes\n").await.ok();
    assert!(!home.run("deploy").await.ok().messages.contains("not encrypted"));
}
