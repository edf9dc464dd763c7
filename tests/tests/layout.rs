//! Rules of the code's layout that the compiler does not hold.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().to_owned()
}

fn files(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { files(&path, extension) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

/// Every Rust file under `dir`, with its text.
fn sources(dir: &Path) -> Vec<(PathBuf, String)> {
    files(dir, "rs").into_iter().map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

/// The packages that are linked into one, itself included, when it is built alone.
fn dependencies(package: &str) -> BTreeSet<String> {
    let options = ["tree", "--locked", "--offline", "--edges=normal", "--prefix=none", "--package", package];
    let output = Command::new(env!("CARGO")).args(options).current_dir(root()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

#[test]
fn the_planner_has_no_runtime_no_io_no_clock_and_no_word_of_oneflow() {
    let used = dependencies("oneburst-planner");
    assert!(used.contains("oneburst-slurm"));
    for package in ["tokio", "reqwest", "oneburst-appliance", "oneburst-onegate", "oneburst-opennebula"] {
        assert!(!used.contains(package), "the planner depends on {package}");
    }
    let io = ["std::fs", "std::process", "std::env", "Tcp", "Udp", "ToSocketAddrs", "SystemTime", "Instant"];
    let oneflow = ["OneFlow", "ServiceState", "WARNING", "SCALING"];
    for (path, text) in sources(&root().join("crates/planner/src")) {
        for word in io.iter().chain(&oneflow) {
            assert!(!text.contains(word), "{} has {word}", path.display());
        }
    }
}

#[test]
fn the_agents_do_not_link_each_other_and_the_worker_links_no_server_code() {
    let controller = dependencies("oneburst");
    assert!(!controller.contains("oneburst-worker"));
    let worker = dependencies("oneburst-worker");
    for package in ["oneburst", "oneburst-services", "oneburst-planner", "oneburst-opennebula", "axum", "rcgen"] {
        assert!(controller.contains(package), "the controller no longer has {package}");
        assert!(!worker.contains(package), "the worker links {package}");
    }
}

/// Each call by which the programs can change Slurm, a worker's VM or the exports, with the files that may have it.
///
/// The types do the rest: only a `SlurmWriter` has the commands that change Slurm, and the agent's executor and its
/// handle on slurmctld are private to `agent::apply`.
const WRITERS: [(&str, &[&str]); 12] = [
    (
        "SlurmWriter::new(",
        &[
            "controller/src/agent/apply/steps.rs",
            // For reconfigures, under methods that take the handle on slurmctld.
            "controller/src/slurmctld/attached/mod.rs",
            "controller/src/slurmctld/managed.rs",
            // Commands that an administrator runs by hand.
            "controller/src/commands/attach.rs",
            "controller/src/commands/detach.rs",
            "controller/src/commands/reserve.rs",
            "crates/services/src/backup/mod.rs",
            // The worker's two writes.
            "worker-agent/src/gpu_drain.rs",
            "worker-agent/src/leave.rs",
        ],
    ),
    // The two commands only read through their handles.
    (
        "Slurmctld::open(mode",
        &[
            "controller/src/agent/apply/supervisor.rs",
            "controller/src/commands/config.rs",
            "controller/src/commands/plan.rs",
        ],
    ),
    (".order_registration(vm)", &["controller/src/agent/apply/steps.rs"]),
    ("services.export(", &["controller/src/agent/apply/steps.rs"]),
    (".unexport(", &["controller/src/agent/apply/steps.rs"]),
    ("workers.fence(", &["controller/src/agent/apply/steps.rs"]),
    ("Executor::new(", &["controller/src/agent/apply/mod.rs"]),
    ("provider.send(", &["controller/src/provider/executor.rs"]),
    // What the providers do to send a request.
    ("gate.scale(", &["controller/src/provider/oneflow/mod.rs"]),
    ("gate.act(", &["controller/src/provider/oneflow/mod.rs"]),
    (".act_on_vm(", &["controller/src/provider/direct/requests.rs"]),
    (
        ".terminate_hard(",
        &[
            "controller/src/provider/direct/requests.rs",
            // For `oneburst detach`.
            "controller/src/provider/direct/account.rs",
            // Controllers, which the planner does not know.
            "controller/src/provider/direct/standby/pass.rs",
        ],
    ),
];

#[test]
fn only_apply_changes_slurm_the_cloud_or_the_exports_but_for_the_workers_two_writes() {
    let folders = ["controller/src", "worker-agent/src", "appliance/src", "crates/services/src"];
    // Without white space, so that a call is found however it is wrapped.
    let code = |(path, text): (PathBuf, String)| (path, text.split_whitespace().collect::<String>());
    let sources: Vec<_> = folders.iter().flat_map(|folder| sources(&root().join(folder))).map(code).collect();
    for (call, allowed) in WRITERS {
        let callers = sources.iter().filter(|(path, text)| !path.ends_with("tests.rs") && text.contains(call));
        let callers: BTreeSet<_> = callers.map(|(path, _)| path.clone()).collect();
        assert_eq!(callers, allowed.iter().map(|path| root().join(path)).collect(), "the files that have {call}");
    }
}

/// The anchor that a heading gets.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase();
    words.chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c)).collect::<String>().replace(' ', "-")
}

#[test]
fn every_link_and_every_source_file_that_the_manual_names_exists() {
    let mut pages = files(&root().join("docs"), "md");
    pages.extend(["README.md", "CHANGELOG.md"].map(|name| root().join(name)));
    assert!(pages.len() > 20);
    for page in pages {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_section = || {
                let text = std::fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == section)
            };
            assert!(target.exists() && (section.is_empty() || has_section()), "{} links to {link}", page.display());
        }
        for path in text.split('`').filter(|code| code.contains("/src/") && !code.contains(' ')) {
            assert!(root().join(path).exists(), "{} names {path}", page.display());
        }
    }
}

/// Red Hat's release 8 has systemd 239. Each of these has been looked up in that release's table of settings.
const KNOWN_TO_SYSTEMD_239: &str = "After Before CapabilityBoundingSet ConditionPathExists Conflicts DefaultDependencies \
    Description Documentation ExecStart ExecStop JobRunningTimeoutSec LimitCORE LockPersonality NoNewPrivileges PrivateTmp \
    ProtectControlGroups ProtectKernelModules ProtectKernelTunables ProtectSystem ReadWritePaths RefuseManualStop \
    RemainAfterExit Restart RestartSec RestrictAddressFamilies RestrictRealtime StandardError StartLimitIntervalSec \
    SyslogIdentifier SystemCallArchitectures TimeoutStartSec TimeoutStopSec WantedBy Wants WatchdogSec \
    CPUWeight KillMode=process Type=notify Type=oneshot Type=simple";

#[test]
fn the_units_use_nothing_that_came_after_systemd_239() {
    let units = ["service", "conf"].map(|extension| files(&root().join("appliance/package"), extension)).concat();
    assert!(units.iter().any(|path| path.ends_with("oneburst-attached.service")));
    for path in units {
        for line in std::fs::read_to_string(&path).unwrap().lines().filter(|line| line.starts_with(char::is_alphabetic))
        {
            let is_known =
                KNOWN_TO_SYSTEMD_239.split(' ').any(|known| known == line || line.starts_with(&format!("{known}=")));
            assert!(is_known, "{} has {line}", path.display());
        }
    }
}
