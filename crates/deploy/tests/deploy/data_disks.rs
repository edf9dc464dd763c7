//! The data disks on a datastore that copies them to the host.

use std::time::Duration;

use futures_util::future::join_all;
use oneburst_emulator::{Datastore, Fault, HostEvent, VmAction};
use oneburst_model::{Time, VmId, VmState};

use crate::guest::FORMATTED;
use crate::persistent_state::Provider::{Direct, OneFlow};
use crate::persistent_state::without_backups;
use crate::rig::{Rig, administrator, alice};

const THESIS: Option<&str> = Some("thesis");

#[tokio::test]
async fn when_the_copy_back_fails_every_command_stops_and_names_the_one_that_saves_the_data() {
    let case = async |provider, account, command: &str| {
        let rig = Rig::with_data_disks(provider, |_| ()).await;
        rig.log_in(&account);
        rig.run("deploy").await.ok();
        rig.write_data("thesis");
        rig.fault(Fault::CopyBackFails, 0);
        let advice = format!("`onevm recover --retry {}`", rig.controller());
        for command in [command, command, "deploy --yes"] {
            let run = rig.run(command).await;
            run.fails_with(&["only current copy", "the cloud's administrator", &advice]);
            assert!(run.output.is_empty() && !run.all().contains("--delete"), "{}", run.all());
        }
        assert_eq!(rig.data_of_the_controller().as_deref(), THESIS, "{command}");

        rig.emulator.end_fault(Fault::CopyBackFails);
        rig.emulator.act(rig.controller(), VmAction::Retry).unwrap();
        rig.until(|cloud| cloud.vm(rig.controller()).unwrap().state == VmState::Done).await;
        rig.run(command).await.ok();
        rig.run("deploy").await.ok();
        assert_eq!((rig.controller_runs(), rig.data_of_the_controller().as_deref()), (true, THESIS), "{command}");
    };
    let direct =
        ["stop", "upgrade --image next", "destroy --yes", "destroy --yes --hard"].map(|it| (Direct, alice(), it));
    let with_oneflow = [alice(), administrator()].map(|account| (OneFlow, account, "destroy --yes --hard"));
    let cases = direct.into_iter().chain(with_oneflow).chain([(OneFlow, alice(), "destroy --yes")]);
    join_all(cases.map(|(provider, account, command)| case(provider, account, command))).await;
}

#[tokio::test]
async fn a_controller_on_a_lost_host_is_left_alone_and_no_delete_is_advised_while_that_host_has_the_data() {
    let rig = Rig::holding("thesis", Direct, |_| ()).await;
    rig.emulator.report(rig.controller(), HostEvent::Lost);
    for command in ["deploy --yes", "start", "stop", "upgrade --image next", "destroy --yes --hard"] {
        let run = rig.run(command).await;
        run.fails_with(&["only current copy", "bring the host back"]);
        assert!(!run.all().contains("--delete"), "{}", run.all());
    }
    assert_eq!(rig.data_of_the_controller().as_deref(), THESIS);
}

#[tokio::test]
async fn stale_disks_are_used_only_on_the_users_word_and_one_that_has_held_data_is_never_formatted() {
    let rig = Rig::holding("thesis", Direct, without_backups).await;
    rig.lose_the_controller().await;
    for command in ["deploy --yes", "start", "upgrade --image next", "stop", "destroy --yes"] {
        let run = rig.run(command).await;
        assert_eq!(run.error.is_none(), command.starts_with("destroy"), "{}", run.all());
        assert!(run.all().contains("is in ERROR") && rig.live_vms() == 0, "{}", run.all());
        assert!(!run.all().contains("data is kept") && !run.all().contains("brings it back"), "{}", run.all());
    }
    rig.run("deploy --from-copy").await.fails_with(&["no copy"]);
    let agreed = rig.answer("deploy", "yes\n").await;
    assert!(agreed.messages.contains("may be stale"), "{}", agreed.messages);
    agreed.fails_with(&["has held data and is blank"]);
    assert_eq!(rig.data_of_the_controller(), None);

    rig.run("destroy --yes --delete-data").await.ok();
    rig.run("deploy").await.ok();
    assert_eq!(rig.data_of_the_controller().as_deref(), Some(FORMATTED));
    assert!(rig.guest("controller").context.get("STATE_DISKS_IN_USE").is_some());
}

#[tokio::test]
async fn disks_whose_vm_was_deleted_are_in_doubt_though_oned_shows_them_as_ready() {
    let rig = Rig::holding("draft", Direct, without_backups).await;
    rig.run("stop").await.ok();
    rig.run("start").await.ok();
    rig.write_data("thesis");
    rig.emulator.act(rig.controller(), VmAction::Poweroff).unwrap();
    rig.settle().await;
    rig.lose_the_controller().await;
    let run = rig.run("start").await;
    run.fails_with(&["may be stale", "--accept-stale-disks"]);
    assert!(run.messages.contains("was not copied back"), "{}", run.messages);
    rig.run("deploy --accept-stale-disks").await.ok();
    assert_eq!(rig.data_of_the_controller().as_deref(), Some("draft"));
}

#[tokio::test]
async fn deploy_brings_a_cluster_back_from_the_newest_saved_copy_and_deletes_nothing() {
    let rig = Rig::holding("draft", Direct, without_backups).await;
    rig.save_disks(Time::from_secs(1)).await;
    rig.write_data("thesis");
    rig.save_disks(Time::from_secs(2)).await;
    rig.run("deploy --from-copy").await.fails_with(&["running cluster"]);
    rig.lose_the_controller().await;
    rig.run("deploy --yes").await.fails_with(&["--from-copy", "--accept-stale-disks"]);

    rig.fault(Fault::CopyFails, 0);
    rig.run("deploy --from-copy").await.fails_with(&["has not been restored"]);
    rig.emulator.end_fault(Fault::CopyFails);
    rig.answer("deploy", "y\n").await.ok();
    assert_eq!(rig.data_of_the_controller().as_deref(), THESIS);
    let names = rig.own_image_names().await;
    assert_eq!((names.len(), names.iter().filter(|name| name.contains("set aside")).count()), (8, 2), "{names:?}");
    rig.run("stop").await.ok();
    assert_eq!(rig.data_in_the_images().await.as_deref(), THESIS);

    rig.run("destroy --yes --delete-data").await.ok();
    assert_eq!((rig.own_image_names().await, rig.front_end.template_names()), (vec![], vec![]));
}

#[tokio::test]
async fn with_a_backup_datastore_oned_backs_the_controller_up_and_deploy_restores_that() {
    let case = async |provider| {
        let rig = Rig::holding("thesis", provider, |_| ()).await;
        rig.emulator.run_scheduled_backups();
        rig.settle().await;
        rig.lose_the_controller().await;
        assert!(rig.run("destroy --yes").await.ok().messages.contains("were stale already"));
        rig.run("deploy --from-copy").await.ok();
        assert_eq!(rig.data_of_the_controller().as_deref(), THESIS, "{provider:?}");
        rig.run("destroy --yes --delete-data").await.ok();
        assert_eq!(rig.own_image_names().await, [""; 0]);
    };
    join_all([Direct, OneFlow].map(case)).await;
}

#[tokio::test]
async fn where_no_copy_can_be_made_deploy_says_so_and_asks_and_a_datastore_that_does_not_copy_needs_none() {
    let rig = Rig::with_data_disks(OneFlow, without_backups).await;
    let run = rig.run("deploy").await;
    run.fails_with(&["nothing was made"]);
    assert!(run.messages.contains("No copy of it can be made: your account has no backup"), "{}", run.messages);
    rig.assert_untouched();
    assert_eq!(rig.own_image_names().await, [""; 0]);
    rig.answer("deploy", "yes\n").await.ok();

    let too_small = |cloud: &mut oneburst_emulator::Inventory| {
        cloud.datastores = vec![Datastore::system(0), Datastore { free_mib: 200 << 10, ..Datastore::copying(1) }];
    };
    let run = Rig::with_data_disks(Direct, too_small).await.run("deploy").await;
    assert!(run.error.is_some() && run.messages.contains("the disks need 330GiB"), "{}", run.all());

    let shared = |cloud: &mut oneburst_emulator::Inventory| {
        cloud.datastores = vec![Datastore::shared_system(0), Datastore::shared(1)];
    };
    assert!(
        !Rig::with_data_disks(OneFlow, shared).await.run("deploy").await.ok().messages.contains("only current copy")
    );
}

#[tokio::test]
async fn a_throwaway_cluster_has_no_disks_and_a_running_one_without_them_works_on() {
    let rig = Rig::new("state.keep = false").await;
    rig.run("deploy").await.ok();
    assert_eq!((rig.own_image_names().await, rig.guest("controller").disks.len()), (vec![], 1));
    rig.write("cluster.toml", "");
    rig.run("deploy --yes").await.ok();
    rig.write("cluster.toml", "[state]");
    rig.run("deploy --yes").await.fails_with(&["Moving a cluster"]);
    assert!(rig.answer("destroy", "no").await.messages.contains("all files on their disks are lost"));
}

#[tokio::test]
async fn a_slow_copy_does_not_count_against_the_timeout_and_upgrade_says_first_how_long_home_is_away() {
    let rig = Rig::holding("thesis", Direct, |_| ()).await;
    let old = rig.controller();
    let is_copying = async |vm: VmId| loop {
        let record = rig.client().vm_record(vm).await;
        if record.is_ok_and(|record| record.disks().phase == oneburst_opennebula::Phase::Copying) {
            break;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    };
    rig.fault(Fault::SlowCopy, 0);
    let hold_the_copy_to_the_host = async {
        is_copying(old).await;
        rig.fault(Fault::NoCapacity, 0);
        rig.emulator.end_fault(Fault::SlowCopy);
        rig.until(|cloud| cloud.vms().len() == 2).await;
        rig.fault(Fault::SlowCopy, 0);
        rig.emulator.end_fault(Fault::NoCapacity);
        is_copying(VmId(old.0 + 1)).await;
        tokio::time::sleep(Duration::from_secs(11)).await;
        rig.emulator.end_fault(Fault::SlowCopy);
    };
    let (run, ()) = tokio::join!(rig.run("upgrade --image next --timeout 10s"), hold_the_copy_to_the_host);
    let said = run.ok().messages;
    assert!(said.starts_with("/home will be away") && said.contains("up to 33 min more"), "{said}");
    assert_eq!((rig.guest("controller").disks[0].image, rig.data_of_the_controller().as_deref()), (1, THESIS));
}

#[tokio::test]
async fn two_upgrades_at_once_take_turns_and_neither_undoes_the_other() {
    let case = async |fault: Option<Fault>| {
        let rig = Rig::holding("thesis", Direct, |_| ()).await;
        fault.into_iter().for_each(|fault| rig.fault(fault, 0));
        let (one, other) = tokio::join!(rig.run("upgrade --image next"), rig.run("upgrade --image next"));
        let said = one.ok().messages + &other.ok().messages;
        assert!(said.contains("waiting for `oneburst upgrade`"), "{said}");
        assert_eq!((rig.emulator.vms().len(), rig.guest("controller").disks[0].image), (2, 1));
        assert!(rig.front_end.template_names().iter().all(|name| !name.contains("lock")));
    };
    join_all([None, Some(Fault::NamesRace)].map(case)).await;
}

#[tokio::test]
async fn a_lock_from_another_machine_is_waited_for_and_taken_once_it_stands_still() {
    let rig = Rig::with_data_disks(Direct, |_| ()).await;
    rig.front_end.create_vm_template(&alice(), "NAME=\"oneburst-one (lock)\"\nCOMMAND=stop\nHOLDER=0f").unwrap();
    rig.run("deploy --timeout 1s").await.fails_with(&["another oneburst command"]);
    assert_eq!(rig.live_vms(), 0);
    assert!(rig.run("deploy").await.ok().messages.contains("waiting for `oneburst stop`"));
}

#[tokio::test]
async fn a_file_that_the_new_controller_refuses_is_an_error_until_it_is_corrected() {
    let case = async |provider| {
        let rig = Rig::holding("thesis", provider, |_| ()).await;
        rig.run("destroy --yes").await.ok();
        let good = rig.read("cluster.toml");
        rig.write("cluster.toml", &format!("slurm.MaxJobCount = 1\n{good}"));
        for command in [if provider == Direct { "start" } else { "deploy" }, "deploy"] {
            let run = rig.run(command).await;
            run.fails_with(&["refuses its settings", "slurmctld does not start"]);
            assert!(!run.messages.contains("is up"), "{}", run.messages);
        }
        rig.write("cluster.toml", &good);
        rig.run("deploy --yes").await.ok();
    };
    join_all([Direct, OneFlow].map(case)).await;
}
