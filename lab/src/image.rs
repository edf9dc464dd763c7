//! The Debian root under every VM: built once, then never changed.

use std::io::{BufRead, BufReader, IsTerminal};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use nix::sys::prctl;
use nix::sys::signal::Signal;

use crate::vm::{RESEARCHER, RESEARCHER_ID, WORKER_HOST_KEY, mounts};
use crate::{files, process};

const CACHE: &str = "/var/cache/oneburst-lab";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const BUILD_LIMIT: Duration = Duration::from_secs(30 * 60);

/// The cluster; the lab's own tools; the directory; accounting; MPI.
const PACKAGES: [&str; 5] = [
    "libpam-slurm-adopt,munge,slurm-client,slurmctld,slurmd",
    "iproute2,libfaketime,logrotate,nftables,openssh-client,openssh-server,openssl,procps",
    "ldap-utils,libnss-sss,libpam-sss,slapd,sssd-ldap",
    "mariadb-server,slurm-wlm-mysql-plugin,slurmdbd",
    "gcc,libc6-dev,libopenmpi-dev,openmpi-bin",
];

/// What installing leaves behind that belongs to one machine, or that the agents must prove they can make.
const LEFTOVERS: [&str; 11] = [
    "etc/hostname",
    "etc/munge/munge.key",
    "etc/resolv.conf",
    "etc/slurm/plugstack.conf",
    "etc/slurm/slurm.conf",
    "etc/ssh/ssh_host_ecdsa_key",
    "etc/ssh/ssh_host_ecdsa_key.pub",
    "etc/ssh/ssh_host_ed25519_key",
    "etc/ssh/ssh_host_ed25519_key.pub",
    "etc/ssh/ssh_host_rsa_key",
    "etc/ssh/ssh_host_rsa_key.pub",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Suite {
    /// Debian 13, with Slurm 24.11
    Trixie,
    /// Debian 14, with Slurm 26.05
    Forky,
}

impl Suite {
    fn name(self) -> &'static str {
        match self {
            Self::Trixie => "trixie",
            Self::Forky => "forky",
        }
    }
}

pub struct Mirror<'a> {
    /// `None` leaves it to mmdebstrap.
    pub url: Option<&'a str>,
    pub is_snapshot: bool,
}

fn arguments(suite: Suite) -> Vec<String> {
    let mut arguments = vec![
        "--mode=root".to_owned(),
        "--variant=apt".to_owned(),
        "--format=directory".to_owned(),
        "--skip=chroot/mount/dev,chroot/mount/sys".to_owned(),
        format!("--include={}", PACKAGES.join(",")),
        "--dpkgopt=force-unsafe-io".to_owned(),
        "--dpkgopt=path-exclude=/usr/share/doc/*".to_owned(),
        "--dpkgopt=path-exclude=/usr/share/locale/*".to_owned(),
        format!(r#"--customize-hook=chroot "$1" useradd -M -U -u {RESEARCHER_ID} -s /bin/bash {RESEARCHER}"#),
        format!(r#"--customize-hook=chroot "$1" ssh-keygen -q -t ed25519 -N '' -C worker -f {WORKER_HOST_KEY}"#),
    ];
    if suite == Suite::Forky {
        // Until it is released, forky loses a package now and then, as it has SSSD. Only such a one comes from sid.
        let add_sid = r#"--setup-hook=sed -i '1{p;s/ forky / sid /}' "$1/etc/apt/sources.list""#;
        arguments.extend([add_sid, r#"--aptopt=APT::Default-Release "forky""#].map(str::to_owned));
        // Earlier suites have it in every installation.
        arguments.push("--include=mount".to_owned());
    }
    arguments.push(suite.name().to_owned());
    arguments
}

/// FNV-1a, because the standard library's hash may change from one Rust release to the next.
fn fingerprint(recipe: &str) -> u64 {
    recipe.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// The root's path. It is built first if the cache has none of this recipe.
pub fn prepare(suite: Suite, mirror: &Mirror) -> Result<PathBuf> {
    let cache = Path::new(CACHE);
    let recipe = [arguments(suite).join("\n"), LEFTOVERS.join("\n")].concat();
    let root = cache.join(format!("{}-{:016x}", suite.name(), fingerprint(&recipe)));
    if root.is_dir() {
        return Ok(root);
    }
    // The root holds setuid programs that get no updates.
    files::make_dir(cache, 0o700)?;
    let mut waiting = Some("Waiting for another oneburst-lab to build the root file system.");
    let _lock = files::lock(&cache.join("lock"), BUILD_LIMIT, || {
        waiting.take().inspect(|message| eprintln!("{message}"));
    })?;
    if !root.is_dir() {
        let unfinished = cache.join("unfinished");
        files::remove_tree(&unfinished)?;
        bootstrap(&unfinished, suite, mirror)?;
        LEFTOVERS.iter().try_for_each(|path| files::remove(unfinished.join(path)))?;
        // Otherwise a power cut could leave a root that has its name but not its files.
        nix::unistd::syncfs(std::fs::File::open(&unfinished)?)?;
        std::fs::rename(&unfinished, &root).with_context(|| format!("cannot make {}", root.display()))?;
    }
    Ok(root)
}

fn bootstrap(target: &Path, suite: Suite, mirror: &Mirror) -> Result<()> {
    let absent =
        [("mmdebstrap", which::which("mmdebstrap").is_err()), ("debian-archive-keyring", !Path::new(KEYRING).exists())];
    let absent: Vec<_> = absent.iter().filter(|(_, absent)| *absent).map(|(package, _)| *package).collect();
    ensure!(absent.is_empty(), "cannot build the lab's root file system: run `apt-get install {}`", absent.join(" "));
    eprintln!(
        "Building the lab's root of Debian {} in {CACHE}. This is done once, and takes a few minutes.",
        suite.name()
    );

    let (messages, writer) = std::io::pipe()?;
    let mut command = Command::new("mmdebstrap");
    command.args(mirror.is_snapshot.then_some(r#"--aptopt=Acquire::Check-Valid-Until "false""#));
    command.args(arguments(suite)).arg("--").arg(target).args(mirror.url);
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    // In namespaces of its own, the build leaves no mount or process behind, however it ends.
    // SAFETY: the closure makes system calls only.
    unsafe { command.pre_exec(|| Ok(mounts::detach().and_then(|()| prctl::set_pdeathsig(Signal::SIGKILL))?)) };
    let build = std::thread::spawn(move || {
        let mut child = process::spawn_first(move || command.spawn()).context("cannot start mmdebstrap")?;
        process::wait(&mut child, "mmdebstrap", BUILD_LIMIT)
    });
    let said = show_progress(messages);
    let Ok(status) = build.join() else { bail!("the thread that runs mmdebstrap panicked") };
    ensure!(
        status?.success(),
        "mmdebstrap failed:\n{}\nIf it cannot reach Debian's mirror, name another with --mirror. If it does not know \
         the suite's signing key, update debian-archive-keyring. If the mirror is a snapshot, say so with \
         --snapshot.",
        said[said.len().saturating_sub(20)..].join("\n")
    );
    Ok(())
}

/// Shows each stage as mmdebstrap reaches it, and returns all that it said.
fn show_progress(messages: impl std::io::Read) -> Vec<String> {
    let spinner = std::io::stderr().is_terminal().then(ProgressBar::new_spinner);
    spinner.iter().for_each(|spinner| spinner.enable_steady_tick(Duration::from_millis(120)));
    let mut said = Vec::new();
    for line in BufReader::new(messages).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        match (line.strip_prefix("I: ").filter(|stage| stage.ends_with("...")), &spinner) {
            (Some(stage), Some(spinner)) => spinner.set_message(stage.to_owned()),
            (Some(stage), None) => eprintln!("  {stage}"),
            (None, _) => {}
        }
        said.push(line);
    }
    spinner.iter().for_each(ProgressBar::finish_and_clear);
    said
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_key_is_the_same_in_every_build() {
        assert_eq!(fingerprint("a"), 0xaf63_dc4c_8601_ec8c);
        assert_ne!(fingerprint("munge,slurmd"), fingerprint("munge,slurmd,slapd"));
    }
}
