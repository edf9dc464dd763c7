//! Finds the site's slurmctld among this host's processes, and the commands that go with it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oneburst_appliance::files;
use oneburst_cluster::Attach;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(u32);

impl Process {
    pub fn find(slurm_user: &str) -> Option<Self> {
        Self::all(slurm_user).next()
    }

    /// There are two for a moment after a reconfigure. Any user can name a process slurmctld, and root is going to run
    /// the programs beside one of these. So each must be root's or `slurm_user`'s.
    pub fn all(slurm_user: &str) -> impl Iterator<Item = Self> + use<> {
        let uid = slurm_user.parse().ok().or_else(|| Some(files::user(slurm_user).ok()?.uid.as_raw()));
        let pids = std::fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        pids.map(Self).filter(move |process| process.real_uid().is_some_and(|own| own == 0 || Some(own) == uid))
    }

    pub fn is_running(self) -> bool {
        self.real_uid().is_some()
    }

    /// `None` unless it is a live slurmctld.
    fn real_uid(self) -> Option<u32> {
        let status = std::fs::read_to_string(self.file("status")).ok()?;
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
        // After a reconfigure, Debian's goes by the name of its file, `slurmctld-wlm`.
        (field("Name:")?.starts_with("slurmctld") && field("State:")? != "Z").then(|| field("Uid:")?.parse().ok())?
    }

    /// Whether it took over from an earlier one by a reconfigure, and so has forgotten nothing.
    pub fn came_of_a_reconfigure(self) -> bool {
        let variables = std::fs::read(self.file("environ")).unwrap_or_default();
        variables.split(|byte| *byte == 0).any(|variable| variable.starts_with(b"SLURMCTLD_RECONF="))
    }

    fn file(self, name: &str) -> PathBuf {
        Path::new("/proc").join(self.0.to_string()).join(name)
    }
}

/// The folder of Slurm's commands. `None` leaves them to the PATH.
pub fn commands(attach: &Attach, slurmctld: Option<Process>) -> Option<PathBuf> {
    let beside_slurmctld = || Some(slurmctld?.file("exe").read_link().ok()?.parent()?.with_file_name("bin"));
    let has_them = |folder: &PathBuf| folder.join("scontrol").metadata().is_ok_and(|file| file.mode() & 0o002 == 0);
    attach.slurm_bin.clone().or_else(|| beside_slurmctld().filter(has_them))
}
