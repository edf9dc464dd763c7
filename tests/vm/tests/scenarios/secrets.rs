//! What a job's owner must not get at. Any VM's token controls the whole service.

use oneburst_vm_tests::{Cluster, PASSWORD};

/// Lists the files that hold a line of its input, and then the key and the disks, if it can read them.
const SEARCH: &str = r#"
grep -rlsFf - /etc /run /tmp /var /mnt /media /dev/shm /proc/[0-9]*/cmdline /proc/[0-9]*/environ
find /etc/munge/munge.key /dev/sr* /dev/sg* /dev/bsg/* /dev/vd* -readable 2>/dev/null
echo "searched as $(id -un)""#;

pub fn a_job_cannot_read_the_token_the_context_or_the_key(cluster: &mut Cluster) {
    cluster.controller.run("useradd owner");
    for (_, login) in cluster.logins() {
        // Debian puts a machine's first user in that group.
        login.until("id owner && usermod --append --groups cdrom owner", |_| true);
    }
    let cloud = &cluster.cloud;
    let controller = cloud.controller();
    let secrets = |vm| {
        let token = cloud.spec(vm).token.expect("the context has TOKEN=YES");
        format!("{token}\n{PASSWORD}\n{}\n", controller.attributes["SLURM_MUNGE_KEY"]).into_bytes()
    };
    let search = format!("sh -c {}", shlex::try_quote(SEARCH).unwrap());
    let as_owner = "cd /tmp; runuser -u owner --";

    let worker = &cluster.workers[0];
    let in_a_job = format!("srun -w {} {search}", worker.node);
    // The search is a fair one: in root's job it finds them all.
    let found = cluster.controller.feed(&in_a_job, &secrets(worker.vm.id));
    for place in ["/context/token.txt", "/context/context.sh", "/etc/munge/munge.key", "/dev/sr0"] {
        assert!(found.contains(place), "root did not find {place}, but only {found}");
    }
    assert_eq!(cluster.controller.feed(&format!("{as_owner} {in_a_job}"), &secrets(worker.vm.id)), "searched as owner");
    // The controller is also where users log in.
    assert_eq!(cluster.controller.feed(&format!("{as_owner} {search}"), &secrets(controller.id)), "searched as owner");
}
