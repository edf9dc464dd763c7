//! Gives the VMs' files to a real slurmd: this host's, in a root folder that holds only what a VM would have.
//!
//! It has no network and no cgroups, and cannot write outside that root. It is of the site's release, so it does not
//! tell what an older image makes of the files. Each VM asks its own Slurm that.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use oneburst_appliance::LOCAL_GRES_FILE;
use oneburst_appliance::files::{self, Access, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::process::find_program;
use oneburst_cluster::Attach;
use oneburst_model::site_slurm::{CONF_DIR, SLURM_CONF, SiteFile};

use super::finding::{Finding, Level};
use super::site_conf::SiteConf;
use super::vm_conf::VmConf;
use crate::config::is_one_of;
use crate::slurmctld::trial::{self, Launch, Network, Outcome, START_TIMEOUT, Trial, without_keys};
use crate::store::attachment::Attachment;

const TOPIC: &str = "slurmd";
const NODE: &str = "trial";
const RUNNING_MESSAGE: &str = "slurmd started on";
const MUNGE_SOCKETS: [&str; 2] = ["/run/munge/munge.socket.2", "/usr/local/var/run/munge/munge.socket.2"];

/// What every image has too. The trial gets this host's, read-only.
const SYSTEM_PATHS: [&str; 7] =
    ["/dev/null", "/dev/urandom", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl", "/etc/pki", "/usr/share"];
/// The same, under `/`, `/usr`, `/usr/local`, and wherever Slurm is installed.
const PROGRAM_FOLDERS: [&str; 5] = ["bin", "sbin", "lib", "lib64", "libexec"];

/// Settings that need cgroups, that run a program at the start, or with which slurmd would not log that it runs.
const UNTRIED_KEYS: [&str; 7] = [
    "HealthCheckProgram",
    "JobAcctGatherType",
    "ProctrackType",
    "SlurmdDebug",
    "SlurmdSyslogDebug",
    "TaskPlugin",
    "TaskPluginParam",
];
/// The settings without which slurmd would not start, whatever else the files say.
const ESSENTIAL_KEYS: [&str; 5] = ["AuthType", "ClusterName", "CredType", "PluginDir", "SlurmctldHost"];

/// Makes `root` of the folder `files`, and of the paths in the list `shared`. It is a file system of its own, since
/// the scratch folder may not allow programs.
const MAKE_ROOT: &str = r#"
mkdir -p root && mount --no-mtab -t tmpfs -o mode=755 trial root && cp -a files/. root || exit
mkdir -p root/{proc,run,sys,tmp,var/log,var/spool/slurmd} && ln -sfn ../run root/var/run || exit
mount --no-mtab -t proc proc root/proc || exit
mount --no-mtab -t sysfs -o ro sysfs root/sys 2>/dev/null
while IFS= read -r path; do
    if [ -d "$path" ]; then mkdir -p "root$path"; else mkdir -p "root${path%/*}" && touch "root$path"; fi
    mount --no-mtab --bind -o ro "$path" "root$path" || exit
done <shared
"#;

pub async fn finding(conf: &VmConf, attach: &Attach, site: &SiteConf, attachment: &Attachment) -> Option<Finding> {
    let objection = match objection(conf, site, attachment).await {
        Ok(objection) => objection?,
        Err(cause) => {
            let problem = format!("the VMs' files were not tried on a slurmd: {cause:#}");
            let advice = "If the first VM cannot use them, `oneburst status` will say why.";
            return Some(Finding::new(Level::Note, TOPIC, problem).advising(advice));
        }
    };
    // The trial has none of the files that `in_image` names, nor the certificates that may come with a TLS plugin.
    let image_has_more = attach.in_image.iter().any(|entry| entry.is_absolute() || entry.starts_with("tls"));
    let level = if image_has_more { Level::Warning } else { Level::Obstacle };
    let advice =
        "Correct the setting, or send VMs what they lack with `copy`. If the image has it, name it in `in_image`.";
    Some(Finding::new(level, TOPIC, format!("slurmd does not start with the VMs' files: {objection}")).advising(advice))
}

/// Why slurmd ends. The error says why that cannot be told.
async fn objection(conf: &VmConf, site: &SiteConf, attachment: &Attachment) -> anyhow::Result<Option<String>> {
    let sbin = attachment.bin.as_ref().map(|bin| bin.with_file_name("sbin"));
    let slurmd = find_program("slurmd", sbin.as_deref()).context("this host has none")?;
    let settings = conf.settings.join("\n");

    let whole = Root::new(&slurmd, site, &without_keys(&settings, |key| is_one_of(key, &UNTRIED_KEYS))?)?;
    whole.add_files(conf)?;
    let Some(objection) = whole.start().await? else { return Ok(None) };
    if objection.replace("cgroup.conf", "").contains("cgroup") {
        bail!("a trial has no cgroups, and slurmd says: {objection}");
    }
    let bare = Root::new(&slurmd, site, &without_keys(&settings, |key| !is_one_of(key, &ESSENTIAL_KEYS))?)?;
    if let Some(cause) = bare.start().await? {
        bail!("this host's does not start in a trial even without them: {cause}");
    }
    Ok(Some(objection))
}

/// The root folder of one trial.
struct Root<'a> {
    trial: Trial,
    slurmd: &'a Path,
}

impl<'a> Root<'a> {
    fn new(slurmd: &'a Path, site: &SiteConf, settings: &str) -> anyhow::Result<Self> {
        let root = Self { trial: Trial::new(&std::env::temp_dir(), "root")?, slurmd };
        let mut slurm_conf = format!("{settings}ProctrackType=proctrack/pgid\n");
        let mut shared = shared_paths(slurmd, site);
        root.write(LOCAL_GRES_FILE, b"", PUBLIC)?;
        if site.uses_auth_slurm() {
            trial::write_key(&root.path_of(&Path::new(CONF_DIR).join("slurm.key")))?;
        } else if let Some(socket) = site.munge_socket() {
            slurm_conf += &format!("AuthInfo=socket={socket}\n");
            shared.push(socket.into());
        } else {
            shared.extend(MUNGE_SOCKETS.map(PathBuf::from));
        }
        root.write(SLURM_CONF, slurm_conf.as_bytes(), PUBLIC)?;
        root.write(Path::new(CONF_DIR).join("cgroup.conf"), b"CgroupPlugin=disabled\n", PUBLIC)?;
        root.write("/etc/passwd", b"root:x:0:0::/:/bin/sh\n", PUBLIC)?;
        root.write("/etc/group", b"root:x:0:\n", PUBLIC)?;
        let host = nix::unistd::gethostname()?;
        root.write("/etc/hosts", format!("127.0.0.2 {NODE} {}\n", host.to_string_lossy()).as_bytes(), PUBLIC)?;
        let lines = shared.iter().filter(|path| path.is_absolute() && path.exists());
        root.trial.write("shared", &lines.map(|path| format!("{}\n", path.display())).collect::<String>())?;
        Ok(root)
    }

    fn add_files(&self, conf: &VmConf) -> anyhow::Result<()> {
        for (folder, mode) in conf.paths.folders_on(NODE) {
            files::make_dir(self.path_of(&folder), Access { mode, owner: None })?;
        }
        for SiteFile { path, mode, content } in &conf.files {
            let text = String::from_utf8_lossy(content);
            let content = match path.strip_prefix(CONF_DIR).ok().and_then(Path::to_str) {
                Some("cgroup.conf") => format!("{text}CgroupPlugin=disabled\n").into_bytes(),
                Some("plugstack.conf") => lines_of_copied_plugins(&text, conf).into_bytes(),
                _ => content.clone(),
            };
            self.write(path, &content, Access { mode: *mode, owner: None })?;
        }
        Ok(())
    }

    /// Where a path of the VM's is laid out. A `..` in it is left out, so that it cannot lead out of the root.
    fn path_of(&self, on_a_vm: &Path) -> PathBuf {
        let names = on_a_vm.components().filter(|part| matches!(part, std::path::Component::Normal(_)));
        self.trial.folder().join("files").join(names.collect::<PathBuf>())
    }

    fn write(&self, on_a_vm: impl AsRef<Path>, content: &[u8], access: Access) -> anyhow::Result<()> {
        let path = self.path_of(on_a_vm.as_ref());
        if let Some(folder) = path.parent().filter(|folder| !folder.exists()) {
            files::make_dir(folder, PUBLIC_DIR)?;
        }
        Ok(files::write(path, content, access).map(drop)?)
    }

    /// Returns slurmd's last errors if it has ended.
    async fn start(&self) -> anyhow::Result<Option<String>> {
        let mut command: Vec<OsString> =
            ["chroot", "root", "env", &format!("SLURM_CONF={SLURM_CONF}")].map(Into::into).into();
        command.push(self.slurmd.into());
        command.extend(["-D", "-Z", "-N", NODE, "-f", SLURM_CONF].map(OsString::from));
        let launch = Launch { set_up: MAKE_ROOT, name: "chroot", command, running_message: RUNNING_MESSAGE };
        match self.trial.launch(launch, Network::Isolated, START_TIMEOUT).await? {
            Outcome::Running { .. } => Ok(None),
            Outcome::Failed(errors) if errors.is_empty() => Ok(Some("it logs no error".to_owned())),
            Outcome::Failed(errors) => Ok(Some(errors[errors.len().saturating_sub(3)..].join("; "))),
            Outcome::Impossible(cause) => bail!("this host allows no namespaces for it: {cause}"),
        }
    }
}

/// The system's programs and libraries, and Slurm's.
fn shared_paths(slurmd: &Path, site: &SiteConf) -> Vec<PathBuf> {
    let usual = ["/", "/usr", "/usr/local"].map(Path::new);
    let own = slurmd.ancestors().nth(2).filter(|prefix| !usual.contains(prefix));
    let prefixes = usual.into_iter().chain(own);
    let mut paths: Vec<_> = prefixes.flat_map(|prefix| PROGRAM_FOLDERS.map(|name| prefix.join(name))).collect();
    paths.extend(SYSTEM_PATHS.map(PathBuf::from));
    paths.extend(site.get("PluginDir").into_iter().flat_map(|dirs| dirs.split(':')).map(PathBuf::from));
    paths
}

/// Any other SPANK plugin is the image's, or on a mount.
fn lines_of_copied_plugins(plugstack: &str, conf: &VmConf) -> String {
    let is_copied = |path: &str| conf.files.iter().any(|file| file.path == Path::new(path));
    let lines = plugstack.lines().filter(|line| line.split_whitespace().nth(1).is_some_and(is_copied));
    lines.flat_map(|line| [line, "\n"]).collect()
}
