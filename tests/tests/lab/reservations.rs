//! The other rows of the manual's table of reservations.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use crate::bookings::{book, nodes_of, refusal, reservation, wait_until_filled};
use crate::elastic;

const CREATE: &str = "scontrol create reservation=r users=researcher duration=60";

/// A lab with that many workers, each kept by a job that ends within a minute.
fn with_workers(count: usize, then: impl FnOnce(&Lab)) -> Lab {
    let lab = Lab::up(&elastic(3));
    let job = lab.submit(&format!("-N{count} --time=1"));
    job.wait_for_start(1);
    then(&lab);
    job.completes(1);
    lab
}

#[test]
fn accounts_decide_who_may_use_a_booking() {
    let lab = Lab::up(&elastic(1));
    lab.root("oneburst reserve --pool worker --name b --nodes 1 --duration 9 --accounts physics --users -root");
    assert_eq!(lab.user("srun -A physics --reservation=b echo in 2>/dev/null"), "in");
    assert!(lab.user("! sbatch -A other --reservation=b --wrap true 2>&1").contains("Access denied"));
}

#[test]
fn a_count_of_nodes_takes_real_ones_and_keeps_no_vm_while_it_is_distant() {
    let lab = with_workers(2, |lab| drop(lab.root(&format!("{CREATE} start=now+3hours nodecnt=2"))));
    lab.wait_for_no_workers();
    assert_eq!(nodes_of(&lab, "r"), ["worker-spare-1", "worker-spare-2"]);
    assert!(refusal(&lab, "scontrol create reservation users=root start=now duration=5 nodecnt=1").contains("nodes"));
}

#[test]
fn a_count_of_cores_keeps_its_node() {
    let lab = with_workers(1, |lab| drop(lab.root(&format!("{CREATE} start=now+3hours nodecnt=1 corecnt=1"))));
    lab.let_the_controller_look(4);
    assert_eq!(nodes_of(&lab, "r"), [lab.workers().remove(0).hostname]);
    lab.root("scontrol delete reservation=r");
    lab.wait_for_no_workers();
}

#[test]
fn reserved_licences_boot_vms_only_for_the_reservations_jobs() {
    let lab = Lab::up(&(elastic(2) + "[slurm]\nLicenses = \"tool:2\"\n"));
    lab.root(&format!("{CREATE} start=now flags=license_only licenses=tool:2"));
    let outsider = lab.submit("-L tool");
    wait_for_words("Waits for the licence tool", || outsider.why());
    assert!(lab.workers().is_empty());
    assert_eq!(lab.user("srun --reservation=r -L tool echo licensed 2>/dev/null"), "licensed");
}

#[test]
fn a_reservation_of_burst_buffers_holds_no_vm_and_its_jobs_boot_theirs() {
    let lab = Lab::up(&elastic(2));
    lab.root(&format!("{CREATE} start=now flags=any_nodes burstbuffer=datawarp:100G"));
    assert_eq!(lab.user("srun --reservation=r echo ran 2>/dev/null"), "ran");
    lab.wait_for_no_workers();
}

#[test]
fn maintenance_boots_nothing_and_holds_for_a_worker_that_joins_during_it() {
    for scope in ["nodes=ALL flags=maint", "nodes=ALL partition=worker flags=maint,part_nodes"] {
        let lab = Lab::up("[pools.worker]\nmax = 2\n");
        lab.root(&format!("scontrol create reservation=m users=root start=now duration=60 {scope}"));
        let job = lab.submit("-p worker");
        wait_for_words("the maintenance m", || job.why());
        lab.let_the_controller_look(2);
        assert!(lab.workers().is_empty());

        lab.run(&["scale", "worker", "1"]);
        wait_for_words("joined as", || lab.log(lab.workers()[0].id));
        lab.let_the_controller_look(4);
        assert_eq!(job.state(), "PENDING", "{scope}");
        lab.root("scontrol delete reservation=m");
        job.completes(1);
    }
}

#[test]
fn an_overlapping_booking_shares_the_vm_of_the_first() {
    let lab = Lab::up(&elastic(1));
    book(&lab, "--nodes 1 --duration 20");
    lab.root("oneburst reserve --pool worker --name o --nodes 1 --duration 10 --users researcher --flags overlap");
    assert_eq!(lab.user("srun --reservation=o hostname 2>/dev/null"), wait_until_filled(&lab, &[])[0]);
}

#[test]
fn a_flex_booking_lets_its_job_boot_more_and_a_magnetic_one_draws_jobs_in() {
    let lab = Lab::up(&elastic(3));
    book(&lab, "--nodes 1 --duration 20 --flags 'flex, magnetic'");
    let booked = wait_until_filled(&lab, &[]).remove(0);
    wait_until("the node to open", || lab.nodes().iter().any(|node| node.state == "reserved"));
    assert_eq!(lab.user("srun --time=1 hostname 2>/dev/null"), booked);
    assert_eq!(lab.user("srun --reservation=b -N2 hostname 2>/dev/null | wc -l"), "2");
}

#[test]
fn a_floating_reservation_keeps_long_jobs_off_its_node_and_does_not_keep_the_vm() {
    let lab = with_workers(1, |lab| {
        let node = lab.workers().remove(0).hostname;
        lab.root(&format!("{CREATE} start=now+2minutes flags=time_float nodes={node}"));
        assert_ne!(lab.root("cd /; srun --time=30 hostname 2>/dev/null"), node);
    });
    lab.wait_for_no_workers();
    lab.let_the_controller_look(2);
    assert!(reservation(&lab, "r").is_some() && lab.workers().is_empty());
}

#[test]
fn slurm_replaces_a_dead_node_of_a_replace_reservation_with_one_that_exists() {
    let lab = Lab::up(&(elastic(3) + "min = 2\n"));
    lab.root(&format!("{CREATE} start=now nodecnt=1 flags=replace_down"));
    let first = nodes_of(&lab, "r").remove(0);
    lab.act("kill", &first);
    wait_until("another node", || {
        nodes_of(&lab, "r") != [&*first] && lab.nodes().iter().all(|node| node.name != first)
    });
    assert_eq!(lab.user("srun --reservation=r hostname"), nodes_of(&lab, "r")[0]);
}

#[tag(not_in_ci)]
#[test]
fn a_booking_that_is_purged_after_its_last_job_lets_its_vm_go() {
    let lab = Lab::up(&elastic(1));
    book(&lab, "--nodes 1 --duration 60 --flags purge_comp=0:20");
    lab.user("srun --reservation=b true");
    wait_until("the purge", || reservation(&lab, "b").is_none());
    lab.wait_for_no_workers();
}
