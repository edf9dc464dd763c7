//! Gives this VM the configuration of a site's own Slurm, as the controller has assigned it.

use std::path::{Path, PathBuf};

use oneburst_appliance::files::{self, Access, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::guest::system;
use oneburst_appliance::{Error, LOCAL_GRES_FILE};
use oneburst_model::program::{USUAL_LIMIT, command, run};
use oneburst_model::site_slurm::{CONF_DIR, SLURM_CONF, SiteSlurm};
use oneburst_slurm::Slurm;
use serde::{Deserialize, Serialize};

use crate::obstacle::Obstacle;
use crate::{site_job_hooks, site_settings, ssh_access, system_accounts};

const INSTALLED_FILE: &str = "site-slurm.json";
/// The configuration that was last installed whole, as the controller sent it.
const SOURCE_FILE: &str = "site-slurm-source.json";

/// What has been installed since this VM booted.
#[derive(Serialize, Deserialize)]
pub struct Installed {
    /// The folder of the site's own Slurm commands, if this VM has it.
    bin: Option<PathBuf>,
    files: Vec<PathBuf>,
    /// Whether oneburst gives each job its own temporary folders. That cannot begin under a running job, so only at
    /// the VM's first join.
    #[serde(default)]
    has_private_tmp: bool,
}

impl Installed {
    /// `None` on a worker of a Slurm that oneburst runs.
    pub fn load() -> Option<Self> {
        system::load(system::in_run(INSTALLED_FILE))
    }

    pub fn slurm(&self) -> Slurm {
        Slurm::local().installed_in(self.bin.clone().unwrap_or_default()).configured_by(SLURM_CONF)
    }

    /// Whether this VM has Slurm's packages and runs another build. Their PAM module may not understand that one.
    pub fn replaces_packaged_slurm(&self) -> bool {
        let packaged = Path::new("/usr/bin");
        let is_elsewhere = |bin: &PathBuf| bin.canonicalize().is_ok_and(|bin| bin != packaged);
        packaged.join("scontrol").exists() && self.bin.as_ref().is_some_and(is_elsewhere)
    }

    pub fn sbin(&self) -> Option<PathBuf> {
        Some(self.bin.as_ref()?.with_file_name("sbin"))
    }
}

/// Says whether anything has changed, so that a running slurmd must start again. It comes after the mounts, since the
/// site's Slurm may be on one.
pub async fn install(site: &SiteSlurm) -> Result<bool, Obstacle> {
    let source = system::in_run(SOURCE_FILE);
    if system::load::<SiteSlurm>(&source).as_ref() == Some(site) {
        return Ok(false);
    }
    system::remove(&source)?;
    write_files(site).await?;
    // Whether sessions can be adopted depends on which Slurm has been found.
    ssh_access::restrict()?;
    system::save(source, site)?;
    Ok(true)
}

async fn write_files(site: &SiteSlurm) -> Result<(), Obstacle> {
    let earlier = Installed::load();
    if earlier.is_none() {
        system_accounts::make_way_for(&site.people_with_system_ids).await?;
    }
    give_uid(&site.slurm_user).await?;
    system_accounts::add_missing(&site.people_with_system_ids)?;
    let bin = site.bin.clone().filter(|bin| bin.join("scontrol").exists());
    let has_private_tmp =
        site_job_hooks::allows_private_tmp(site) && earlier.as_ref().is_none_or(|earlier| earlier.has_private_tmp);
    let site = &site_job_hooks::added_to(site, bin.as_deref(), has_private_tmp);
    let installed =
        Installed { bin, files: site.files.iter().map(|file| file.path.clone()).collect(), has_private_tmp };
    files::make_dir(CONF_DIR, PUBLIC_DIR)?;
    for file in &site.files {
        if let Some(folder) = file.path.parent().filter(|folder| !folder.exists()) {
            files::make_dir(folder, PUBLIC_DIR)?;
        }
        let access = Access { mode: file.mode & 0o755, owner: None };
        if file.path == Path::new(CONF_DIR).join(site_settings::CGROUP_CONF) {
            let text = String::from_utf8_lossy(&file.content);
            files::write(&file.path, site_settings::cgroup_conf(installed.sbin().as_deref(), &text).await?, access)?;
        } else {
            files::write(&file.path, &file.content, access)?;
        }
    }
    for path in earlier.iter().flat_map(|old| &old.files).filter(|path| !installed.files.contains(path)) {
        std::fs::remove_file(path).ok();
    }
    if !Path::new(LOCAL_GRES_FILE).exists() {
        files::write(LOCAL_GRES_FILE, "", PUBLIC)?;
    }
    let text = site_settings::slurm_conf(&installed.slurm(), &site.settings).await?;
    files::write(SLURM_CONF, text, PUBLIC)?;
    Ok(system::save(system::in_run(INSTALLED_FILE), &installed)?)
}

/// slurmd takes orders only from the uid that `SlurmUser` has on this VM.
async fn give_uid((name, uid): &(String, u32)) -> Result<(), Obstacle> {
    let (program, options): (_, &[&str]) = match files::user(name) {
        Ok(user) if user.uid.as_raw() == *uid => return Ok(()),
        Ok(_) => ("/usr/sbin/usermod", &[]),
        Err(_) => ("/usr/sbin/useradd", &["--system", "--no-create-home", "--shell", "/usr/sbin/nologin"]),
    };
    let mut command = command(program);
    command.args(options).args(["--non-unique", "--uid", &uid.to_string(), "--", name]);
    run(&mut command, USUAL_LIMIT).await.map_err(Error::running(program))?;
    Ok(())
}
