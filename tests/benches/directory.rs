//! What the directory adds to the time from a VM's start until a queued job runs on it.
//!
//! Two labs, one with the directory and one without, take turns. Each job looks its user up before it notes the time.

use oneburst_tests::{Lab, wait_for, wait_until};

const SAMPLES: usize = 15;
const POOL: &str = "pools.worker = { max = 1, idle_timeout = '1s' }\n";

fn main() {
    let with = paused("inputs.ONEAPP_LDAP_ENABLE = 'YES'");
    let without = paused("");
    with.root("oneburst user add ada");
    let (ours, baseline) = (0..SAMPLES).map(|_| (sample(&with, "ada"), sample(&without, "researcher"))).unzip();
    let ours = median(ours);
    let baseline = median(baseline);
    println!(
        "VM start to a queued job running, with the directory: {ours:.2} s against {baseline:.2} s, {:.2}x \
         (target: at most 2x)",
        ours / baseline
    );
}

/// A lab that has learned its pool's shape, and now leaves the scaling to us.
fn paused(inputs: &str) -> Lab {
    let lab = Lab::up(&format!("{POOL}{inputs}"));
    lab.user("srun true");
    lab.wait_for_no_workers();
    lab.root("oneburst pool pause worker");
    lab.let_the_controller_look(2);
    lab
}

fn sample(lab: &Lab, user: &str) -> f64 {
    let home = format!("/home/{user}");
    let job = "id -un && date +%s.%N >ran";
    lab.run(&["exec", "--user", user, "controller", "--", "sbatch", "-D", &home, "-o", "/dev/null", "--wrap", job]);
    lab.run(&["scale", "worker", "1"]);
    let ran: f64 = wait_for("the job", || lab.root(&format!("cat {home}/ran 2>/dev/null || true")).parse().ok());
    let vm = lab.workers().remove(0);
    wait_until("the job to end", || lab.root(&format!("rm -f {home}/ran; squeue -h")).is_empty());
    lab.act("kill", vm.id);
    lab.wait_for_no_workers();
    ran - vm.started_ms.unwrap() as f64 / 1000.0
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
