//! The dashboard's page, in real Chromium.

use std::path::Path;

use oneburst_tests::browser::{Browser, Tunnel};
use oneburst_tests::{Lab, wait_for_words, wait_until};
use serde_json::json;
use test_tag::tag;

use crate::dashboard::cluster;
use crate::{elastic, fixed};

const HOSTILE: &str = "<script>document.title=\"taken\"</script>";

/// Leaves the picture where a developer can look at it.
fn kept(name: &str, picture: Vec<u8>) -> Vec<u8> {
    std::fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("dashboard-{name}.png")), &picture).unwrap();
    picture
}

#[test]
fn a_job_named_script_stays_text_in_light_and_dark() {
    let lab = Lab::up(&elastic(1));
    let (tunnel, running) = (Tunnel::to(&lab), lab.submit("--exclusive"));
    let node = running.wait_for_start(1);
    lab.submit(&format!("--job-name='{HOSTILE}'"));
    lab.submit("--begin=2099-01-02T03:04:05");
    let mut browser = Browser::open(&tunnel);
    let jobs = wait_for_words("Deferred until 2099-01-02 at 03:04:05 UTC", || browser.text("#jobs"));
    assert!(jobs.contains(HOSTILE) && jobs.contains("is at its max of 1"), "{jobs}");
    browser.wait_for_a_refresh();
    let page = browser.evaluate("document.documentElement.outerHTML").as_str().unwrap().to_owned();
    assert!(page.contains("<title>one: healthy</title>") && page.matches("<script").count() == 1, "{page}");
    assert!(page.contains(&node) && page.contains("VM-hours") && !page.contains('`'), "{page}");
    assert!(page.contains("role=\"alert\" hidden"), "the refresh has failed: {page}");
    assert!(!page.contains("://"), "something is loaded from elsewhere: {page}");
    assert_ne!(kept("light", browser.picture("light")), kept("dark", browser.picture("dark")));

    lab.root(&format!("scontrol update nodename={node} state=drain reason=fan"));
    let pool = wait_for_words("fan", || browser.text("main"));
    assert!(pool.contains("1 busy") && pool.contains("0 idle"), "{pool}");

    browser.set_width(380);
    kept("narrow", browser.picture("light"));
    let overflows = "[document.documentElement, ...document.querySelectorAll('.scroll')]
        .filter(it => it.scrollWidth > it.clientWidth + 1).length";
    assert_eq!(browser.evaluate(overflows), 0);
    assert!(browser.evaluate("document.querySelector('#jobs .prose').clientWidth").as_u64() > Some(280));
}

#[tag(needs_emulator)]
#[test]
fn a_thousand_vms_without_a_host_fit_the_page_and_one_screen_of_status() {
    let lab = Lab::up(&elastic(1000));
    let tunnel = Tunnel::to(&lab);
    lab.fault("no-capacity on");
    lab.submit("--array=1-1000 --exclusive");
    wait_until("the VMs to be listed", || cluster(&tunnel)["nodes"].as_array().unwrap().len() == 1000);
    let mut browser = Browser::open(&tunnel);
    browser.wait_for("document.querySelectorAll('.cells i').length == 1000");
    kept("thousand", browser.picture("light"));
    assert!(lab.status_text().lines().count() < 24);
}

#[test]
fn demand_that_no_host_has_room_for_shows_with_its_pool() {
    let lab = Lab::up(&elastic(3));
    let tunnel = Tunnel::to(&lab);
    lab.wait_for_no_workers();
    lab.fault("no-capacity on");
    lab.submit("-N3");
    let mut browser = Browser::open(&tunnel);
    wait_for_words("pool worker has 3 VMs that no host has room for", || browser.text("#problems"));
    assert!(browser.text("#pool-worker").contains("3 more in demand"));
    wait_until("the chart to show the gap", || {
        let shown = cluster(&tunnel);
        let latest = shown["history"][0]["samples"].as_array().unwrap().last().cloned().unwrap_or_default();
        latest["demand"].as_f64() > latest["vms"].as_f64().map(|vms| vms + 1.0)
    });
}

#[test]
fn a_refresh_keeps_the_selection_the_focus_and_the_scrolling_and_every_row_can_be_reached() {
    let lab = Lab::up(&fixed(1));
    let tunnel = Tunnel::to(&lab);
    lab.user("for n in $(seq 205); do sbatch -Q --hold -J job-$n- --wrap true; done");
    let step = r#"{"at_ms":1,"what":"step &","reason":"a test"}"#;
    lab.root(&format!("(echo; seq 60 | sed 's/.*/{step}/') >>/var/lib/oneburst/events.jsonl"));
    let mut browser = Browser::open(&tunnel);
    wait_for_words("1 to 200 of 205", || browser.text("#jobs h2"));
    browser.evaluate(
        "const scroller = document.querySelector('#jobs .scroll');
         document.styleSheets[0].insertRule('#jobs table { min-width: 3000px }'); scroller.scrollLeft = 40;
         document.querySelector('#jobs nav a').focus();
         getSelection().selectAllChildren(document.querySelector('#jobs .typed'))",
    );
    let reader = "[String(getSelection()), document.activeElement.innerText, document.querySelector('#jobs .scroll').scrollLeft]";
    assert_eq!(browser.evaluate(reader), json!(["job-1-", "Later in line", 40]));
    lab.submit("--hold");
    wait_for_words("1 to 200 of 206", || browser.text("#jobs h2"));
    assert_eq!(browser.evaluate(reader), json!(["job-1-", "Later in line", 40]));

    browser.evaluate("document.activeElement.click()");
    assert!(wait_for_words("201 to 206 of 206", || browser.text("#jobs")).contains("job-205-"));
    assert!(browser.text("#events h2").contains("1 to 50 of 6"));
    browser.evaluate("document.querySelector('#events nav a').click()");
    wait_for_words("step 1\t", || browser.text("#events"));
    browser.evaluate("const form = document.querySelector('form'); form.q.value = 'JOB-203-'; form.submit()");
    browser.wait_for("document.querySelectorAll('#jobs .typed').length == 1");
    assert_eq!(browser.text("#jobs .typed"), "job-203-");
}

#[test]
fn the_page_claims_nothing_that_it_does_not_know() {
    let lab = Lab::up(&fixed(1));
    let tunnel = Tunnel::to(&lab);
    lab.submit("--hold");
    let mut browser = Browser::open(&tunnel);
    wait_for_words("healthy", || browser.text(".verdict"));

    lab.signal("controller", "STOP", "slurmctld$");
    let page = wait_for_words("The number of jobs is unknown", || browser.text("main"));
    assert!(page.contains("Unknown, since Slurm has not answered") && !page.contains("0 booting"), "{page}");
    assert_ne!(browser.text(".verdict"), "healthy");
    lab.signal("controller", "CONT", "slurmctld$");
    wait_for_words("0 running, 1 waiting", || browser.text("header"));

    lab.configure("dashboard.token = 'sixteen-letters-long'");
    lab.root("oneburst config apply");
    wait_for_words("token is refused", || browser.text("#lost"));
    assert_eq!(browser.text(".verdict"), "unknown");
    lab.configure("");
    lab.root("oneburst config apply");
    wait_for_words("healthy", || browser.text(".verdict"));

    drop(lab);
    wait_for_words("does not answer", || browser.text("#lost"));
    assert_eq!(browser.evaluate("[document.title, document.querySelector('.good')]"), json!(["one: unknown", null]));
}
