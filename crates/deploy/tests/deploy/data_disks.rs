//! The data disks on a datastore that copies them to the host.

use std::time::Duration;

use futures_util::future::join_all;
use oneburst_emulator::{Datastore, Fault, HostEvent, VmAction};
use oneburst_model::{Time, VmId, VmState};

use crate::guest::FORMATTED;
use crate::lasting::Provider::{Direct, OneFlow};
use crate::lasting::without_backups;
use crate::site::{Site, administrator, alice};

const THESIS: Option<&str> = Some("thesis");

#[tokio::test]
async fn when_the_copy_back_fails_every_command_stops_and_names_the_one_that_saves_the_data() {
    let case = async |provider, account, command: &str| {
        let site = Site::lasting(provider, |_| ()).await;
        site.log_in(&account);
        site.run("deploy").await.ok();
        site.write_data("thesis");
        site.fault(Fault::CopyBackFails, 0);
        let advice = format!("`onevm recover --retry {}`", site.controller());
        for command in [command, command, "deploy --yes"] {
            let run = site.run(command).await;
            run.fails_with(&["only current copy", "the cloud's administrator", &advice]);
            assert!(run.output.is_empty() && !run.all().contains("--delete"), "{}", run.all());
        }
        assert_eq!(site.data_of_the_controller().as_deref(), THESIS, "{command}");

        site.emulator.end_fault(Fault::CopyBackFails);
        site.emulator.act(site.controller(), VmAction::Retry).unwrap();
        site.until(|cloud| cloud.vm(site.controller()).unwrap().state == VmState::Done).await;
        site.run(command).await.ok();
        site.run("deploy").await.ok();
        assert_eq!((site.controller_runs(), site.data_of_the_controller().as_deref()), (true, THESIS), "{command}");
    };
    let direct =
        ["stop", "upgrade --image next", "destroy --yes", "destroy --yes --hard"].map(|it| (Direct, alice(), it));
    let with_oneflow = [alice(), administrator()].map(|account| (OneFlow, account, "destroy --yes --hard"));
    let cases = direct.into_iter().chain(with_oneflow).chain([(OneFlow, alice(), "destroy --yes")]);
    join_all(cases.map(|(provider, account, command)| case(provider, account, command))).await;
}

#[tokio::test]
async fn a_controller_on_a_lost_host_is_left_alone_and_no_delete_is_advised_while_that_host_has_the_data() {
    let site = Site::holding("thesis", Direct, |_| ()).await;
    site.emulator.report(site.controller(), HostEvent::Lost);
    for command in ["deploy --yes", "start", "stop", "upgrade --image next", "destroy --yes --hard"] {
        let run = site.run(command).await;
        run.fails_with(&["only current copy", "bring the host back"]);
        assert!(!run.all().contains("--delete"), "{}", run.all());
    }
    assert_eq!(site.data_of_the_controller().as_deref(), THESIS);
}

#[tokio::test]
async fn stale_disks_are_used_only_on_the_users_word_and_one_that_has_held_data_is_never_formatted() {
    let site = Site::holding("thesis", Direct, without_backups).await;
    site.lose_the_controller().await;
    for command in ["deploy --yes", "start", "upgrade --image next", "stop", "destroy --yes"] {
        let run = site.run(command).await;
        assert_eq!(run.error.is_none(), command.starts_with("destroy"), "{}", run.all());
        assert!(run.all().contains("is in ERROR") && site.live_vms() == 0, "{}", run.all());
        assert!(!run.all().contains("data is kept") && !run.all().contains("brings it back"), "{}", run.all());
    }
    site.run("deploy --from-copy").await.fails_with(&["no copy"]);
    let agreed = site.answer("deploy", "yes\n").await;
    assert!(agreed.messages.contains("may be stale"), "{}", agreed.messages);
    agreed.fails_with(&["has held data and is blank"]);
    assert_eq!(site.data_of_the_controller(), None);

    site.run("destroy --yes --delete-data").await.ok();
    site.run("deploy").await.ok();
    assert_eq!(site.data_of_the_controller().as_deref(), Some(FORMATTED));
    assert!(site.guest("controller").context.get("STATE_DISKS_IN_USE").is_some());
}

#[tokio::test]
async fn disks_whose_vm_was_deleted_are_in_doubt_though_oned_shows_them_as_ready() {
    let site = Site::holding("draft", Direct, without_backups).await;
    site.run("stop").await.ok();
    site.run("start").await.ok();
    site.write_data("thesis");
    site.emulator.act(site.controller(), VmAction::Poweroff).unwrap();
    site.settle().await;
    site.lose_the_controller().await;
    let run = site.run("start").await;
    run.fails_with(&["may be stale", "--accept-stale-disks"]);
    assert!(run.messages.contains("was not copied back"), "{}", run.messages);
    site.run("deploy --accept-stale-disks").await.ok();
    assert_eq!(site.data_of_the_controller().as_deref(), Some("draft"));
}

#[tokio::test]
async fn deploy_brings_a_cluster_back_from_the_newest_saved_copy_and_deletes_nothing() {
    let site = Site::holding("draft", Direct, without_backups).await;
    site.save_disks(Time::from_secs(1)).await;
    site.write_data("thesis");
    site.save_disks(Time::from_secs(2)).await;
    site.run("deploy --from-copy").await.fails_with(&["running cluster"]);
    site.lose_the_controller().await;
    site.run("deploy --yes").await.fails_with(&["--from-copy", "--accept-stale-disks"]);

    site.fault(Fault::CopyFails, 0);
    site.run("deploy --from-copy").await.fails_with(&["has not been restored"]);
    site.emulator.end_fault(Fault::CopyFails);
    site.answer("deploy", "y\n").await.ok();
    assert_eq!(site.data_of_the_controller().as_deref(), THESIS);
    let names = site.own_image_names().await;
    assert_eq!((names.len(), names.iter().filter(|name| name.contains("set aside")).count()), (8, 2), "{names:?}");
    site.run("stop").await.ok();
    assert_eq!(site.data_in_the_images().await.as_deref(), THESIS);

    site.run("destroy --yes --delete-data").await.ok();
    assert_eq!((site.own_image_names().await, site.front_end.template_names()), (vec![], vec![]));
}

#[tokio::test]
async fn with_a_backup_datastore_oned_backs_the_controller_up_and_deploy_restores_that() {
    let case = async |provider| {
        let site = Site::holding("thesis", provider, |_| ()).await;
        site.emulator.run_scheduled_backups();
        site.settle().await;
        site.lose_the_controller().await;
        assert!(site.run("destroy --yes").await.ok().messages.contains("were stale already"));
        site.run("deploy --from-copy").await.ok();
        assert_eq!(site.data_of_the_controller().as_deref(), THESIS, "{provider:?}");
        site.run("destroy --yes --delete-data").await.ok();
        assert_eq!(site.own_image_names().await, [""; 0]);
    };
    join_all([Direct, OneFlow].map(case)).await;
}

#[tokio::test]
async fn where_no_copy_can_be_made_deploy_says_so_and_asks_and_a_datastore_that_does_not_copy_needs_none() {
    let site = Site::lasting(OneFlow, without_backups).await;
    let run = site.run("deploy").await;
    run.fails_with(&["nothing was made"]);
    assert!(run.messages.contains("No copy of it can be made: your account has no backup"), "{}", run.messages);
    site.assert_untouched();
    assert_eq!(site.own_image_names().await, [""; 0]);
    site.answer("deploy", "yes\n").await.ok();

    let too_small = |cloud: &mut oneburst_emulator::Inventory| {
        cloud.datastores = vec![Datastore::system(0), Datastore { free_mib: 200 << 10, ..Datastore::copying(1) }];
    };
    let run = Site::lasting(Direct, too_small).await.run("deploy").await;
    assert!(run.error.is_some() && run.messages.contains("the disks need 330GiB"), "{}", run.all());

    let shared = |cloud: &mut oneburst_emulator::Inventory| {
        cloud.datastores = vec![Datastore::shared_system(0), Datastore::shared(1)];
    };
    assert!(!Site::lasting(OneFlow, shared).await.run("deploy").await.ok().messages.contains("only current copy"));
}

#[tokio::test]
async fn a_throwaway_cluster_has_no_disks_and_a_running_one_without_them_works_on() {
    let site = Site::new("state.keep = false").await;
    site.run("deploy").await.ok();
    assert_eq!((site.own_image_names().await, site.guest("controller").disks.len()), (vec![], 1));
    site.write("cluster.toml", "");
    site.run("deploy --yes").await.ok();
    site.write("cluster.toml", "[state]");
    site.run("deploy --yes").await.fails_with(&["Moving a cluster onto disks"]);
    assert!(site.answer("destroy", "no").await.messages.contains("all files on their disks are lost"));
}

#[tokio::test]
async fn a_slow_copy_does_not_count_against_the_timeout_and_upgrade_says_first_how_long_home_is_away() {
    let site = Site::holding("thesis", Direct, |_| ()).await;
    let old = site.controller();
    let is_copying = async |vm: VmId| loop {
        let record = site.client().vm_record(vm).await;
        if record.is_ok_and(|record| record.disks().phase == oneburst_opennebula::Phase::Copying) {
            break;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    };
    site.fault(Fault::SlowCopy, 0);
    let hold_the_copy_to_the_host = async {
        is_copying(old).await;
        site.fault(Fault::NoCapacity, 0);
        site.emulator.end_fault(Fault::SlowCopy);
        site.until(|cloud| cloud.vms().len() == 2).await;
        site.fault(Fault::SlowCopy, 0);
        site.emulator.end_fault(Fault::NoCapacity);
        is_copying(VmId(old.0 + 1)).await;
        tokio::time::sleep(Duration::from_secs(11)).await;
        site.emulator.end_fault(Fault::SlowCopy);
    };
    let (run, ()) = tokio::join!(site.run("upgrade --image next --timeout 10s"), hold_the_copy_to_the_host);
    let said = run.ok().messages;
    assert!(said.starts_with("/home will be away") && said.contains("up to 33 min more"), "{said}");
    assert_eq!((site.guest("controller").disks[0].image, site.data_of_the_controller().as_deref()), (1, THESIS));
}

#[tokio::test]
async fn two_upgrades_at_once_take_turns_and_neither_undoes_the_other() {
    let site = Site::holding("thesis", Direct, |_| ()).await;
    let (one, other) = tokio::join!(site.run("upgrade --image next"), site.run("upgrade --image next"));
    let said = one.ok().messages + &other.ok().messages;
    assert!(said.contains("waiting for `oneburst upgrade`"), "{said}");
    assert_eq!((site.emulator.vms().len(), site.guest("controller").disks[0].image), (2, 1));
    assert!(site.front_end.template_names().iter().all(|name| !name.contains("lock")));
}

#[tokio::test]
async fn a_lock_from_another_machine_is_waited_for_and_taken_once_it_stands_still() {
    let site = Site::lasting(Direct, |_| ()).await;
    site.front_end.create_vm_template(&alice(), "NAME=\"oneburst-one (lock)\"\nCOMMAND=stop\nHOLDER=0f").unwrap();
    site.run("deploy --timeout 1s").await.fails_with(&["another oneburst command"]);
    assert_eq!(site.live_vms(), 0);
    assert!(site.run("deploy").await.ok().messages.contains("waiting for `oneburst stop`"));
}

#[tokio::test]
async fn a_file_that_the_new_controller_refuses_is_an_error_until_it_is_corrected() {
    let case = async |provider| {
        let site = Site::holding("thesis", provider, |_| ()).await;
        site.run("destroy --yes").await.ok();
        let good = site.read("cluster.toml");
        site.write("cluster.toml", &format!("slurm.MaxJobCount = 1\n{good}"));
        for command in [if provider == Direct { "start" } else { "deploy" }, "deploy"] {
            let run = site.run(command).await;
            run.fails_with(&["refuses its settings", "slurmctld does not start"]);
            assert!(!run.messages.contains("is up"), "{}", run.messages);
        }
        site.write("cluster.toml", &good);
        site.run("deploy --yes").await.ok();
    };
    join_all([Direct, OneFlow].map(case)).await;
}
