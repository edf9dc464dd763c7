//! What users other than root may not see: what Slurm's `PrivateData` keeps from them, and the output of `setup`.

use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;

use oneburst_appliance::files::{self, Access, PUBLIC_DIR};
use oneburst_appliance::software::without_output;
use serde::{Deserialize, Serialize};

const FOR_ROOT_AND_GROUP: Access = Access { mode: 0o750, owner: None };
const JOB_LOG: &str = "jobs.log";
/// The folder, beside the other logs, to which the job log moves under `PrivateData=jobs`.
const JOB_LOG_FOLDER: &str = "private";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Privacy {
    pub jobs: bool,
    pub nodes: bool,
    pub reservations: bool,
    pub events: bool,
    /// Who has used how much.
    pub usage: bool,
}

impl Privacy {
    pub fn from_setting(private_data: &str) -> Self {
        // Slurm looks for these stems anywhere in the value.
        let hides = |stem| private_data.to_ascii_lowercase().contains(stem) || private_data.eq_ignore_ascii_case("all");
        Self {
            jobs: hides("job"),
            nodes: hides("node"),
            reservations: hides("reservation"),
            events: hides("event"),
            usage: ["job", "usage", "user", "account"].into_iter().any(hides),
        }
    }

    /// Whether the reasons for which jobs wait are for their owners alone. They name jobs and reservations, and quote
    /// what nodes report.
    pub fn hides_reasons(self) -> bool {
        self.jobs || self.reservations || self.nodes
    }

    /// A problem, a warning or an event as every user may read it, if they may at all. Such sentences name nodes and
    /// reservations freely, so none is shown while those are private.
    pub fn public_sentence(self, sentence: &str) -> Option<String> {
        let is_private = self.nodes || self.reservations || (self.jobs && names_a_job(sentence));
        (!is_private).then(|| without_output(sentence).into_owned())
    }

    /// The reason for which a job waits, as its owner may read it. A job's own reservation is no secret to its owner.
    pub fn reason_for_owner(self, reason: &str) -> String {
        let maintenance = reason.split_once("the maintenance ").filter(|_| self.reservations);
        match maintenance.and_then(|(before, rest)| Some((before, rest.rsplit_once(", so ")?.1))) {
            Some((before, after)) => format!("{before}a maintenance, so {after}"),
            None => without_output(reason).into_owned(),
        }
    }

    /// Keeps the log of ended jobs in `dir` from other users. slurmctld makes that file readable by all whenever it
    /// opens it, so only a folder can, and a link stays in the file's place.
    pub fn guard_job_log(self, dir: &Path) -> anyhow::Result<()> {
        let log = dir.join(JOB_LOG);
        let folder = dir.join(JOB_LOG_FOLDER);
        let access = if self.jobs { FOR_ROOT_AND_GROUP } else { PUBLIC_DIR };
        let mode = folder.metadata().ok().map(|folder| folder.permissions().mode() & 0o777);
        if mode.map_or(self.jobs, |mode| mode != access.mode) {
            files::make_dir(&folder, access)?;
            chown(&folder, None, Some(files::user("slurm")?.gid.as_raw()))?;
        }
        if !self.jobs || log.is_symlink() {
            return Ok(());
        }
        for entry in std::fs::read_dir(dir)?.flatten() {
            let is_rotated =
                entry.file_name().to_string_lossy().strip_prefix(JOB_LOG).is_some_and(|end| !end.is_empty());
            if is_rotated {
                std::fs::set_permissions(entry.path(), PermissionsExt::from_mode(0o600))?;
            }
        }
        // slurmctld may have the file open, or open it at any moment, so its name must lead to it throughout.
        if log.exists() && !folder.join(JOB_LOG).exists() {
            std::fs::hard_link(&log, folder.join(JOB_LOG))?;
        }
        let link = dir.join(".job-log-link");
        std::fs::remove_file(&link).ok();
        symlink(Path::new(JOB_LOG_FOLDER).join(JOB_LOG), &link)?;
        Ok(std::fs::rename(link, log)?)
    }
}

/// Whether it has words such as `job 7` or `jobs 7, 8`.
fn names_a_job(sentence: &str) -> bool {
    let words: Vec<_> = sentence.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let is_job = |word: &str| ["job", "jobs", "jobid"].iter().any(|job| word.eq_ignore_ascii_case(job));
    words.windows(2).any(|pair| is_job(pair[0]) && pair[1].starts_with(|c: char| c.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sentence_is_hidden_if_it_may_name_what_is_private() {
        let shown = |setting: &str, sentence: &str| Privacy::from_setting(setting).public_sentence(sentence).is_some();
        for sentence in ["job 7 is set aside", "cannot release job 7_2: no", "requeue jobs 7, 8", "JobId=7 is gone"] {
            assert!(shown("usage", sentence) && !shown("accounts,Jobs", sentence), "{sentence}");
        }
        let general = "workers go when their jobs end";
        assert_eq!(
            ["jobs", "nodes", "reservations", "ALL"].map(|setting| shown(setting, general)),
            [true, false, false, false]
        );
    }

    #[test]
    fn a_job_s_owner_is_not_told_the_name_of_a_private_maintenance() {
        let reason = "It would run into the maintenance disks, so it waits for that to end.";
        let told = |setting| Privacy::from_setting(setting).reason_for_owner(reason);
        assert_eq!(told("jobs"), reason);
        assert_eq!(told("reservations"), "It would run into a maintenance, so it waits for that to end.");
    }
}
