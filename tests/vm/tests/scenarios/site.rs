//! NFS, and the site's daemons under systemd.

use oneburst_vm_tests::Cluster;

/// Runs a job as `user` on both workers that writes who it is to their home, and reads that on the controller.
fn writes_home(cluster: &Cluster, user: &str) {
    let as_user = |script: &str| cluster.controller.run(&format!("runuser -l {user} -c '{script}'"));
    as_user("srun -N2 sh -c \"id -un >from-\\$(hostname)\"");
    assert_eq!(as_user("cat from-*; stat -c %U from-*"), [user; 4].join("\n"));
}

pub fn a_job_writes_to_the_controllers_home_which_only_workers_may_mount(cluster: &mut Cluster) {
    cluster.controller.run("useradd --create-home grace");
    for worker in &cluster.workers {
        let source = format!("{}:/home nfs4", cluster.controller.address());
        assert_eq!(worker.login.run("findmnt -rn -o SOURCE,FSTYPE /home"), source);
        worker.login.until("id grace", |_| true);
    }
    writes_home(cluster, "grace");

    let mut workers: Vec<_> = cluster.workers.iter().map(|worker| worker.login.address().to_string()).collect();
    workers.sort();
    let clients = "exportfs -s | sed 's/^.home *//; s/(.*//' | sort";
    cluster.controller.until(clients, |clients| clients.lines().eq(&workers));
}

/// The workers have joined already, so they also show that they follow a change.
pub fn the_directory_accounting_and_an_outside_export_are_switched_on(cluster: &mut Cluster) {
    let (controller, address) = (&cluster.controller, cluster.controller.address());
    controller.run(&format!(
        "mkdir -pm 1777 /srv/scratch; echo '/srv/scratch {address}/24(rw,no_subtree_check)' >>/etc/exports; exportfs -r"
    ));
    let settings = format!(
        "accounting = true\n[inputs]\nONEAPP_LDAP_ENABLE = 'YES'\nONEAPP_SLURM_NFS_SCRATCH = '{address}:/srv/scratch'\n"
    );
    let apply = "mkdir -p /etc/oneburst; cat >/etc/oneburst/config.toml; systemctl restart oneburst-controller";
    controller.feed(apply, settings.as_bytes());
    controller.until("sacctmgr -nP list cluster format=cluster", |clusters| clusters == "one");
    controller.run("oneburst user add ada");
    for (_, login) in cluster.logins() {
        login.until("id ada && findmnt /scratch", |_| true);
    }
    writes_home(cluster, "ada");
    controller.run("runuser -l ada -c 'srun -J scratch touch /scratch/made'; test -e /srv/scratch/made");
    controller.until("sacct -anXP --name=scratch -o user,account,state", |jobs| jobs == "ada|users|COMPLETED");
    controller.run("oneburst backup /root/saved");
    controller.until("oneburst status --json", |json| json.replace(' ', "").contains("\"problems\":[]"));
}

pub fn the_nfs_server_knows_each_worker_by_an_id_of_its_own(cluster: &mut Cluster) {
    let clients = cluster.controller.run("grep -h ^name: /proc/fs/nfsd/clients/*/info");
    for worker in &cluster.workers {
        let uuid = worker.login.run("cat /sys/class/dmi/id/product_uuid");
        assert_eq!(clients.matches(&format!("oneburst-{uuid}")).count(), 1, "{clients}");
    }
}
