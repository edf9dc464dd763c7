//! Records what a release's programs show and store, for the compatibility test.

use std::io;
use std::path::{Path, PathBuf};

use clap::Parser;
use oneburst_tests::attached::{ACCOUNTING, CLOUD_POOL};
use oneburst_tests::{Lab, release, wait_for_words, wait_until};

/// Record the interface and the stored files of a release
#[derive(Parser)]
struct Options {
    /// The folder of the release's oneburst, oneburst-worker and oneburst-lab
    programs: PathBuf,
    /// The folder to write to
    output: PathBuf,
}

fn main() -> io::Result<()> {
    let Options { programs, output } = Options::parse();
    record_a_service(&programs, &output)?;
    record_a_lasting_cluster(&programs, &output)?;
    record_an_attached_site(&programs, &output)
}

/// Saves what a shell line on the controller prints.
fn save(lab: &Lab, script: &str, path: &Path) -> io::Result<()> {
    let made = lab.attempt(&["exec", "controller", "--", "sh", "-ec", script]);
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    std::fs::write(path, made.stdout)
}

fn record_a_service(programs: &Path, output: &Path) -> io::Result<()> {
    let lab = Lab::of_programs(programs.to_owned()).start(release::CLUSTER, &[]);
    release::exercise(&lab);
    let interface = release::interface(&lab, programs);
    std::fs::write(output.join("interface.txt"), interface.into_iter().map(|line| line + "\n").collect::<String>())?;
    std::fs::write(output.join("cluster-record.txt"), lab.run(&["attribute", "controller", "ONEBURST_CLUSTER"]))?;

    wait_until("the history to be saved", || !lab.root("find /var/lib/oneburst -name history.json").is_empty());
    lab.root("oneburst pool pause spare; oneburst backup /root/backup");
    // The directory and the database are in the backup.
    let pack = "tar -C / -cz --exclude var/lib/oneburst/site etc/slurm etc/oneburst etc/munge var/lib/oneburst";
    save(&lab, pack, &output.join("controller.tar.gz"))?;
    save(&lab, "gzip </root/backup", &output.join("backup.gz"))
}

/// The state disk has the ledger, the tokens, the channel's keys, the usage record, the queue, the directory and the
/// database. It is packed as a power cut would leave it.
fn record_a_lasting_cluster(programs: &Path, output: &Path) -> io::Result<()> {
    let lab = Lab::of_programs(programs.to_owned()).start(release::LASTING_CLUSTER, &[]);
    lab.root(&format!("oneburst user add ada; echo '{}' | oneburst user passwd ada", release::PASSWORD));
    lab.root("useradd --uid 2000 --groups staff grace; echo kept >/etc/oneburst/note");
    lab.run(&["exec", "--user", "ada", "controller", "--", "srun", "-D/", "-J", "released", "sleep", "5"]);
    wait_for_words("released|ada|COMPLETED", || lab.root("sacct -anXP -o jobname,user,state"));
    lab.submit("--hold --job-name=waiting");
    lab.let_slurm_save();
    wait_for_words("job", || lab.root("cat /var/lib/oneburst/usage/open.json"));
    save(&lab, "oneburst backup /root/backup >&2; gzip </root/backup", &output.join("lasting-backup.gz"))?;

    let templates = lab.call_oned("one.templatepool.info", &["-2", "-1", "-1"]);
    assert!(templates.contains("(register)") && templates.contains("CLOUDS_IN_USE"), "{templates}");
    std::fs::write(output.join("register.xml"), templates)?;
    let freeze = "pkill -STOP -x 'oneburst|slurmctld|slurmdbd|mariadbd|slapd'";
    let pack = "tar -C /srv/oneburst --numeric-owner --sparse --warning=no-file-ignored -cz .";
    save(&lab, &format!("{freeze}; {pack}"), &output.join("state-disk.tar.gz"))
}

fn record_an_attached_site(programs: &Path, output: &Path) -> io::Result<()> {
    let lab = Lab::of_programs(programs.to_owned()).start_site(CLOUD_POOL, ACCOUNTING, &[]);
    lab.attach();
    lab.user("srun --partition=cloud true");
    lab.wait_for_no_vms();
    lab.root("oneburst pool pause cloud");
    std::fs::write(output.join("site-register.xml"), lab.call_oned("one.templatepool.info", &["-2", "-1", "-1"]))?;
    let pack = "pkill -STOP -x oneburst; tar -C / -cz etc/oneburst etc/slurm/oneburst.conf var/lib/oneburst";
    save(&lab, pack, &output.join("attached-site.tar.gz"))
}
