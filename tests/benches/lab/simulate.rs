//! How the time and the memory of `oneburst simulate` grow with the history, which `TRACE` names.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use oneburst_tests::Lab;

use crate::report;

pub fn whole_against_a_tenth() {
    let Some(trace) = std::env::var_os("TRACE").filter(|trace| !trace.is_empty()) else {
        return println!("`simulate` is not measured: name a log in the Standard Workload Format with TRACE=FILE");
    };
    let text = String::from_utf8(Command::new("zcat").arg("--force").arg(trace).output().unwrap().stdout).unwrap();
    let rows: Vec<_> = text.lines().filter(|line| !line.starts_with(';')).collect();
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("cluster.toml"), "[pools.worker]\nmax = 64\n").unwrap();
    let [(time, memory), (tenths_time, tenths_memory)] = [rows.len(), rows.len() / 10].map(|count| {
        std::fs::write(dir.path().join("jobs"), rows[..count].join("\n")).unwrap();
        measure(dir.path())
    });
    report(
        &format!("`simulate` of {} jobs, against the first tenth", rows.len()),
        time,
        tenths_time,
        "s",
        "at most 12x",
    );
    report("Its memory", memory, tenths_memory, "MiB", "at most 12x");
}

/// The seconds, and the most resident MiB.
fn measure(dir: &Path) -> (f64, f64) {
    let mut command = Command::new(Lab::programs().join("oneburst"));
    command.current_dir(dir).args(["simulate", "cluster.toml", "jobs"]).stdout(Stdio::null()).stderr(Stdio::null());
    let began = Instant::now();
    let mut child = command.spawn().unwrap();
    let mut kib = 0.0;
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
        kib = peak.unwrap_or(kib);
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(child.wait().unwrap().success());
    (began.elapsed().as_secs_f64(), kib / 1024.0)
}
