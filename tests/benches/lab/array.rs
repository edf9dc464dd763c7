//! What an array of short tasks costs, against the released programs.

use oneburst_tests::Lab;

use crate::{now, read_stamp, report, sleep_until, stamp, vm_hours};

const CLUSTER: &str = "[pools.worker]\nmin = 4\nmax = 64\n";
const TASKS: usize = 300;

pub fn short_tasks() {
    let released = std::env::var_os("RELEASED_PROGRAMS").expect("`make bench` sets RELEASED_PROGRAMS");
    let labs =
        [Lab::unstarted(), Lab::of_programs(released.into())].map(|lab| lab.start(CLUSTER, &["--boot-delay", "60"]));
    // One after the other, though each one's VMs may idle while the other works.
    let [(ours, our_time), (theirs, their_time)] = labs.each_ref().map(|lab| {
        lab.wait_for_idle(4);
        let began = now();
        lab.user(&format!("sbatch -Q --array=1-{TASKS} -o /dev/null --wrap 'sleep 5; {}'", stamp("ended")));
        ((lab, began), read_stamp(lab, "ended", TASKS) - began)
    });
    sleep_until("the VMs to go", || labs.iter().all(|lab| lab.workers().len() == 4));
    // Both are charged for their four nodes until the slower is back at four.
    let spell = |(lab, began): (&Lab, f64)| {
        lab.workers_ever()
            .iter()
            .filter_map(|vm| vm.ended_ms)
            .fold(0.0, |last, at| (at as f64 / 1000.0 - began).max(last))
    };
    let window = spell(ours).max(spell(theirs));
    let [our_hours, their_hours] = [ours, theirs].map(|(lab, began)| vm_hours(lab, began, began + window));
    let [our_boots, their_boots] = labs.each_ref().map(|lab| lab.workers_ever().len() - 4);
    println!("300 tasks of five seconds boot {our_boots} VMs, and {their_boots} with the released programs");
    report("Their VM-hours", our_hours, their_hours, "h", "at most 0.5x");
    report("Their time to finish", our_time, their_time, "s", "at most 1.2x");
}
