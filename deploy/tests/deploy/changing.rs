//! `deploy` on a OneFlow service that runs.

use oneburst_onegate::ServiceId;

use crate::site::Site;

const FILE: &str = "pools.worker = { min = 1, max = 8, cpus = 4 }\npools.spare.max = 1\n";

fn roles(site: &Site) -> Vec<String> {
    site.emulator.service(ServiceId(1)).unwrap().roles.into_iter().map(|role| role.name).collect()
}

#[tokio::test]
async fn with_a_yes_settings_roles_and_sizes_change_and_the_next_deploy_sees_no_difference() {
    let site = Site::new(FILE).await;
    site.run("deploy").await.ok();
    site.write("cluster.toml", "pools.worker = { min = 1, max = 9, cpus = 8 }\npools.gpu = { max = 2, gpus = 2 }");
    assert!(
        site.answer("deploy", "no\n").await.ok().messages.contains("pools.worker.max: 8 -> 9 (the controller's own")
    );
    assert_eq!(roles(&site), ["controller", "spare", "worker"]);

    site.answer("deploy", "YES\r\n").await.ok();
    assert_eq!(
        (roles(&site), site.controller_config().pool("worker").unwrap().max),
        (["controller", "worker", "gpu"].map(Into::into).into(), Some(9))
    );
    assert_eq!(site.run("deploy --json").await.json()["differs"], false);
    site.emulator.scale(ServiceId(1), "worker", 2).await.unwrap();
    assert_eq!(site.emulator.vms().last().unwrap().size.cpus, 8);
}

#[tokio::test]
async fn what_oneflow_cannot_change_is_said_and_a_refused_file_changes_no_role() {
    let site = Site::new(FILE).await;
    site.run("deploy").await.ok();
    site.write("cluster.toml", "inputs.A = 'b'\nslurm.MaxJobCount = 1\npools.other.max = 1");
    let run = site.run("deploy --yes").await;
    run.fails_with(&["refused the change", "slurmctld does not start"]);
    assert!(
        run.messages.contains("the inputs;") && run.messages.contains("that pool worker is there, while it has VMs"),
        "{}",
        run.messages
    );
    assert_eq!(roles(&site), ["controller", "spare", "worker"]);
}
