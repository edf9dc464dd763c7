//! Finds the site's slurmctld among this host's processes, and the commands that go with it.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use oneburst_appliance::files;
use oneburst_cluster::Attach;
use procfs::process::all_processes;

/// A slurmctld's process, by its id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(i32);

impl Process {
    pub fn find(slurm_user: &str) -> Option<Self> {
        Self::all(slurm_user).next()
    }

    /// There are two for a moment after a reconfigure. Any user can name a process slurmctld, and root is going to run
    /// the programs beside one of these. So each must be root's or `slurm_user`'s.
    pub fn all(slurm_user: &str) -> impl Iterator<Item = Self> + use<> {
        let uid = slurm_user.parse().ok().or_else(|| Some(files::user(slurm_user).ok()?.uid.as_raw()));
        let pids = all_processes().into_iter().flatten().flatten().map(|process| process.pid);
        pids.map(Self).filter(move |process| process.real_uid().is_some_and(|own| own == 0 || Some(own) == uid))
    }

    pub fn is_running(self) -> bool {
        self.real_uid().is_some()
    }

    /// `None` unless it is a live slurmctld.
    fn real_uid(self) -> Option<u32> {
        let process = self.open()?;
        let stat = process.stat().ok()?;
        // After a reconfigure, Debian's goes by the name of its file, `slurmctld-wlm`.
        if !stat.comm.starts_with("slurmctld") || stat.state == 'Z' {
            return None;
        }
        Some(process.status().ok()?.ruid)
    }

    /// Whether it took over from an earlier one by a reconfigure, and so has forgotten nothing.
    pub fn came_of_a_reconfigure(self) -> bool {
        let variables = self.open().and_then(|process| process.environ().ok());
        variables.is_some_and(|variables| variables.contains_key(OsStr::new("SLURMCTLD_RECONF")))
    }

    fn open(self) -> Option<procfs::process::Process> {
        procfs::process::Process::new(self.0).ok()
    }
}

/// The folder of Slurm's commands. `None` leaves them to the PATH.
///
/// A slurmctld that is ending, as at a reconfigure, no longer shows its program. The `known` folder then stays.
pub fn commands(attach: &Attach, slurmctld: Option<Process>, known: Option<PathBuf>) -> Option<PathBuf> {
    let program = slurmctld.and_then(|process| process.open()?.exe().ok());
    let beside_slurmctld = || program.map_or(known, |program| Some(program.parent()?.with_file_name("bin")));
    let has_them = |folder: &PathBuf| folder.join("scontrol").metadata().is_ok_and(|file| file.mode() & 0o002 == 0);
    attach.slurm_bin.clone().or_else(|| beside_slurmctld().filter(has_them))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commands_stay_where_they_were_when_slurmctld_has_just_ended() {
        let folder = tempfile::tempdir().unwrap();
        files::write(folder.path().join("scontrol"), "", files::PUBLIC).unwrap();
        let known = Some(folder.path().to_owned());
        assert_eq!(commands(&Attach::default(), Some(Process(i32::MAX)), known.clone()), known);
    }
}
