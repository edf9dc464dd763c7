//! oneburst as a user gets it. `make test-install` runs this.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use oneburst_vm_tests::program::{attempt, run};
use oneburst_vm_tests::{built, checkout};
use tempfile::TempDir;

const BUILD_LIMIT: Duration = Duration::from_secs(3600);
const PROGRAMS: [&str; 3] = ["oneburst", "oneburst-worker", "oneburst-lab"];

#[test]
fn the_packages_programs_run_a_job_in_the_lab() {
    let root = unpacked();
    runs_a_job(&root.path().join("usr/bin"), "from-package", vec![checkout()]);
}

#[test]
fn the_package_has_man_pages_and_completions_for_both_agents() {
    let root = unpacked();
    let share = root.path().join("usr/share");
    for (program, command) in [("oneburst", "status"), ("oneburst-worker", "leave")] {
        for file in [
            format!("man/man1/{program}.1.gz"),
            format!("bash-completion/completions/{program}"),
            format!("zsh/vendor-completions/_{program}"),
            format!("fish/vendor_completions.d/{program}.fish"),
        ] {
            assert!(run(Command::new("zcat").arg("--force").arg(share.join(&file))).contains(command), "{file}");
        }
        assert!(share.join(format!("man/man1/{program}-{command}.1.gz")).exists());
    }
}

/// Cargo takes the last commit, not the working tree.
#[test]
fn programs_that_cargo_installs_from_git_run_a_job_in_the_lab() {
    let root = tempfile::tempdir().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["install", "--locked", "--debug", "--git", &format!("file://{}", checkout().display())]);
    cargo.arg("--root").arg(root.path()).arg("--target-dir").arg(checkout().join("target/install")).args(PROGRAMS);
    let outcome = attempt(cargo.current_dir(root.path()), b"", BUILD_LIMIT);
    assert!(outcome.succeeded, "{}", outcome.stderr);

    let cargo_home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(std::env::home_dir()?.join(".cargo"))).expect("Cargo has a home");
    runs_a_job(&root.path().join("bin"), "from-git", vec![checkout(), cargo_home.join("git")]);
}

fn unpacked() -> TempDir {
    let root = tempfile::tempdir().unwrap();
    run(Command::new("dpkg-deb").arg("--extract").arg(built("deb/oneburst.deb", "deb")).arg(root.path()));
    root
}

/// The lab runs with empty folders in place of `sources`, so that a program which needs them fails.
fn runs_a_job(programs: &Path, name: &str, sources: Vec<PathBuf>) {
    let lab = |arguments: &[&str]| {
        let mut command = Command::new(programs.join("oneburst-lab"));
        command.args(arguments).current_dir(programs).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command.env("ONEBURST_LAB", format!("{name}-{}", std::process::id()));
        run(command.env("ONEBURST_LAB_OWNER", std::process::id().to_string()))
    };
    let try_out = || {
        hide(&sources);
        lab(&["up"]);
        let hosts = lab(&["ssh", "--", "srun", "-N2", "hostname"]);
        lab(&["down"]);
        hosts
    };
    let hosts = std::thread::scope(|scope| scope.spawn(try_out).join()).expect("the lab works");
    assert_eq!(hosts.lines().filter(|host| host.starts_with("worker-")).count(), 2, "{hosts}");
}

/// Only the calling thread and its children see the change.
fn hide(folders: &[PathBuf]) {
    unshare(CloneFlags::CLONE_NEWNS).expect("making a mount namespace takes root");
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
    for folder in folders {
        mount(Some("empty"), folder, Some("tmpfs"), MsFlags::MS_RDONLY, None::<&str>).unwrap();
    }
}
