//! What oneburst costs a large site that it is attached to.

use oneburst_tests::Lab;
use oneburst_tests::attached::CLOUD_POOL;

use crate::upkeep::cpu_share;
use crate::{read_stamp, report, stagger, stamp};

const SAMPLES: usize = 30;
/// Only two nodes have a slurmd. The rest are down, so that their jobs wait.
const LARGE: &str = "MaxJobCount=50000\nNodeName=far[1-1998] NodeAddr=127.1.[0-8].[1-222] CPUs=64 RealMemory=250000 State=DOWN\n\
                     PartitionName=far Nodes=far[1-1998]\n";

pub fn large_site() {
    let lab = Lab::site(CLOUD_POOL, LARGE, &[]);
    for _ in 0..20 {
        lab.user(
            "for i in $(seq 1000); do echo -n$((i % 10 ? 1 : 3)) --mem=$((100 + i % 100)); done |\n\
             xargs -P2 -L1 sbatch -Q -p far -o /dev/null --wrap true",
        );
    }
    assert_eq!(lab.root("squeue -h -t pending | wc -l; sinfo -hN | wc -l"), "20000\n2000");
    let before = starts(&lab, "before");
    lab.attach();
    lab.wait_for_no_vms();
    let share = cpu_share(&lab, 60) * 100.0;
    println!(
        "Agent CPU on a site of 2,000 nodes with 20,000 jobs waiting: {share:.1}% of one core (target: at most 5%)"
    );
    let with = starts(&lab, "with");
    lab.root("oneburst detach");
    let without = (before + starts(&lab, "after")) / 2.0;
    report(
        "The site's sbatch to start, against the same before attach and after detach",
        with,
        without,
        "s",
        "at most 1.1x",
    );
}

/// The mean, since it is the odd slow start that the agent might cause.
fn starts(lab: &Lab, file: &str) -> f64 {
    let sample = |number| {
        stagger(number, SAMPLES, 2.0);
        let submitted = lab.user(&format!("date +%s.%N; sbatch -Q -o /dev/null --wrap '{}'", stamp(file)));
        read_stamp(lab, file, number + 1) - submitted.parse::<f64>().unwrap()
    };
    (0..SAMPLES).map(sample).sum::<f64>() / SAMPLES as f64
}
