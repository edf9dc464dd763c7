//! The programs and plugins that the site has slurmd and srun run, and whether a VM will have each.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use oneburst_cluster::{Attach, Config};

use super::site_conf::{Line, SiteConf, read_plain};

/// Without one of these, a job fails or its node is drained.
pub const JOB_PROGRAM_KEYS: [&str; 6] = ["Prolog", "Epilog", "TaskProlog", "TaskEpilog", "SrunProlog", "SrunEpilog"];
/// These look after a machine, and a VM does without any that it lacks.
pub const UPKEEP_PROGRAM_KEYS: [&str; 2] = ["HealthCheckProgram", "UnkillableStepProgram"];
/// These are in job_container.conf. Without one, a job fails.
pub const CONTAINER_PROGRAM_KEYS: [&str; 3] = ["InitScript", "CloneNSScript", "CloneNSEpilog"];
pub const CONTAINER_CONF: &str = "job_container.conf";

const MAX_STACK_FILES: usize = 256;
const LONGEST_STACK_FILE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnVms {
    Present,
    LeftOut,
    Lacking,
}

pub fn on_vms(path: &str, config: &Config, attach: &Attach) -> OnVms {
    let path = Path::new(path);
    let inputs = [("ONEAPP_SLURM_NFS_HOME", "/home"), ("ONEAPP_SLURM_NFS_SCRATCH", "/scratch")].into_iter();
    let by_inputs = inputs.filter(|(name, _)| config.inputs.get(*name).is_some_and(|value| value.contains(":/")));
    let mut present = (attach.copy.iter().chain(&attach.in_image).chain(config.mounts.iter().map(|mount| &mount.path)))
        .map(PathBuf::as_path)
        .chain(by_inputs.map(|(_, place)| place).chain(["/bin/true", "/usr/bin/true"]).map(Path::new));
    if attach.leave_out.iter().any(|left_out| path.starts_with(left_out)) {
        OnVms::LeftOut
    } else if present.any(|there| path.starts_with(there)) {
        OnVms::Present
    } else {
        OnVms::Lacking
    }
}

/// Whether a setting names a script beside slurm.conf, which a configless Slurm serves to its nodes.
pub fn is_served(key: &str, value: &str) -> bool {
    JOB_PROGRAM_KEYS[..2].iter().any(|known| known.eq_ignore_ascii_case(key))
        && !value.is_empty()
        && !value.contains('/')
}

/// A line for `[attach]` that gives a key these paths.
pub fn setting_with_paths(key: &str, paths: impl Iterator<Item = PathBuf>) -> String {
    format!("{key} = {}", serde_json::json!(paths.collect::<BTreeSet<_>>())).replace("\",\"", "\", \"")
}

/// The site's plugin for private folders, such as `tmpfs`. Slurm 25.11 renamed its key.
pub fn container_plugin(site: &SiteConf) -> Option<&str> {
    site.get("NamespaceType").or(site.get("JobContainerType"))?.rsplit('/').next()
}

/// The lines of job_container.conf and its includes that apply to VMs, if the site's plugin reads that file.
pub fn container_lines(config: &Config, site: &SiteConf) -> anyhow::Result<Vec<Line>> {
    let path = site.path.with_file_name(CONTAINER_CONF);
    if container_plugin(site) != Some("tmpfs") || !path.exists() {
        return Ok(Vec::new());
    }
    let is_a_vm = |node: &String| config.pools.keys().any(|pool| pool.names_node(node));
    let mut lines = SiteConf::read(&path)?.lines;
    lines.retain(|line| !line.is("NodeName") || line.hosts("NodeName").iter().any(is_a_vm));
    Ok(lines)
}

/// One line of plugstack.conf.
pub struct SpankPlugin {
    pub is_required: bool,
    pub path: String,
    pub line: String,
}

/// The site's SPANK plugins, and the files that list them.
#[derive(Default)]
pub struct PlugStack {
    pub plugins: Vec<SpankPlugin>,
    pub files: Vec<PathBuf>,
}

impl PlugStack {
    pub fn read(site: &SiteConf) -> anyhow::Result<Self> {
        let file = site.path.with_file_name("").join(site.get("PlugStackConfig").unwrap_or("plugstack.conf"));
        let mut stack = Self::default();
        if file.exists() {
            stack.add(&file)?;
        }
        Ok(stack)
    }

    fn add(&mut self, file: &Path) -> anyhow::Result<()> {
        ensure!(self.files.len() < MAX_STACK_FILES, "{} includes itself, or too many files", file.display());
        self.files.push(file.to_owned());
        for line in String::from_utf8_lossy(&read_plain(file, LONGEST_STACK_FILE)?).lines() {
            let line = line.split('#').next().unwrap_or_default().trim();
            let [kind, path, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { continue };
            if kind.eq_ignore_ascii_case("include") {
                let matches = glob::glob(&file.with_file_name("").join(path).to_string_lossy())?;
                matches.flatten().try_for_each(|included| self.add(&included))?;
            } else {
                let is_required = kind.eq_ignore_ascii_case("required");
                self.plugins.push(SpankPlugin { is_required, path: path.to_owned(), line: line.to_owned() });
            }
        }
        Ok(())
    }
}
