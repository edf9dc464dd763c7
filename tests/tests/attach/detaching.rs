//! Giving consent, and taking oneburst away.

use oneburst_tests::Lab;
use oneburst_tests::attached::CLOUD_POOL;

use crate::SLURM_CONF;

#[test]
fn attach_names_the_risk_and_the_clouds_and_takes_no_for_an_answer() {
    let lab = Lab::site(&format!("{CLOUD_POOL}[clouds.home]\n[clouds.partner]\n"), "", &[]);
    for answer in ["echo no |", "</dev/null"] {
        let said = lab.refusal(&format!("{answer} oneburst attach"));
        for words in ["Munge key", "act as any user", "home: user at", "partner: user at", "Nothing was changed"] {
            assert!(said.contains(words), "{said}");
        }
    }
    assert_eq!(lab.root("ls /etc/slurm/oneburst.conf /var/lib/oneburst 2>/dev/null || true"), "");
    assert!(lab.requests().iter().all(|it| !it["path"].as_str().unwrap().contains("allocate")));
    assert!(lab.root("echo ' YES' | oneburst attach").contains("Include oneburst.conf"));
    lab.let_the_controller_look(2);
    assert!(lab.problems().contains("lacks the line") && lab.workers_ever().is_empty());
    assert!(lab.root("oneburst detach 2>&1").contains("Detached"));
}

#[test]
fn detach_strands_no_job_unless_told_to_a_later_attach_runs_it_and_its_advice_harms_none() {
    let lab = Lab::attached(CLOUD_POOL, "");
    lab.wait_for_no_vms();
    let [stranded, at_home] = ["cloud", "batch,cloud"].map(|it| lab.submit(&format!("--hold --partition={it}")));
    let said = lab.refusal("oneburst detach");
    assert!(
        said.contains(&format!("1 waiting job that only VMs could run would be stranded: {}.", stranded.id)),
        "{said}"
    );
    assert!(lab.root("scontrol show partition cloud").contains("State=UP"));

    lab.root("oneburst detach --strand");
    assert!(lab.user("oneburst usage --since 1d --csv").contains("\ncloud,"), "the bill outlasts detach");
    lab.act("reboot", "controller");
    assert_eq!(stranded.state(), "PENDING");
    assert_eq!(lab.root("pgrep -x oneburst || true; find /var/lib/oneburst -name 'context.sh'"), "");
    assert_eq!(lab.root("find /var/lib/oneburst -name authority.json -o -name workers.json"), "");
    assert!(lab.refusal("sbatch --partition=cloud --wrap true").contains("not available"));

    lab.root("oneburst attach --yes");
    lab.wait_until_ready();
    lab.user(&format!("scontrol release {}", stranded.id));
    assert!(stranded.wait_for_start(1).starts_with("cloud-"));
    stranded.completes(1);

    lab.root(&format!("sed -i '/^PartitionName=batch/s/ Default/,cloud.vms&/' {SLURM_CONF}; scontrol reconfigure"));
    let running = lab.submit("--partition=batch,cloud --nodelist=site1");
    running.wait_for_start(1);
    let said = lab.root("oneburst detach 2>&1");
    assert!(said.contains("To be rid of the file, put its lines in place of that one"), "{said}");
    lab.root(&format!(
        "cd /etc/slurm; sed -i -e '/^Include/r oneburst.conf' -e '/^Include/d' {SLURM_CONF}; rm oneburst.conf
         scontrol reconfigure; scontrol release {}",
        at_home.id
    ));
    assert!(at_home.wait_for_start(1).starts_with("site"));
    [running, at_home].iter().for_each(|job| job.completes(1));
}
