//! The site's Slurm is not oneburst's to change.

use oneburst_tests::attached::{ACCOUNTING, ADD_THE_LINE, CLOUD_POOL};
use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::SLURM_CONF;

/// Partitions whose settings override each other, so that slurmctld prints something else than their lines say. The
/// last default is more memory than a VM has.
const OVERRIDING_SETTINGS: &str = "SelectTypeParameters=CR_Core_Memory
PreemptType=preempt/none
NodeName=far[1-2] State=FUTURE Features=fast
NodeSet=fast Feature=fast
PartitionName=DEFAULT DefaultTime=24:00:00 DefMemPerCPU=100
PartitionName=short Nodes=site[1-2] MaxTime=1:00:00
PartitionName=memory Nodes=site1,fast DefMemPerNode=1000 MaxMemPerCPU=1200 MaxMemPerNode=1500
PartitionName=ranked Nodes=site2 Priority=7 PriorityTier=3 AllowAccounts=root DenyAccounts=guest Shared=FORCE
PartitionName=qos Nodes=site2 AllowQos=Normal DenyQos=normal QOS=normal TRESBillingWeights=CPU=2
PartitionName=DEFAULT DefMemPerNode=64000
";

/// The site has been attached to and has the line, and the pool's first VM waits for room in the cloud.
fn before_the_first_vm(slurm_lines: &str) -> Lab {
    let lab = Lab::site(CLOUD_POOL, slurm_lines, &["--fault", "no-capacity"]);
    lab.root(&format!("oneburst attach --yes; {ADD_THE_LINE}; scontrol reconfigure"));
    wait_until("the first VM to be asked for", || !lab.workers().is_empty());
    lab
}

fn learn_the_shape(lab: &Lab) -> String {
    let slurmctld = || lab.root("pgrep ^slurmctld");
    let before = slurmctld();
    lab.fault("no-capacity off");
    let problems = wait_for_words("leaves the reconfigure to you", || lab.problems());
    assert!(lab.root("cat /etc/slurm/oneburst.conf").contains("State=FUTURE"));
    lab.let_the_controller_look(2);
    assert_eq!(slurmctld(), before);
    problems
}

#[test]
fn only_a_change_with_scontrol_keeps_the_agent_from_reconfiguring() {
    let lab = before_the_first_vm(&format!("{ACCOUNTING}{OVERRIDING_SETTINGS}"));
    let check = lab.root("oneburst attach check");
    assert!(!check.contains("(reconfigure)"), "{check}");
    lab.root("scontrol create partition=course nodes=site2");
    assert!(learn_the_shape(&lab).contains("course"));
    assert_eq!(lab.user("srun --partition=course hostname"), "site2");

    lab.root("scontrol delete partition=course; scontrol update partition=batch MaxTime=5");
    wait_for_words("has MaxTime=00:05:00 where its files give it MaxTime=UNLIMITED", || lab.problems());
    lab.root("scontrol update partition=batch MaxTime=UNLIMITED");
    lab.wait_until_ready();
    assert!(lab.user("srun -p cloud -D /tmp hostname").starts_with("cloud-"));
}

#[test]
fn an_edit_that_is_not_in_force_stays_so_while_a_shape_is_learned() {
    let lab = before_the_first_vm("");
    lab.root(&format!("echo KillWait=7 >>{SLURM_CONF}"));
    assert!(learn_the_shape(&lab).contains("has changed since slurmctld read it"));
    assert!(lab.root("scontrol show config | grep ^KillWait").contains("30 sec"));

    lab.root("scontrol reconfigure");
    lab.wait_until_ready();
    assert!(lab.user("srun --partition=cloud grep KillWait /etc/slurm/slurm.conf").contains('7'));
}

#[test]
fn a_lost_line_is_reported_a_lost_file_is_put_back_and_a_bad_one_never_goes_in() {
    let lab = Lab::attached(CLOUD_POOL, "");
    lab.root(&format!("sed -i /^Include/d {SLURM_CONF}"));
    wait_for_words("has lost the line", || lab.status_text());
    lab.root("scontrol reconfigure");
    wait_for_words("lacks the line", || lab.status_text());
    lab.root(&format!("{ADD_THE_LINE}; scontrol reconfigure"));
    lab.wait_until_ready();

    let own_file = || lab.root("cat /etc/slurm/oneburst.conf 2>/dev/null || true");
    let text = own_file();
    lab.root("rm /etc/slurm/oneburst.conf");
    wait_until("the file to be put back", || own_file() == text);

    let config = lab.root("cat /etc/oneburst/config.toml");
    lab.configure(&format!("{config}\n[partitions.cloud]\nMaxTime = 'soon'\n"));
    assert!(lab.refusal("oneburst config apply").contains("soon"));
    assert_eq!(own_file(), text);
    lab.configure(&format!("{config}\n[partitions.cloud]\nMaxTime = 5\n"));
    lab.root("oneburst config apply");
    wait_for_words("MaxTime=00:05:00", || lab.root("scontrol show partition cloud"));
}

#[test]
fn the_sites_nodes_jobs_and_reservations_are_left_alone_through_a_lost_vm_and_a_reboot() {
    let lab = Lab::attached(CLOUD_POOL, "");
    let requeued = lab.submit("--nodelist=site1 --requeue");
    requeued.wait_for_start(1);
    let held = lab.submit("--hold --partition=batch,cloud");
    lab.root(&format!(
        "scontrol requeue {}; scontrol update nodename=site2 state=drain reason=fan; \
         scontrol create reservation=course nodes=site1 users=root starttime=now+1days duration=60",
        requeued.id
    ));
    requeued.wait_for_state("PENDING");
    let the_sites = || {
        let jobs = format!("squeue -h -j {},{} -O EligibleTime,State,Partition,Comment", requeued.id, held.id);
        lab.root(&format!("{jobs}; sinfo -hN -p batch -o '%N %E'; scontrol -o show reservations | cut -d' ' -f1-5"))
    };
    let before = the_sites();

    let job = lab.submit("--partition=cloud");
    lab.act("kill", job.wait_for_start(1));
    job.wait_for_start(2);
    assert_eq!(the_sites(), before);
    lab.act("reboot", "controller");
    lab.wait_until_ready();
    job.completes(2);
    lab.wait_for_no_vms();
    assert_eq!(lab.root("grep -c 'update_node: node site. state' /var/log/oneburst/slurmctld.log"), "1");

    lab.signal("controller", "TERM", "oneburst controller");
    assert_eq!(lab.user("srun --time=1 hostname"), "site1");
}
