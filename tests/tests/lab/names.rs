//! Node names resolve on every VM, with no DNS.

use oneburst_tests::{Lab, Vm, wait_for, wait_for_words, wait_until};
use test_tag::tag;

use crate::{elastic, fixed};

/// Prints `ADDRESS NAME` for each node of the job, by the name's address and that address's name.
const LOOK_UP: &str = "for node in $(scontrol show hostnames); do \
                       getent hosts $(getent ahostsv4 $node | cut -d\" \" -f1 | sort -u) | xargs; done";

fn line(vm: &Vm) -> String {
    format!("{} {}", vm.ip.as_ref().unwrap(), vm.hostname)
}

/// What a queued job that needs every node finds, at its very start, on each of them and on the controller.
fn seen_by_a_job(lab: &Lab, nodes: usize, meanwhile: impl FnOnce()) -> Vec<String> {
    lab.user(&format!("rm -f seen; echo '{LOOK_UP}' >look-up"));
    let on_every_vm = "srun sh look-up & sh look-up; wait";
    let job = format!("salloc -Q -N{nodes} sh -c '{on_every_vm}' >seeing && mv seeing seen");
    lab.user(&format!("setsid -f sh -c \"{job}\" >/dev/null 2>&1"));
    meanwhile();
    let seen = wait_for("the job", || Some(lab.user("sort seen 2>/dev/null || true")).filter(|it| !it.is_empty()));
    seen.lines().map(str::to_owned).collect()
}

fn on_every_vm(vms: &[Vm]) -> Vec<String> {
    let mut lines: Vec<_> = vms.iter().flat_map(|vm| vec![line(vm); vms.len() + 1]).collect();
    lines.sort();
    lines
}

#[test]
fn a_job_from_zero_workers_finds_its_nodes_and_their_names_go_with_them() {
    let lab = Lab::up(&elastic(3));
    lab.root("echo '192.0.2.9 nas' >>/etc/hosts");
    let before = lab.workers_ever().len();
    let seen = seen_by_a_job(&lab, 3, || ());
    let vms = lab.workers_ever().split_off(before);
    assert_eq!(seen, on_every_vm(&vms));

    lab.wait_for_no_workers();
    wait_until("the names to go", || lab.root("grep -c '^10.* worker-' /etc/hosts || true") == "0");
    assert_eq!(lab.root("getent hosts nas | xargs"), "192.0.2.9 nas");
}

#[tag(needs_emulator)]
#[test]
fn a_name_and_an_address_that_are_reused_lead_to_the_living_vm_from_its_first_job() {
    // With a max, Slurm accepts a job for more nodes than there are.
    let lab = Lab::on_oneflow(&(fixed(1) + "max = 3\n"), &[]);
    let add = |name: &str, workers: &str| {
        lab.run(&["resize", "worker", "--vm-name", name]);
        lab.run(&["scale", "worker", workers]);
    };
    add("x", "2");
    lab.wait_for_idle(2);
    add("y", "3");
    lab.wait_for_idle(3);
    let [x, y] = ["x", "y"].map(|name| lab.vm_of(name));
    lab.root("oneburst pool pause worker");
    [&x, &y].iter().for_each(|dead| lab.act("kill", dead.id));

    // The next VM has the name of one dead VM, and the lowest free address, which is the other's.
    wait_until("OneFlow to notice", || lab.json::<serde_json::Value>(&["service"])["roles"][1]["cardinality"] == 1);
    lab.wait_for_idle(1);
    let seen = seen_by_a_job(&lab, 2, || add("y", "2"));
    assert_eq!(lab.vm_of("y").ip, x.ip);
    assert_eq!(seen, on_every_vm(&lab.workers()));
    for vm in ["controller".to_owned(), lab.workers().remove(0).hostname] {
        let found = lab.on(vm, &format!("getent hosts x {} | grep -v ^255 || true", y.ip.as_ref().unwrap()));
        assert_eq!(found, "");
    }
}

#[test]
fn a_running_job_keeps_its_names_while_the_controller_reboots() {
    let lab = Lab::up(&fixed(2));
    let nodes = lab.wait_for_idle(2);
    let look_up = format!("getent hosts {} >/dev/null || date >>misses", nodes.join(" "));
    let job = lab.submit_doing("-N2", &format!("(while sleep 0.05; do {look_up}; done &)"));
    job.wait_for_start(1);
    lab.let_slurm_save();
    lab.act("reboot --hard", "controller");
    assert_eq!(lab.root(&format!("getent hosts {} | wc -l", nodes.join(" "))), "2");

    // A later name shows that the workers follow the controller again.
    lab.run(&["scale", "worker", "3"]);
    let third = lab.workers().remove(2).hostname;
    wait_for_words(&third, || lab.on(&nodes[0], "cat /etc/hosts"));
    job.completes(1);
    assert_eq!(lab.user("cat misses 2>/dev/null || true"), "");
}

#[test]
fn a_new_node_takes_no_job_while_the_others_cannot_be_told_its_name_and_says_so() {
    let lab = Lab::on_oneflow(&fixed(1), &[]);
    lab.signal("controller", "STOP", "oneburst controller");
    lab.run(&["scale", "worker", "2"]);
    let new = lab.workers().remove(1);
    let problem = || lab.attempt(&["attribute", &new.hostname, "ONEBURST_PROBLEM"]).stdout;
    wait_for_words("no usable answer from the controller's agent", || String::from_utf8(problem()).unwrap());
    assert_eq!(lab.nodes().len(), 1);

    lab.signal("controller", "CONT", "oneburst controller");
    lab.wait_for_idle(2);
    assert_eq!(lab.on(lab.workers()[0].id, &format!("getent hosts {} | xargs", new.hostname)), line(&new));
}
