//! What VMs take from the site.

use oneburst_tests::attached::{ADD_THE_LINE, CLOUD_POOL};
use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use crate::SLURM_CONF;

const ONE_VM: &str = "[pools.cloud]\nmin = 1\nmax = 2\nidle_timeout = '2s'\n";

#[test]
fn a_vm_follows_the_sites_settings_prolog_and_key_under_a_job() {
    let lab = Lab::site(&format!("{ONE_VM}[attach]\ncopy = ['/opt/site']\n"), "", &[]);
    let write_prolog = |word: &str| {
        lab.root(&format!("mkdir -p /opt/site; printf '#!/bin/sh\\necho export WORD={word}\\n' >/opt/site/prolog"));
        lab.root("chmod +x /opt/site/prolog");
    };
    write_prolog("first");
    lab.attach();
    let job = lab.submit("--partition=cloud");
    let node = job.wait_for_start(1);
    let word = || lab.user(&format!("srun --partition=cloud --nodelist={node} printenv WORD || true"));

    lab.root(&format!("echo TaskProlog=/opt/site/prolog >>{SLURM_CONF}; scontrol reconfigure"));
    wait_for_words("first", word);
    write_prolog("second");
    wait_for_words("second", word);

    // Slurm loses a job's last message if the key changes under it.
    wait_until("the last srun to be over", || lab.root("squeue --noheader --format=%A") == job.id.to_string());
    lab.replace_the_munge_key();
    lab.signal("controller", "TERM", "munged");
    wait_until("the VM to take the key", || lab.on(&node, "base64 -w0 /run/oneburst/munge.key") == lab.munge_key());
    wait_for_words("second", word);
    job.completes(1);
}

#[test]
fn a_silent_vms_job_runs_again_on_a_new_one() {
    let lab = Lab::attached(&format!("{ONE_VM}silence_timeout = '5s'\n"), "");
    let job = lab.submit("--partition=cloud");
    let silent = job.wait_for_start(1);
    lab.cut_off(&silent);
    assert_ne!(job.wait_for_start(2), silent);
    wait_until("the silent VM to be ended", || lab.workers().iter().all(|vm| vm.hostname != silent));
    job.completes(2);
}

#[tag(not_in_ci)]
#[test]
fn a_vms_job_runs_on_while_the_sites_backup_slurmctld_has_taken_over() {
    let lab = Lab::site(&format!("{ONE_VM}[attach]\nbackup_has_the_file = true\n"), "SlurmctldTimeout=10\n", &[]);
    lab.add_a_backup_slurmctld();
    lab.attach();
    let job = lab.submit("--partition=cloud");
    let node = job.wait_for_start(1);
    lab.root("cp /etc/slurm/oneburst.conf /home/slurm-state");
    lab.on("site1", &format!("cp /home/slurm-state/oneburst.conf /etc/slurm; {ADD_THE_LINE}"));
    lab.on("site1", "setsid --fork slurmctld </dev/null >/dev/null 2>&1");
    lab.let_slurm_save();

    lab.signal("controller", "STOP", "slurmctld");
    lab.cut_off("controller");
    let on_site = |script: &str| lab.on("site2", &format!("{script} 2>&1 || true"));
    wait_for_words(&format!("RUNNING {node}"), || on_site("squeue --noheader --format='%T %N'"));
    let step = format!("runuser -u researcher -- srun --jobid={} --overlap --chdir=/tmp hostname", job.id);
    assert_eq!(on_site(&step), node);

    lab.reconnect("controller");
    lab.signal("controller", "KILL", "slurmctld");
    wait_for_words("primary) at controller is UP", || lab.root("scontrol ping || true"));
    job.completes(1);
    assert_eq!(lab.workers_ever().len(), 1);
}

#[test]
fn a_site_with_auth_slurm_bursts_and_its_vms_follow_its_keys_without_munge() {
    let lab = Lab::site(ONE_VM, "AuthType=auth/slurm\nCredType=cred/slurm\n", &[]);
    let check = lab.root("oneburst attach check");
    assert!(!check.contains("(slurmd)") && !check.contains("(reconfigure)"), "{check}");
    assert!(lab.refusal("oneburst attach </dev/null").contains("this site's auth/slurm key"));
    lab.attach();
    let job = lab.submit("--partition=cloud");
    let node = job.wait_for_start(1);
    let nested_step = format!("sbatch --quiet --wait --partition=cloud --nodelist={node} --wrap 'srun squeue'");
    lab.user(&nested_step);
    assert_eq!(lab.on(&node, "pgrep munged || true; find /etc /var -type f -name 'slurm.key'"), "");
    assert_eq!(lab.on(&node, "stat -L -c '%U %a' /etc/slurm/slurm.key"), "root 600");

    // A set of keys takes over once slurmctld has read it.
    lab.root(
        r#"key() { printf '{"alg":"HS256","kty":"oct","kid":"%s","k":"%s"}' $1 "$(head -c 48 $2 | base64 -w0)"; }
           echo "{\"keys\":[$(key new /dev/urandom)]}" | install -o slurm -m 600 /dev/stdin /etc/slurm/slurm.jwks"#,
    );
    lab.let_the_controller_look(2);
    let keys_on_the_vm = || lab.on(&node, "cd /run/oneburst; ls slurm.*");
    assert_eq!(keys_on_the_vm(), "slurm.key");
    lab.root("scontrol reconfigure");
    wait_until("the VM to take the new keys", || keys_on_the_vm() == "slurm.jwks");
    wait_for_words("UP", || lab.on(&node, "scontrol show partition cloud 2>&1 || true"));
    lab.user(&nested_step);
    job.completes(1);
    assert!(lab.root("oneburst detach 2>&1").contains("auth/slurm key"));
}

#[test]
fn names_resolve_on_vms_and_in_the_sites_file_and_vms_mount_what_is_listed() {
    let mount = "[[mounts]]\npath = '/my apps'\nsource = 'none'\ntype = 'tmpfs'\noptions = 'size=3m, noexec'\n";
    let attach = "[attach]\nhosts_file = '/etc/hosts'\nafter_write = '/usr/local/bin/note'\n";
    let lab = Lab::site(&format!("{CLOUD_POOL}{mount}{attach}"), "", &[]);
    lab.root("printf '#!/bin/sh\\necho \"$1\" >>/tmp/written\\n' >/usr/local/bin/note; chmod +x /usr/local/bin/note");
    let hosts = lab.root("cat /etc/hosts");
    lab.attach();
    let job = lab.submit("--partition=cloud --nodes=2");
    let node = job.wait_for_start(1);
    for vm in lab.workers() {
        for host in ["controller", &node] {
            wait_for_words(vm.ip.as_ref().unwrap(), || lab.on(host, &format!("getent hosts {} || true", vm.hostname)));
        }
    }
    assert_eq!(lab.on(&node, "getent hosts site2 controller"), lab.root("getent hosts site2 controller"));
    let options = lab.on(&node, "findmnt --noheadings --output=OPTIONS '/my apps'");
    assert!(options.contains("noexec") && options.contains("size=3072k"), "{options}");
    assert_eq!(lab.root("sort -u /tmp/written"), "/etc/hosts\n/etc/slurm/oneburst.conf");

    job.completes(1);
    lab.root("oneburst detach");
    assert_eq!(lab.root("cat /etc/hosts"), hosts);
}

#[test]
fn a_vm_runs_jobs_with_settings_that_were_made_for_the_sites_own_nodes() {
    let lines = "JobContainerType=job_container/tmpfs\nPrologFlags=Contain\nMpiDefault=pmix_v4\n";
    let lab = Lab::site(&format!("{ONE_VM}[attach]\nin_image = ['pmix_v4']\n"), "", &[]);
    // Only the head node gets these, so the site's own nodes need no such disk or plugin.
    lab.root(&format!(
        "printf '{lines}' >>{SLURM_CONF}; echo 'BasePath=/nvme/%n Dirs=/tmp' >/etc/slurm/job_container.conf
         useradd --uid 555 --no-user-group --home-dir /home/early early"
    ));
    lab.act("reboot", "controller");
    wait_for_words("UP", || lab.root("scontrol ping || true"));
    lab.attach();
    let node = lab.root("sinfo --noheader --partition=cloud --format=%N");
    let script = "srun id -un 555; srun findmnt -n -o FSROOT /tmp | tail -n 1";
    lab.user(&format!("sbatch --quiet --wait --partition=cloud --output=out --wrap '{script}'"));
    let said = lab.user("cat out");
    assert!(said.starts_with("early\n") && said.contains(&format!("/nvme/{node}/")), "{said}");
}

#[test]
fn slurm_may_be_anywhere_with_its_own_ports_and_user() {
    let attach = "[attach]\nslurm_conf = '/opt/slurm/etc/slurm.conf'\nslurm_uid = 450\nport = 7100\n";
    let lab =
        Lab::site(&format!("{CLOUD_POOL}{attach}"), "ClusterName=hpc7\nSlurmctldPort=7002\nSlurmdPort=7003\n", &[]);
    lab.root(
        "mkdir -p /opt/slurm/bin /opt/slurm/sbin; mv /etc/slurm /opt/slurm/etc; cp -L /usr/sbin/slurmctld /opt/slurm/sbin
         for name in sbatch scancel scontrol sinfo squeue srun sacctmgr; do mv /usr/bin/$name /opt/slurm/bin; done
         echo 'export PATH=/opt/slurm/sbin:$PATH SLURM_CONF=/opt/slurm/etc/slurm.conf' >/etc/default/slurm
         sed -i '/^slurm:/s/:[0-9]*:/:450:/' /etc/passwd",
    );
    lab.act("reboot", "controller");
    lab.root("chown -R slurm /var/spool/slurmctld /var/log/oneburst");
    let slurm = |script: &str| lab.root(&format!(". /etc/default/slurm; PATH=$PATH:/opt/slurm/bin; {script}"));
    wait_for_words("UP", || slurm("scontrol ping || true"));

    lab.root("oneburst attach --yes");
    slurm(&format!("{ADD_THE_LINE}; scontrol reconfigure"));
    lab.wait_until_ready();
    slurm(
        "cd /home; sbatch --wait --partition=cloud --output=out --wrap 'srun id -u slurm; printenv SLURM_CLUSTER_NAME'",
    );
    assert_eq!(lab.root("cat /home/out"), "450\nhpc7");
    wait_until("the VM to go", || lab.workers().is_empty());
    lab.root("oneburst detach");
}
