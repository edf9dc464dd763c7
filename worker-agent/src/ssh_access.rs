//! Admits to a worker by SSH only root, and users who have a job on it.
//!
//! Where jobs have an extern step, pam_slurm_adopt makes the session a part of the user's job. Where they have none, as
//! on a site without `PrologFlags=Contain`, `oneburst-worker admit` asks slurmctld, and the epilog ends the session.

use std::path::Path;

use anyhow::Context as _;
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_appliance::{Error, Result};

use crate::membership::{Membership, slurm};
use crate::site_slurm::Installed;

const SSHD_STACK: &str = "/etc/pam.d/sshd";
const OWN_STACK: &str = "/etc/pam.d/oneburst-worker";
/// Lists who needs no job. Only a worker has this file, and without it PAM's lines apply to nobody, so a worker's disk
/// can be saved as the image of a controller or a login node.
const EXEMPT_USERS: &str = "/run/oneburst/ssh-exempt-users";

/// Does nothing where there is no sshd.
pub fn restrict() -> Result<()> {
    let Ok(sshd_stack) = std::fs::read_to_string(SSHD_STACK) else { return Ok(()) };
    let program = std::env::current_exe().map_err(Error::on("read", "/proc/self/exe"))?;
    // The kernel marks the path of a program whose package has been upgraded since it started.
    let program = program.to_string_lossy().trim_end_matches(" (deleted)").to_owned();
    let can_adopt = !Installed::load().is_some_and(|site| site.replaces_packaged_slurm());
    files::write(OWN_STACK, own_stack(&program, can_adopt), PUBLIC)?;
    files::write(SSHD_STACK, with_own_lines(&sshd_stack), PUBLIC)?;
    files::write(EXEMPT_USERS, "root\n", PUBLIC).map(drop)
}

/// A module that succeeds for those who need no job.
fn is_exempt() -> String {
    format!("pam_listfile.so quiet item=user sense=allow onerr=succeed file={EXEMPT_USERS}")
}

/// No line ends the stack with a success, so every other check of the account still follows.
fn own_stack(program: &str, can_adopt: bool) -> String {
    let adopt = "-account [success=1 perm_denied=die default=ignore] pam_slurm_adopt.so action_no_jobs=ignore \
                 action_adopt_failure=deny\n";
    let (adopt, lines_to_skip) = if can_adopt { (adopt, 2) } else { ("", 1) };
    format!(
        "# Written by oneburst. On a worker, only root and users with a job there may log in.\n\
         account [success={lines_to_skip} default=ignore] {}\n{adopt}\
         account requisite pam_exec.so quiet stdout {program} admit\n",
        is_exempt()
    )
}

/// The check comes first, since a `sufficient` line of the system's would skip what follows it. Users get Debian's
/// session without pam_systemd, which would move them out of the job's cgroup again.
fn with_own_lines(sshd_stack: &str) -> String {
    let name = Path::new(OWN_STACK).file_name().unwrap_or_default().to_string_lossy();
    let check = format!("account include {name}\n");
    if sshd_stack.contains(&check) {
        return sshd_stack.to_owned();
    }
    let session = format!(
        "\nsession [success=ignore default=1] {0}\nsession substack common-session\n\
         session [success=1 default=ignore] {0}\nsession substack common-session-noninteractive\n",
        is_exempt()
    );
    check + &sshd_stack.replace("\n@include common-session\n", &session)
}

/// Succeeds if the user whom PAM names has a job on this worker.
pub async fn admit() -> anyhow::Result<()> {
    let name = std::env::var("PAM_USER").context("PAM_USER is not set: only sshd runs this command")?;
    let uid = files::user(&name)?.uid;
    let has_a_job = match Membership::load() {
        Some(member) => slurm().has_running_job(uid.as_raw(), &member.node).await?,
        None => false,
    };
    anyhow::ensure!(
        has_a_job || uid.is_root(),
        "{name} has no job on this worker, and so cannot log in. For a shell on one, run `srun --pty bash`"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sshds_stack_is_changed_once_and_keeps_its_own_checks() {
        let debian = "@include common-auth\n@include common-account\n@include common-session\n";
        let changed = with_own_lines(debian);
        assert!(
            changed.starts_with("account include oneburst-worker\n@include common-auth\n@include common-account\n")
        );
        assert!(changed.ends_with("session substack common-session-noninteractive\n"));
        assert_eq!(with_own_lines(&changed), changed);
    }
}
