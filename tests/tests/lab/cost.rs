//! `oneburst usage`, the budget and schedules.

use std::time::UNIX_EPOCH;

use oneburst_tests::{Lab, wait_for_words, wait_until};
use serde_json::Value;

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
fn a_bill_is_the_same_on_a_login_node_and_outlives_its_pool_its_user_and_the_cluster() {
    let file = "[clouds.home]\nendpoint = 'http://10.77.0.1:2633/RPC2'\n[login]\n\
                [pools.old]\nmin = 1\nmax = 1\nprice = 3600\n";
    let lab = Lab::up(file);
    let figure = |row: &Value, key: &str| row[key].as_f64().unwrap_or_default();
    let seconds = |row: &Value| figure(row, "vm_hours") * 3600.0;

    // The pool is renamed under a job, and another is added whose VM parks.
    let job = lab.submit("");
    job.wait_for_start(1);
    let new_pools = "pools.old.remove = true\npools.new = { min = 1, max = 1, price = 7200 }\n\
                     pools.nap = { max = 1, parked = 1, idle_timeout = '1s', price = 0, parked_price = 360 }\n";
    apply(&lab, new_pools);
    let before = seconds(&lab.usage_of_pool("old").0);
    wait_until("the old pool's VM to be charged on", || seconds(&lab.usage_of_pool("old").0) > before + 1.0);
    job.completes(1);
    wait_until("the old pool's VM to go", || lab.workers().iter().all(|vm| vm.role != "old"));
    wait_until("a parked VM to be charged", || figure(&lab.usage_of_pool("nap").0, "parked_hours") > 0.0);
    let (parked, _) = lab.usage_of_pool("nap");
    assert!((figure(&parked, "cost") - figure(&parked, "parked_hours") * 360.0).abs() < 1e-6, "{parked}");

    let login_node = lab.workers().into_iter().find(|vm| vm.role == "login").unwrap().id;
    let on_the_login_node = |user: &str| {
        lab.on(login_node, &format!("runuser -u {user} -- oneburst usage --since 1d --by user --csv 2>&1 || true"))
    };
    let row_of_the_user = |csv: String| csv.lines().find(|line| line.starts_with("researcher,")).map(str::to_owned);
    let on_the_controller = || row_of_the_user(lab.root("oneburst usage --since 1d --by user --csv"));
    wait_until("the login node to show the controller's figures", || {
        row_of_the_user(on_the_login_node("researcher")).is_some_and(|row| Some(row) == on_the_controller())
    });
    apply(&lab, &format!("{new_pools}slurm.PrivateData = 'usage'\n"));
    wait_for_words("only root can see the usage", || on_the_login_node("researcher"));
    assert!(row_of_the_user(on_the_login_node("root")).is_some());

    // The pool `new` keeps its VM, and gets no other after the next deploy.
    let last_pools = "pools.old.remove = true\npools.new = { max = 1, idle_timeout = '1h', price = 7200 }\n";
    apply(&lab, last_pools);
    let ((old, _), (new, counted_until_ms)) = (lab.usage_of_pool("old"), lab.usage_of_pool("new"));
    assert!((figure(&old, "cost") - seconds(&old)).abs() < 1e-6, "{old}");
    let vm = lab.workers().into_iter().find(|vm| vm.role == "new").unwrap().id;
    assert!(lab.on_the_workstation("destroy --yes", file).status.success());
    let ended_ms = lab.workers_ever().into_iter().find(|known| known.id == vm).unwrap().ended_ms.unwrap();
    // Half of this is more than the cloud's whole seconds can explain.
    let downtime_ms = 10_000;
    wait_until("the cluster to have been gone", || {
        UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 > ended_ms + downtime_ms
    });
    lab.deploy("--yes", file);
    wait_until("the record to have no gap", || {
        !lab.root("cat /var/lib/oneburst/usage/open.json").contains(&format!("\"id\":{vm}}}"))
    });
    let (ended, _) = lab.usage_of_pool("new");
    let expected = seconds(&new) + (ended_ms - counted_until_ms) as f64 / 1000.0;
    assert!((seconds(&ended) - expected).abs() < 3.0, "{ended} is to have {expected} s");
    assert!((figure(&ended, "cost") - 2.0 * seconds(&ended)).abs() < 1e-6, "{ended}");
    assert_eq!(lab.usage_of_pool("old").0, old);

    let row = on_the_controller();
    wait_for_words("researcher", || lab.root("cat /var/lib/oneburst/usage/names.json"));
    lab.root("sed -i s/^researcher:/successor:/ /etc/passwd");
    assert!(row.is_some() && on_the_controller() == row);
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
    lab.configure("[[pools.worker.schedule]]\nwhen = 'Mon-Fri 9-5'\nmin = 2\n");
    assert!(lab.refusal("oneburst config apply").contains("ambiguous: write 09:00-17:00"));
}
