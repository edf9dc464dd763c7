//! Records what a release's programs show and store, for the compatibility test.

use std::path::PathBuf;

use clap::Parser;
use oneburst_tests::{Lab, release, wait_until};

/// Record the interface and the stored files of a release
#[derive(Parser)]
struct Options {
    /// The folder of the release's oneburst, oneburst-worker and oneburst-lab
    programs: PathBuf,
    /// The folder to write to
    output: PathBuf,
}

fn main() -> std::io::Result<()> {
    let Options { programs, output } = Options::parse();
    let lab = Lab::of_programs(programs.clone()).start(release::CLUSTER, &[]);
    release::exercise(&lab);
    let interface = release::interface(&lab, &programs);
    std::fs::write(output.join("interface.txt"), interface.into_iter().map(|line| line + "\n").collect::<String>())?;
    std::fs::write(output.join("cluster-record.txt"), lab.run(&["attribute", "controller", "ONEBURST_CLUSTER"]))?;

    wait_until("the history to be saved", || !lab.root("find /var/lib/oneburst -name history.json").is_empty());
    lab.root("oneburst pool pause spare; oneburst backup /root/backup");
    // The directory and the database are in the backup.
    let pack = "tar -C / -cz --exclude var/lib/oneburst/site etc/slurm etc/oneburst etc/munge var/lib/oneburst";
    for (name, script) in [("controller.tar.gz", pack), ("backup.gz", "gzip </root/backup")] {
        let made = lab.attempt(&["exec", "controller", "--", "sh", "-ec", script]);
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        std::fs::write(output.join(name), made.stdout)?;
    }
    Ok(())
}
