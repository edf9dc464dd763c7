//! The dashboard, its JSON and its metrics, and `status` as a program reads it.

use oneburst_tests::browser::Tunnel;
use oneburst_tests::{Lab, wait_for, wait_for_words, wait_until};
use serde_json::Value;

use crate::{elastic, fixed};

pub fn cluster(tunnel: &Tunnel) -> Value {
    serde_json::from_str(&tunnel.get("/api/v1/cluster")).unwrap()
}

#[test]
fn health_and_the_exit_code_of_status_follow_the_cluster_and_every_alert_has_its_metrics() {
    let lab = Lab::up(&(elastic(2) + "min = 1\n[budget]\nmonthly = 100\n"));
    let tunnel = Tunnel::to(&lab);
    let exit_code = || lab.attempt(&["exec", "controller", "--", "oneburst", "status"]).status.code();
    wait_until("health", || tunnel.ask("GET /healthz", "") == (200, "healthy\n".into()) && exit_code() == Some(0));
    let metrics = wait_for_words("oneburst_pool_vms{pool=\"worker\",state=\"idle\"} 1", || tunnel.get("/metrics"));
    let rules = include_str!("../../../appliance/package/alerts.yml");
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    // A cluster that is to have no standby lacks that metric, so that its alert stays quiet.
    assert!(!metrics.contains("oneburst_standby_ready"));
    for metric in words.filter(|word| word.starts_with("oneburst_") && *word != "oneburst_standby_ready") {
        assert!(metrics.lines().any(|line| line.split([' ', '{']).next() == Some(metric)), "no {metric}");
    }

    lab.fault("gate-down on");
    wait_until("trouble", || tunnel.ask("GET /healthz", "") == (503, "degraded\n".into()) && exit_code() == Some(3));
    let frames = lab.user("oneburst status --watch --json | head -n 2");
    assert_eq!(frames.lines().filter(|frame| frame.contains("\"healthy\":false")).count(), 2);
}

#[test]
fn it_is_read_only_bounded_and_for_loopback_unless_it_has_a_token() {
    let lab = Lab::up(&fixed(1));
    let tunnel = Tunnel::to(&lab);
    assert_eq!(tunnel.ask("POST /", "").0, 405);
    assert_eq!(tunnel.ask("GET /", "Host: elsewhere.example\r\n").0, 403);
    assert!([431, 0].contains(&tunnel.ask("GET /", &format!("Cookie: {}\r\n", "x".repeat(40_000))).0));
    let worker = lab.workers().remove(0).id;
    let reach = "bash -c 'exec 3<>/dev/tcp/slurm-one-controller/8817' 2>/dev/null && echo open || echo closed";
    assert_eq!(lab.on(worker, reach), "closed");

    let configure = |lines: &str| {
        lab.root(&format!("mkdir -p /etc/oneburst; printf '[dashboard]\\n{lines}' >/etc/oneburst/config.toml"));
        lab.root("oneburst config apply 2>&1 || true")
    };
    assert!(configure("listen = \"0.0.0.0\"").contains("needs a `dashboard.token`"));
    let applied = configure("listen = \"0.0.0.0\"\\ntoken = \"sixteen-letters-long\"");
    wait_until("the token to be asked for", || tunnel.ask("GET /metrics", "").0 == 401);
    assert_eq!(lab.on(worker, reach), "open");
    for (login, status) in
        [("Bearer sixteen-letters-long", 200), ("Basic eDpzaXh0ZWVuLWxldHRlcnMtbG9uZw==", 200), ("Bearer sixteen", 401)]
    {
        assert_eq!(tunnel.ask("GET /", &format!("Authorization: {login}\r\n")).0, status, "{login}");
    }
    let readable = lab.user("grep -rls sixteen-letters /run/oneburst /var/lib/oneburst /var/log /etc/slurm || true");
    assert!(!(applied + &lab.log("controller")).contains("sixteen-letters") && readable.is_empty(), "{readable}");
}

#[test]
fn what_slurm_keeps_private_is_not_shown() {
    let lab = Lab::up(&(elastic(1) + "[slurm]\nPrivateData = \"jobs,nodes,reservations\"\n"));
    let tunnel = Tunnel::to(&lab);
    lab.root(
        "oneburst reserve --pool worker --name secret-class --nodes 1 --start now+9days --duration 5 --users root",
    );
    let node = lab.submit("--exclusive --time=5").wait_for_start(1);
    lab.submit("--job-name=secret-plan --time=5");
    let shown = wait_for("the job to be counted", || Some(cluster(&tunnel)).filter(|it| it["pending_jobs"] == 1));
    for text in [shown.to_string(), tunnel.get("/"), tunnel.get("/metrics")] {
        assert!(text.contains("worker") && !text.contains("secret") && !text.contains(&node), "{text}");
    }
}
