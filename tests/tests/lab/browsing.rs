//! The dashboard's page and that of `oneburst simulate`, in real Chromium.

use std::path::Path;
use std::process::Command;

use oneburst_tests::browser::{Browser, Tunnel};
use oneburst_tests::{Lab, wait_for_words, wait_until};
use serde_json::json;
use test_tag::tag;

use crate::dashboard::cluster;
use crate::{elastic, fixed};

const HOSTILE: &str = "<script>document.title=\"taken\"</script>";

/// Leaves the picture where a developer can look at it.
fn kept(name: &str, picture: Vec<u8>) -> Vec<u8> {
    std::fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("page-{name}.png")), &picture).unwrap();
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
    assert!(pool.contains("1 busy (1 draining)") && pool.contains("0 idle"), "{pool}");
    assert!(browser.text("#troubled").contains("busy, draining"), "{pool}");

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
    let pool = browser.text("#pool-worker");
    assert!(
        ["3 more in demand", "3 waiting for a host", "0 booting"].iter().all(|words| pool.contains(words)),
        "{pool}"
    );
    let nodes = wait_for_words("no host has room for it", || browser.text("#troubled"));
    assert!(nodes.contains("waiting for a host") && !nodes.contains("booting"), "{nodes}");
    kept("no-host", browser.picture("light"));
    wait_until("the chart to show the gap", || {
        let shown = cluster(&tunnel);
        let latest = shown["history"][0]["samples"].as_array().unwrap().last().cloned().unwrap_or_default();
        latest["demand"].as_f64() > latest["vms"].as_f64().map(|vms| vms + 1.0)
    });
}

#[tag(not_in_ci)]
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

    browser.visit("/");
    let id = browser.evaluate(
        "getSelection().selectAllChildren(document.querySelectorAll('#jobs .name')[14]); String(getSelection())",
    );
    lab.user("scancel $(squeue --noheader --format=%i --sort=i | head -n 10)");
    browser.wait_for("document.querySelector('#jobs .typed').innerText == 'job-11-'");
    let selected = "[String(getSelection()), getSelection().anchorNode.parentNode.cells[1].innerText]";
    assert_eq!(browser.evaluate(selected), json!([id, "job-15-"]));

    // A job that is let go has the highest priority, so its row moves to the top.
    let id = id.as_str().unwrap();
    lab.user(&format!("scontrol update jobid={id} starttime=now+1days; scontrol release {id}"));
    browser.wait_for("document.querySelector('#jobs .typed').innerText == 'job-15-'");
    assert_eq!(browser.evaluate(selected), json!([id, "job-15-"]));
}

#[tag(not_in_ci)]
#[test]
fn the_page_claims_nothing_that_it_does_not_know() {
    let lab = Lab::up(&fixed(1));
    let tunnel = Tunnel::to(&lab);
    let mut browser = Browser::open(&tunnel);
    let only_job = lab.submit("--hold");
    wait_for_words("Held", || browser.text("#jobs"));
    lab.user(&format!("scontrol release {}", only_job.id));
    wait_until("the job to be shown as running", || {
        let page = tunnel.get("/");
        assert!(!page.contains("Slurm shows none"), "{page}");
        page.contains("1 running, 0 waiting")
    });
    only_job.completes(1);

    lab.user("for n in $(seq 40); do sbatch -Q --hold --wrap true; done");
    wait_for_words("0 running, 40 waiting", || browser.text("header"));
    browser.wait_for("document.querySelectorAll('#jobs .name').length == 40");
    wait_for_words("healthy", || browser.text(".verdict"));
    browser.evaluate(
        "document.querySelector('summary').click();
         const list = document.querySelector('#jobs .scroll'); list.focus(); list.scrollTop = 300",
    );
    let reader = "[document.querySelector('details').open, document.activeElement == list, list.scrollTop]";
    lab.signal("controller", "STOP", "slurmctld$");
    let page = wait_for_words("The number of jobs is unknown", || browser.text("main"));
    assert!(page.contains("Unknown, since Slurm has not answered") && page.contains("1 VM when last known"), "{page}");
    browser.wait_for_a_refresh();
    assert_eq!(browser.evaluate(reader), json!([true, true, 300]));
    assert_eq!(
        browser.evaluate("document.querySelector('.key').matches('.outdated') && list.matches('.outdated')"),
        true
    );
    assert_ne!(browser.text(".verdict"), "healthy");
    kept("stalled", browser.picture("light"));
    lab.signal("controller", "CONT", "slurmctld$");
    wait_for_words("0 running, 40 waiting", || browser.text("header"));
    assert_eq!(browser.evaluate(reader), json!([true, true, 300]));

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
    let claims = browser.text("header") + &browser.text("#pools");
    assert!(claims.contains("was read at ") && !claims.contains(" ago") && !claims.contains("\nnow"), "{claims}");
    kept("lost", browser.picture("light"));
}

#[test]
fn the_page_has_the_cost_and_each_cloud_and_finds_what_it_shows_and_the_job_log_can_be_replayed() {
    let file = "[clouds.home]\n[clouds.partner]\n[budget]\nmonthly = 50000\n[pools.worker]\nmax = 2\nprice = 3600\n";
    let lab = Lab::up(file);
    let tunnel = Tunnel::to(&lab);
    let running = ["home", "partner"].map(|cloud| lab.submit(&format!("--exclusive -C {cloud} -J 'a|b NodeCnt=9'")));
    let [at_home, at_partner] = running.each_ref().map(|job| job.wait_for_start(1));
    let array = lab.submit("--hold --array=1-40");
    let failure = r#"{"at_ms":1,"what":"a step","reason":"a test","outcome":"failed","cause":"no"}"#;
    lab.root(&format!("(echo; echo '{failure}') >>/var/lib/oneburst/events.jsonl"));
    let mut browser = Browser::open(&tunnel);
    wait_for_words("2 running, 40 waiting", || browser.text("header"));
    browser.wait_for("parseFloat(document.querySelector('#cost b').innerText) > 0");
    let header = browser.text("header");
    assert!(header.contains(", of a budget of 50000.00.") && !header.contains("Service"), "{header}");
    assert!(browser.text("#pool-worker p").contains("1 in home, 1 in partner"));
    assert_eq!(browser.text("#pool-worker em"), "");

    let found = |browser: &mut Browser, words: &str, section: &str| {
        browser.visit(&format!("/?q={}", words.replace(' ', "+")));
        browser.text(section)
    };
    let nodes = found(&mut browser, "busy", "details");
    assert!(nodes.contains(&at_home) && nodes.contains(&at_partner), "{nodes}");
    let listed = cluster(&tunnel)["nodes"].take();
    let vm = listed.as_array().unwrap().iter().find(|node| node["cloud"] == "home").unwrap()["cloud_vm"].clone();
    let nodes = found(&mut browser, &format!("VM {vm} in home"), "details");
    assert!(nodes.contains(&at_home) && !nodes.contains(&at_partner), "{nodes}");
    assert!(found(&mut browser, "failed", "#events").contains("a step"));
    assert!(found(&mut browser, &format!("{}_17", array.id), "#jobs").contains("_[1-40]"));
    assert!(found(&mut browser, &format!("{}_41", array.id), "#jobs").contains("None matches"));

    browser.visit("/");
    lab.fault("gate-down on --cloud partner");
    assert_eq!(wait_for_words("cannot", || browser.text("#pool-worker em")), "cloud partner cannot be read");
    let nodes = browser.text("#troubled");
    assert!(nodes.contains(&at_partner) && nodes.contains("partner cannot be read") && !nodes.contains(&at_home));
    kept("clouds", browser.picture("light"));
    browser.set_width(380);
    kept("clouds-narrow", browser.picture("dark"));

    lab.user(&format!("scancel {}", array.id));
    running.iter().for_each(|job| job.completes(1));
    lab.root(&format!("printf '{file}' >/tmp/cluster.toml"));
    let replay = lab.root("oneburst simulate /tmp/cluster.toml /var/log/oneburst/jobs.log --json");
    let replay: serde_json::Value = serde_json::from_str(&replay).unwrap();
    assert_eq!(replay["runs"][0]["jobs"], 2, "{replay}");
    assert_eq!(replay["skipped"], json!([{ "cause": "it never started", "lines": [1] }]));
}

#[test]
fn the_simulations_page_marks_runs_that_left_jobs_out_and_hides_nothing_even_on_a_phone() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("cluster.toml"), "[pools.worker]\nmax = 8\nprice = 0.25\n").unwrap();
    let row =
        |job: u32| format!("{job} {} -1 {} {}\n", job * 400, 100 + job * 37 % 900, [1, 4, 4, 12][job as usize % 4]);
    std::fs::write(dir.path().join("jobs"), (0..60).map(row).collect::<String>()).unwrap();
    // The runs that differ only in `park_by` have the same figures.
    let words = "simulate cluster.toml jobs --html page.html --vary pools.worker.max=1,4,8 \
                 --vary pools.worker.park_by=suspend,poweroff";
    let output =
        Command::new(Lab::programs().join("oneburst")).current_dir(&dir).args(words.split(' ')).output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let mut browser = Browser::open_file(&dir.path().join("page.html"));
    for (width, scheme) in [(1200, "light"), (360, "dark")] {
        browser.set_width(width);
        kept(&format!("simulate-{width}"), browser.picture(scheme));
        for plot in ["#cost", "#waits"] {
            let badges = browser.evaluate(&format!(
                "[...document.querySelectorAll('{plot} .badge')].map((badge) => {{
                    badge.scrollIntoView({{ block: 'center' }});
                    const {{ x, y }} = badge.querySelector('circle').getBoundingClientRect();
                    const isOnTop = ([right, down]) => badge.contains(document.elementFromPoint(x + right, y + down));
                    const isSeen = [[10, 2], [2, 10], [18, 10], [10, 18]].every(isOnTop);
                    return [badge.querySelector('text').textContent, badge.matches('.partial'), isSeen];
                }})"
            ));
            let expected = [("3", true), ("4", true), ("5", false), ("6", false), ("8", true), ("9", false)];
            assert_eq!(
                badges,
                json!(expected.map(|(number, is_partial)| (number, is_partial, true))),
                "{plot} {width}"
            );
        }
        let cut_off = "[...document.querySelectorAll('td, text')].map(it => it.getBoundingClientRect())
            .filter(it => it.left < 0 || it.right > innerWidth).length";
        assert_eq!(browser.evaluate(cut_off), 0, "{width}");
    }
    assert!(browser.text(".legend").contains("without 15 jobs"));
}
