//! How quickly workers join.

use oneburst_tests::{Lab, wait_until};

use crate::{bare, median, now, read_stamp, report, stagger, stamp, upkeep};

const SAMPLES: usize = 45;
const CROWD: u32 = 200;

fn submit(lab: &Lab, options: &str, file: &str) {
    lab.user(&format!("sbatch -Q {options} -o /dev/null --wrap '{}'", stamp(file)));
}

fn pause(lab: &Lab) {
    lab.root("oneburst pool pause worker");
    lab.let_the_controller_look(2);
}

pub fn one_worker() {
    let lab = bare::lab(1, true, false);
    pause(&lab);
    let sample = |pool: &str, number: usize| {
        submit(&lab, "", pool);
        stagger(number, SAMPLES, 1.0);
        lab.run(&["scale", pool, "1"]);
        let ran = read_stamp(&lab, pool, number + 1);
        let vm = lab.workers().remove(0);
        wait_until("the job to end", || lab.root("squeue -h").is_empty());
        lab.act("kill", vm.id);
        if pool == "bare" {
            lab.root(&format!("scontrol delete nodename={}", vm.hostname));
        }
        lab.wait_for_no_workers();
        ran - vm.started_ms.unwrap() as f64 / 1000.0
    };
    let (ours, bare) = (0..SAMPLES).map(|number| (sample("worker", number), sample("bare", number))).unzip();
    report("VM start to a queued job running", median(ours), median(bare), "s", "at most 1.2x");
}

/// Starts the workers, and returns the time at which every node is in service.
fn start_by_hand(lab: &Lab, pool: &str, is_direct: bool) -> f64 {
    if is_direct {
        lab.configure(&format!("[pools.{pool}]\nmin = {CROWD}\n"));
        lab.root("oneburst config apply");
    } else {
        pause(lab);
        lab.run(&["scale", pool, &CROWD.to_string()]);
    }
    wait_until("every node", || {
        lab.root("sinfo -h -r -p all -t idle,alloc,mix,comp -N -o %T | grep -vc drain || true") == CROWD.to_string()
    });
    now()
}

fn first_request(lab: &Lab, pool: &str) -> f64 {
    lab.workers().iter().find(|vm| vm.role == pool).unwrap().created_ms as f64 / 1000.0
}

pub fn two_hundred_workers(is_direct: bool) {
    let (mut idle, mut running, mut request_rate) = ([vec![], vec![]], [vec![], vec![]], 0.0);
    let nodes = format!("-N{CROWD}");
    for round in 0..3 {
        let lab = bare::lab(CROWD, false, is_direct);
        pause(&lab);
        submit(&lab, &nodes, "ran");
        let all_idle = start_by_hand(&lab, "bare", is_direct);
        lab.root("scontrol update nodename=$(sinfo -hN -p all -o %N | head -n 1) comment=new");
        let (ran, began) = (read_stamp(&lab, "ran", 1), first_request(&lab, "bare"));
        idle[1].push(all_idle - began);
        running[1].push(ran - began);
        drop(lab);

        let lab = bare::lab(CROWD, false, is_direct);
        idle[0].push(start_by_hand(&lab, "worker", is_direct) - first_request(&lab, "worker"));
        if round == 0 && !is_direct {
            request_rate = upkeep::request_rate(&lab);
        }
        drop(lab);

        let lab = bare::lab(CROWD, false, is_direct);
        let began = now();
        submit(&lab, &nodes, "ran");
        running[0].push(read_stamp(&lab, "ran", 1) - began);
    }
    println!("Seconds of each round, and then of the bare script's. Idle: {idle:.1?}. Job: {running:.1?}.");
    let ([ours, bare], [our_job, bare_job]) = (idle.map(median), running.map(median));
    report("200 workers started together, to all idle", ours, bare, "s", "at most 1.2x");
    report("Zero to a 200-node job running", our_job, bare_job, "s", "at most 1.2x");
    if is_direct {
        return;
    }
    let with_three = upkeep::request_rate(&Lab::up("[pools.worker]\nmin = 3\n"));
    report(
        "OneGate requests of a settled cluster, 200 workers against 3",
        request_rate,
        with_three,
        "a second",
        "2 a second",
    );
}
