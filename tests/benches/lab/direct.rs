//! The direct provider: pools side by side, its calls to oned, and recovery from a killed VM.

use oneburst_tests::Lab;

use crate::{now, read_stamp, recovery, report, stamp, upkeep};

const CLOUD: &str = "[clouds.home]\n";

pub fn four_pools() {
    let pools = (1..=4).map(|number| format!("[pools.p{number}]\nmax = 2\nidle_timeout = \"1s\"\n"));
    let lab = Lab::up_with(&(CLOUD.to_owned() + &pools.collect::<String>()), &["--boot-delay", "30"]);
    let mut started = 0;
    let mut until_all_run = |pools: usize| {
        lab.wait_for_no_workers();
        lab.let_the_controller_look(5);
        let submitted = now();
        lab.user(&format!(
            "for n in $(seq {pools}); do sbatch -Q -p p$n -N2 -o /dev/null --wrap '{}'; done",
            stamp("ran")
        ));
        started += pools;
        read_stamp(&lab, "ran", started) - submitted
    };
    let one = until_all_run(1);
    let four = until_all_run(4);
    report("A job in each of four pools with a 30 s boot, against one pool", four, one, "s", "at most 1.15x");
}

pub fn calls() {
    let lab = Lab::up_with(&format!("{CLOUD}[pools.worker]\nmin = 200\ncpus = 1\n"), &["--timeout", "600"]);
    println!("Calls to oned with 200 settled workers: {:.2} a second (target: at most 1)", upkeep::request_rate(&lab));
}

pub fn killed_vm() {
    recovery::measure("the direct provider", CLOUD);
}
