//! `oneburst usage`, the budget and schedules.

use oneburst_tests::{Lab, wait_for_words, wait_until};

/// A VM costs 1 a second.
const PRICED: &str = "[pools.worker]\nmax = 3\nprice = 3600\n";

fn apply(lab: &Lab, text: &str) {
    lab.configure(text);
    lab.root("oneburst config apply");
}

#[test]
fn past_the_budget_only_the_running_job_costs_and_raising_it_starts_the_queue_again() {
    let lab = Lab::up(&format!("{PRICED}min = 2\nidle_timeout = '1h'\n"));
    let running = lab.submit("--exclusive");
    let busy = running.wait_for_start(1);
    let spent = lab.status()["spending"]["month_cost"].as_f64().unwrap();
    apply(&lab, &format!("budget.monthly = {}", spent + 10.0));
    wait_for_words("budget", || lab.problems());
    wait_until("the idle VM to go", || lab.workers().into_iter().map(|vm| vm.hostname).eq([busy.clone()]));

    let waiting = lab.submit("");
    wait_for_words("budget for the month is spent", || waiting.why());
    lab.reboot_controller("reboot");
    running.completes(1);
    lab.wait_for_no_workers();
    lab.let_the_controller_look(2);
    assert_eq!((lab.workers_ever().len(), waiting.state().as_str()), (2, "PENDING"));

    apply(&lab, "budget.monthly = '100000'");
    waiting.completes(1);
    lab.wait_for_idle(2);
    assert_eq!(lab.problems(), "");
}

#[test]
fn usage_names_the_user_and_the_account_and_shows_boot_and_idle_time_apart() {
    let lab = Lab::up(&format!("{PRICED}idle_timeout = '4s'\n"));
    let job = lab.submit("--account=physics");
    job.wait_for_start(1);
    lab.let_the_controller_look(3);
    job.completes(1);
    lab.wait_for_no_workers();
    let names = |by: &str| {
        let rows = lab.usage(&format!("--by {by}"))["rows"].take();
        Vec::from_iter(rows.as_array().unwrap().iter().map(|row| row["name"].as_str().unwrap().to_owned())).join(" ")
    };
    wait_until("the idle time to be saved", || names("user") == "researcher (idle) (boot)");
    assert_eq!([names("account"), names("pool")], ["physics (idle) (boot)", "worker"]);
    let total = lab.usage("")["total"].take();
    assert!((total["cost"].as_f64().unwrap() - total["vm_hours"].as_f64().unwrap() * 3600.0).abs() < 1e-6, "{total}");
    assert!(lab.user("oneburst usage").contains("VM-HOURS"));
    assert!(
        lab.user("oneburst usage --csv").starts_with("pool,vm_hours,busy_hours,idle_hours,boot_hours,cost\nworker,")
    );

    apply(&lab, "slurm.PrivateData = 'usage'");
    wait_for_words("only root can see the usage", || lab.user("oneburst usage 2>&1 || true"));
}

#[test]
fn a_schedule_keeps_vms_in_its_hours_only() {
    let schedule = |days_ahead: u32, lab: &Lab| {
        let day = |offset: u32| lab.root(&format!("date -u -d '+{} days' +%a", days_ahead + offset));
        let when = format!("{}-{} 00:00-24:00", day(0), day(1));
        apply(lab, &format!("[[pools.worker.schedule]]\nwhen = '{when}'\nmin = 2\n"));
    };
    let lab = Lab::up(&crate::elastic(3));
    schedule(0, &lab);
    lab.wait_for_idle(2);
    schedule(3, &lab);
    lab.wait_for_no_workers();
}
