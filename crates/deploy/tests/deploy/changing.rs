//! `deploy` on a OneFlow service that runs.

use oneburst_emulator::Image;
use oneburst_model::ServiceId;

use crate::rig::{KEY, Rig};

const FILE: &str = "pools.worker = { min = 1, max = 8, cpus = 4 }\npools.spare.max = 1\n";

fn roles(rig: &Rig) -> Vec<String> {
    rig.emulator.service(ServiceId(1)).unwrap().roles.into_iter().map(|role| role.name).collect()
}

#[tokio::test]
async fn with_a_yes_settings_roles_and_sizes_change_and_the_next_deploy_sees_no_difference() {
    let rig = Rig::new(FILE).await;
    rig.run("deploy").await.ok();
    rig.write("cluster.toml", "pools.worker = { min = 1, max = 9, cpus = 8 }\npools.gpu = { max = 2, gpus = 2 }");
    for answer in ["no\n", ""] {
        let declined = rig.answer("deploy", answer).await;
        declined.fails_with(&["old settings", "--yes"]);
        assert!(declined.messages.contains("pools.worker.max: 8 -> 9 (the controller's own"), "{}", declined.messages);
    }
    assert_eq!(roles(&rig), ["controller", "spare", "worker"]);

    let run = rig.answer("deploy", "YES\r\n").await;
    run.fails_with(&["not all of the change is in force", "own file overrides pools.worker.max", "config apply"]);
    assert!(!run.messages.contains("The change is in force"), "{}", run.messages);
    assert_eq!(
        (roles(&rig), rig.controller_config().pool("worker").unwrap().max),
        (["controller", "worker", "gpu"].map(Into::into).into(), Some(9))
    );
    assert_eq!(rig.run("deploy --json").await.json()["differs"], false);
    rig.emulator.scale(ServiceId(1), "worker", 2).await.unwrap();
    assert_eq!(rig.emulator.vms().last().unwrap().size.cpus, 8);
}

#[tokio::test]
async fn what_oneflow_cannot_change_is_said_and_a_refused_file_changes_no_role() {
    let rig = Rig::new(FILE).await;
    rig.run("deploy").await.ok();
    rig.write("cluster.toml", "inputs.A = 'b'\nslurm.MaxJobCount = 1\npools.other.max = 1");
    let run = rig.run("deploy --yes").await;
    run.fails_with(&["refused the change", "slurmctld does not start"]);
    assert!(
        run.messages.contains("the inputs;") && run.messages.contains("that pool worker is there, while it has VMs"),
        "{}",
        run.messages
    );
    assert_eq!(roles(&rig), ["controller", "spare", "worker"]);
}

#[tokio::test]
async fn a_pool_without_a_max_is_resized_by_its_controller_and_never_by_oneflow() {
    let rig = Rig::new("pools.fixed.min = 3").await;
    rig.run("deploy").await.ok();
    let limits = || rig.controller_config().pool("fixed").map(|pool| (pool.min, pool.max));
    assert_eq!(limits(), Some((3, None)));
    for size in [1, 4] {
        rig.write("cluster.toml", &format!("pools.fixed.min = {size}"));
        assert!(!rig.run("deploy --yes").await.ok().all().contains("oneflow scale"));
        assert_eq!((limits(), rig.live_vms()), (Some((size, Some(size))), 4));
        assert_eq!(rig.run("deploy --json").await.json()["differs"], false);
    }
}

#[tokio::test]
async fn a_new_ssh_key_reaches_the_controller_and_later_vms_and_an_option_that_cannot_change_is_an_error() {
    let rig = Rig::with(FILE, |cloud| cloud.images.push(Image::new(1, "next", 0))).await;
    rig.run("deploy").await.ok();
    rig.write("new.pub", KEY);
    assert_eq!(rig.run("deploy --dry-run --json --ssh-key @/new.pub").await.json()["differs"], true);
    rig.run("deploy --yes --ssh-key @/new.pub").await.ok();
    rig.emulator.scale(ServiceId(1), "spare", 1).await.unwrap();
    rig.until(|cloud| cloud.vms().iter().all(|vm| vm.state == oneburst_model::VmState::Running)).await;
    for role in ["controller", "spare"] {
        assert_eq!(rig.guest(role).context.get("SSH_PUBLIC_KEY"), Some(KEY), "{role}");
    }
    assert_eq!(rig.run("deploy --json --ssh-key @/new.pub").await.json()["differs"], false);
    for command in ["deploy --yes --image next", "deploy --image next"] {
        rig.run(command).await.fails_with(&["not all of the change", "--image"]);
    }
}
