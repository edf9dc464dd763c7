//! Installs a VM's `packages` and runs its `setup` script, each once, unless a boot has undone the script's work.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use oneburst_model::program::{Command, command};
use oneburst_model::software::{FAILURE, Package, Software};
use oneburst_model::{printable, roughly};
use ssh_key::sha2::{Digest, Sha256};

use crate::daemon::systemd;
use crate::files::{self, Access, PRIVATE, PRIVATE_DIR};
use crate::guest::system;
use crate::{Error, LOG_DIR, RUN_DIR, Result};

/// Holds each step as a script, and a copy of it named `.done` once it has succeeded. It belongs to the VM's own disk.
const DIR: &str = "/var/lib/oneburst-software";
const SETUP: &str = "setup";
const EXECUTABLE: Access = Access { mode: 0o700, owner: None };
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// As much of the output as a line of `status` has room for.
const SHOWN_CHARACTERS: usize = 180;
/// Stands between a failure and the step's last output. The comma before it becomes a semicolon in a VM's attributes.
const BEFORE_OUTPUT: &str = " after: ";

/// Runs the script `$1` unless it has succeeded before, and adds its output to the file `$2`. A step can outlive the
/// agent that began it, so this, and not the agent, waits for that and records the success.
const RUN_ONCE: &str = r#"exec >>"$2" 2>&1 9>"$1.lock"; flock 9; [ "$(cat "$1")" = "$(cat "$1.done" 2>/dev/null)" ] && exit
cp "$1" "$1.running" && "$1.running" 9>&- && mv "$1.running" "$1.done""#;

struct Step {
    name: &'static str,
    script: String,
}

pub fn log_file() -> PathBuf {
    Path::new(LOG_DIR).join("software.log")
}

fn failure_file() -> PathBuf {
    Path::new(RUN_DIR).join("software-failure.json")
}

/// Why this software could not be installed. It is not tried again until it changes or the VM boots.
pub fn failure_of(software: &Software) -> Option<String> {
    let (tried, failure): (Software, String) = serde_json::from_slice(&std::fs::read(failure_file()).ok()?).ok()?;
    (tried == *software).then_some(failure)
}

/// A sentence that may end in a failure of [`install`], less the step's output. A script may print a licence key or a
/// password, so only root is to see that.
pub fn without_output(sentence: &str) -> Cow<'_, str> {
    let output = sentence.find(FAILURE).and_then(|failure| Some(failure + sentence[failure..].find(BEFORE_OUTPUT)?));
    match output {
        Some(output) => {
            let failure = sentence[..output].trim_end_matches([',', ';']);
            format!("{failure}. Root sees its last output in `oneburst status`").into()
        }
        None => sentence.into(),
    }
}

pub fn is_installed(software: &Software) -> bool {
    steps(software).iter().all(Step::is_done)
}

pub async fn install(software: &Software) -> Result<()> {
    if let Some(failure) = failure_of(software) {
        return Err(Error::Unfit(failure));
    }
    let (began, limit) = (Instant::now(), Duration::from_secs(software.seconds));
    for step in steps(software).iter().filter(|step| !step.is_done()) {
        tracing::info!("running `{}`, with its output in {}", step.name, log_file().display());
        let mut command = step.prepare(limit.saturating_sub(began.elapsed())).await?;
        let ended = run_as_group(&mut command, limit.saturating_sub(began.elapsed())).await;
        let how = match ended.map_err(Error::on("run", step.path()))? {
            _ if step.is_done() => continue,
            Some(code) if began.elapsed() < limit => format!("exited with {code}"),
            _ if began.elapsed() < limit => "was killed".to_owned(),
            _ => format!("did not end within its setup_timeout of {}", roughly(limit)),
        };
        let failure = format!("{FAILURE}: `{}` {how},{BEFORE_OUTPUT}{}", step.name, end_of_output(SHOWN_CHARACTERS));
        files::write(failure_file(), serde_json::json!([software, failure]).to_string(), PRIVATE)?;
        return Err(Error::Unfit(failure));
    }
    Ok(())
}

/// Has the `setup` script run again after the next boot, if it has run on this VM and not only in its image. The record of
/// its success moves to a folder that a boot empties, and leaves a link behind.
pub fn repeat_setup_after_a_boot() -> Result<()> {
    let script = Path::new(DIR).join(SETUP);
    let record = script.with_extension("done");
    if !script.exists() || record.is_symlink() || !record.exists() {
        return Ok(());
    }
    let until_boot = Path::new(RUN_DIR).join("setup.done");
    files::write(&until_boot, std::fs::read(&record).map_err(Error::on("read", &record))?, PRIVATE)?;
    let link = script.with_extension("link");
    std::fs::remove_file(&link).ok();
    let linked = std::os::unix::fs::symlink(&until_boot, &link).and_then(|()| std::fs::rename(&link, &record));
    linked.map_err(Error::on("replace", &record))
}

/// The mount points that nothing would mount again after a boot, as the kernel writes them.
pub fn transient_mounts() -> BTreeSet<String> {
    let lasting = mount_points_in(&system::read("/etc/fstab"));
    // These come and go with sessions and units.
    let of_systemd = ["/run/user/", "/run/credentials/", "/run/rpc_pipefs", "/proc/", "/sys/"];
    let is_systemds = |path: &str| of_systemd.iter().any(|folder| path.starts_with(folder));
    let mut mounts = mount_points_in(&system::read("/proc/self/mounts"));
    mounts.retain(|path| !lasting.contains(path) && !is_systemds(path));
    mounts
}

/// `table` is in the format of fstab.
fn mount_points_in(table: &str) -> BTreeSet<String> {
    let entries = table.lines().filter(|line| !line.trim_start().starts_with('#'));
    entries.filter_map(|line| Some(line.split_whitespace().nth(1)?.trim_end_matches('/').to_owned())).collect()
}

/// The last lines that the steps wrote, as one.
fn end_of_output(characters: usize) -> String {
    let mut bytes = Vec::new();
    if let Ok(mut log) = std::fs::File::open(log_file()) {
        // A shorter file is read from its start.
        log.seek(SeekFrom::End(-(characters as i64))).ok();
        log.take(characters as u64).read_to_end(&mut bytes).ok();
    }
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()).collect();
    if lines.is_empty() { "no output".to_owned() } else { printable(&lines.join(" | ")) }
}

fn steps(software: &Software) -> Vec<Step> {
    let packages =
        (!software.packages.is_empty()).then(|| Step { name: "packages", script: installer(&software.packages) });
    packages.into_iter().chain(software.script.clone().map(|script| Step { name: SETUP, script })).collect()
}

/// A package's name holds no quote. `dpkg --configure` finishes an installation that a power cut has interrupted.
fn installer(packages: &[Package]) -> String {
    let names: String = packages.iter().map(|name| format!(" '{name}'")).collect();
    format!(
        "#!/bin/sh -e
command -v apt-get >/dev/null || exec dnf install --assumeyes --quiet --setopt=install_weak_deps=False{names}
[ \"$(dpkg-query --show --showformat='${{db:Status-Status}}\\n'{names} 2>&1 | sort -u)\" != installed ] || exit 0
apt='apt-get --quiet --yes -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300 -o Dpkg::Options::=--force-confold'
dpkg --configure --pending || true
$apt update
$apt install --no-install-recommends --no-upgrade --no-remove{names}
"
    )
}

impl Step {
    fn path(&self) -> PathBuf {
        Path::new(DIR).join(self.name)
    }

    fn is_done(&self) -> bool {
        match std::fs::read_to_string(self.path().with_extension("done")) {
            Ok(done) => done.trim_end() == self.script.trim_end(),
            // An image that was built with the script has only its digest.
            Err(_) => {
                system::read(self.path().with_extension("in-image")).trim()
                    == format!("{:x}", Sha256::digest(&self.script))
            }
        }
    }

    /// Under systemd the agent may not write to `/usr`, so the step is a unit.
    async fn prepare(&self, limit: Duration) -> Result<Command> {
        files::make_dir(DIR, PRIVATE_DIR)?;
        files::write(self.path(), &self.script, EXECUTABLE)?;
        files::append(log_file(), PRIVATE)?;
        let mut program = command("env");
        if systemd::is_present() {
            let time_limit = format!("--property=RuntimeMaxSec={}", limit.as_secs() + 1);
            program =
                systemd::run_command(["--quiet", "--collect", "--wait", "--expand-environment=no", &time_limit]).await;
            program.arg("env");
        }
        let environment = [&format!("PATH={PATH}"), "HOME=/root", "LANG=C.UTF-8", "DEBIAN_FRONTEND=noninteractive"];
        let runner = Path::new(DIR).join("run-once");
        files::write(&runner, RUN_ONCE, PRIVATE)?;
        program.arg("-i").args(environment).arg("sh").args([runner, self.path(), log_file()]);
        Ok(program)
    }
}

/// The exit code, or `None` if it was killed, as its whole process group is at the limit.
async fn run_as_group(command: &mut Command, limit: Duration) -> std::io::Result<Option<i32>> {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).kill_on_drop(false).spawn()?;
    let group = child.id().map(|id| Pid::from_raw(id as i32));
    match tokio::time::timeout(limit, child.wait()).await {
        Ok(status) => Ok(status?.code()),
        Err(_) => {
            group.map(|group| killpg(group, Signal::SIGKILL)).transpose()?;
            child.wait().await.map(|_| None)
        }
    }
}
