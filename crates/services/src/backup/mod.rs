//! Carries a controller's key, configuration, directory and accounts to another.
//!
//! `oneburst restore` only checks the file and stages its parts. The agent then starts afresh and moves them into place
//! before it starts any daemon, so that a restore which is cut off at any point is finished by the next start.

pub(crate) mod accounts;
mod archive;
mod configuration;
pub(crate) mod daily;
mod files;
mod job_ids;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{PRIVATE, PRIVATE_DIR, PUBLIC_DIR, make_dir, write};
use oneburst_appliance::guest::STATE_DIR;
use oneburst_appliance::guest::notice::Notice;
use oneburst_appliance::guest::system::{self, SHORT, in_state};
use oneburst_appliance::munge::{self, MungeKey};
use oneburst_slurm::{Slurm, SlurmWriter};

use crate::accounting::{self, database};
use crate::directory::people::People;
use crate::directory::{AUTHORITY_FILE, server};
use crate::used_ids::NEXT_LOCAL_ID;
use crate::{Error, Result};
use accounts::Accounts;
use files::SavedFiles;

const KEY: &str = "munge.key";
/// Every setting, as a file that `oneburst deploy` takes.
const CLUSTER_FILE: &str = "cluster.toml";
/// The settings that a restore puts in force.
const CONFIGURATION: &str = "config.toml";
const ENTRIES: &str = "directory.ldif";
const ACCOUNTS: &str = "accounting.sql";
const SITE_FILES: &str = "site-files.json";
const LOCAL_USERS: &str = "local-users.json";
const USAGE: &str = "slurm-usage.json";
/// What `oneburst usage` and the budget go by.
const COST_RECORD: &str = "usage.tar";
const PARTS: [&str; 11] = [
    KEY,
    CLUSTER_FILE,
    CONFIGURATION,
    AUTHORITY_FILE,
    ENTRIES,
    ACCOUNTS,
    SITE_FILES,
    LOCAL_USERS,
    NEXT_LOCAL_ID,
    USAGE,
    COST_RECORD,
];
/// Fair share goes by these, which slurmctld keeps with its state and not in the database.
const USAGE_FILES: [&str; 4] = ["assoc_usage", "qos_usage", "last_tres", "priority_last_decay_ran"];
const SITE_FOLDERS: [&str; 2] = ["/etc/oneburst", "/etc/sssd/conf.d"];
/// In the state folder, holds each file that a restore has replaced, at its path.
const REPLACED: &str = "before-restore";
const STAGED: &str = "restore";
const LOCAL_CONFIG: &str = "/etc/oneburst/config.toml";
const COST_RECORD_FOLDER: &str = "/var/lib/oneburst/usage";
const SLURM_STATE: &str = "/var/spool/slurmctld";
const WORKSPACE_PREFIX: &str = "backup.";

/// What the controller's own modules add to a backup.
pub struct Contents<F> {
    /// Every setting in force, as one cluster file.
    pub settings: String,
    /// The files that the settings name, wherever they are.
    pub named_files: Vec<PathBuf>,
    /// Copies the usage record into a folder.
    pub copy_usage: F,
}

fn workspace() -> Result<tempfile::TempDir> {
    make_dir(STATE_DIR, PUBLIC_DIR)?;
    remove_abandoned_workspaces()?;
    let folder = tempfile::Builder::new().prefix(WORKSPACE_PREFIX).tempdir_in(STATE_DIR);
    let folder = folder.map_err(Error::on("make a folder in", STATE_DIR))?;
    make_dir(folder.path(), PRIVATE_DIR)?;
    Ok(folder)
}

/// A backup that is killed leaves its workspace, which may hold a copy of the whole database.
fn remove_abandoned_workspaces() -> Result<()> {
    let is_abandoned = |entry: &std::fs::DirEntry| {
        let age = entry.metadata().ok().and_then(|about| about.modified().ok()?.elapsed().ok());
        entry.file_name().to_string_lossy().starts_with(WORKSPACE_PREFIX)
            && age.is_some_and(|age| age > 3 * system::LONG)
    };
    let entries = std::fs::read_dir(STATE_DIR).into_iter().flatten().flatten();
    entries.filter(is_abandoned).try_for_each(|entry| system::remove(entry.path()))
}

fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    Ok(write(to, std::fs::read(&from).map_err(Error::on("read", &from))?, PRIVATE).map(drop)?)
}

/// Returns what the backup holds, in words.
pub async fn back_up(
    file: &Path,
    contents: Contents<impl FnOnce(&Path) -> Result<(), String>>,
) -> Result<Vec<&'static str>> {
    let (notice, folder) = (Notice::load()?, workspace()?);
    if !notice.settled {
        return Err(Error::Refused("the controller has not finished starting: see `oneburst status`".to_owned()));
    }
    let part = |name| folder.path().join(name);
    let mut held = vec!["the Munge key", "the configuration and its files", "the local users", "the usage record"];
    copy(munge::KEY_FILE, part(KEY))?;
    let mut site_files: BTreeSet<_> =
        SITE_FOLDERS.iter().flat_map(|it| files::within(Path::new(it))).chain(contents.named_files).collect();
    site_files.retain(|path| {
        !path.to_string_lossy().starts_with(LOCAL_CONFIG) && path.canonicalize().ok() != file.canonicalize().ok()
    });
    SavedFiles::read(site_files)?.save(&part(SITE_FILES))?;
    Accounts::read()?.save(&part(LOCAL_USERS))?;
    if in_state(NEXT_LOCAL_ID).exists() {
        copy(in_state(NEXT_LOCAL_ID), part(NEXT_LOCAL_ID))?;
    }
    make_dir(part("usage"), PRIVATE_DIR)?;
    (contents.copy_usage)(&part("usage")).map_err(Error::failed("copy the usage record"))?;
    archive::pack_folder(&part("usage"), &part(COST_RECORD))?;
    if notice.directory.as_ref().is_some_and(|source| source.own) {
        copy(in_state(AUTHORITY_FILE), part(AUTHORITY_FILE))?;
        server::dump(&part(ENTRIES)).await?;
        held.push("the directory");
    }
    let mut settings: toml::Table = contents.settings.parse().map_err(Error::failed("read the settings"))?;
    // The database's tables are named for the cluster, so even the default name must go with them.
    settings.entry("name").or_insert_with(|| notice.cluster.as_str().into());
    // The input may be the path of a file that the next controller lacks.
    if let Some(pem) = notice.directory.filter(|it| !it.own).and_then(|it| it.authority) {
        configuration::set(&mut settings, "inputs", "ONEAPP_LDAP_CA", pem);
    }
    let mut next_job = job_ids::next_here().await.max(configuration::first_job_id(&settings).unwrap_or(1));
    if notice.accounting {
        // Otherwise slurmctld saves the usage only every five minutes. One that is down has saved what it had. A
        // reconfigure also undoes what was set with scontrol, so only a backup that someone has asked for does it.
        if !daily::is_daily(file) {
            SlurmWriter::new(Slurm::local()).reconfigure().await.ok();
        }
        let usage = USAGE_FILES.map(|name| Path::new(SLURM_STATE).join(name));
        // A link there could have root read any file for SlurmUser, who gets these back at a restore.
        SavedFiles::read(usage.into_iter().filter(|path| path.exists() && !path.is_symlink()))?.save(&part(USAGE))?;
        database::dump(&part(ACCOUNTS)).await?;
        next_job = next_job.max(database::last_job(&notice.cluster).await? + 1);
        held.push("the accounts, the job history and fair share");
    }
    configuration::set_first_job_id(&mut settings, next_job);
    write(part(CLUSTER_FILE), settings.to_string(), PRIVATE)?;
    write(part(CONFIGURATION), configuration::portable(settings).to_string(), PRIVATE)?;
    archive::pack(folder.path(), &PARTS, file).map(|()| held)
}

/// A backup that is whole, and has changed nothing yet.
pub struct OpenedBackup {
    folder: tempfile::TempDir,
    /// What /etc/oneburst/config.toml would hold.
    pub configuration: String,
    /// The administrator's files, each at its path from this folder.
    pub overlay: PathBuf,
}

impl OpenedBackup {
    /// Fails if this controller has something to lose, unless `force` is set. `deployed` are the settings that it has
    /// without a file of its own, as one cluster file.
    pub async fn open(file: &Path, force: bool, deployed: &str) -> Result<Self> {
        let (notice, folder) = (Notice::load()?, workspace()?);
        let part = |name| folder.path().join(name);
        archive::unpack(file, &PARTS, folder.path())?;
        MungeKey::from_file(&part(KEY))?;
        // The parser's own message could quote a password.
        let unreadable = |_| Error::on("use the configuration in", file)("it is not TOML");
        let mut settings: toml::Table = system::read(part(CONFIGURATION)).parse().map_err(unreadable)?;
        if !force && let Some(loss) = what_would_be_lost(&notice).await? {
            return Err(Error::Refused(format!(
                "this controller has {loss}, which a restore would drop; --force does so"
            )));
        }
        Accounts::load(&part(LOCAL_USERS))?.check()?;
        SavedFiles::load(&part(USAGE))?;
        SavedFiles::load(&part(SITE_FILES))?.write_under(&part("overlay"), None)?;
        // Jobs may have run since the backup was taken.
        let next_job = configuration::first_job_id(&settings).unwrap_or(1).max(job_ids::next_here().await);
        configuration::set_first_job_id(&mut settings, job_ids::past_outputs_in_home(next_job).await);
        configuration::drop_repeats(&mut settings, &deployed.parse().unwrap_or_default());
        write(part(CONFIGURATION), settings.to_string(), PRIVATE)?;
        Ok(Self { configuration: system::read(part(CONFIGURATION)), overlay: part("overlay"), folder })
    }

    /// Leaves the parts for the agent to move into place when it next starts.
    pub fn stage(self) -> Result<()> {
        system::remove(in_state(STAGED))?;
        system::rename(self.folder.keep(), in_state(STAGED))
    }
}

/// Returns once the restored slurmctld answers. The agent must have tried its services, and found these `troubles`.
pub async fn confirm_restore(troubles: &[String]) -> Result<()> {
    if [server::IMPORT, database::IMPORT].iter().any(|name| in_state(name).exists()) {
        return Err(Error::Refused(format!("the agent keeps trying to finish the restore: {}", troubles.join("; "))));
    }
    let answers = async {
        while !Daemon::slurmctld().is_running() || jobs().await.is_err() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    system::within("reach the restored slurmctld; see `oneburst status`", 2 * SHORT, answers).await
}

/// Counts the jobs that slurmctld remembers, ended ones too.
async fn jobs() -> Result<usize> {
    let mut squeue = oneburst_model::program::command(system::find("squeue", "slurm-client")?);
    squeue.env_clear().args(["--all", "--noheader", "--states=all", "--format=%i"]);
    Ok(system::run("ask Slurm for its jobs", &mut squeue, SHORT).await?.lines().count())
}

async fn what_would_be_lost(notice: &Notice) -> Result<Option<&'static str>> {
    if let Some(source) = notice.directory.as_ref().filter(|source| source.own)
        && !People::open(&source.base).await?.list().await?.is_empty()
    {
        return Ok(Some("users"));
    }
    if notice.accounting && database::last_job(&notice.cluster).await? > 0 {
        return Ok(Some("a job history"));
    }
    Ok((Daemon::slurmctld().is_running() && jobs().await? > 0).then_some("jobs"))
}

pub fn is_restore_staged() -> bool {
    in_state(STAGED).exists()
}

/// Moves a staged backup into place, if there is one. The agent calls it before it reads its configuration.
pub async fn finish_restore() -> Result<()> {
    if !is_restore_staged() {
        return Ok(());
    }
    tracing::info!("restoring a backup");
    let part = |name| in_state(STAGED).join(name);
    Notice::withdraw()?;
    Daemon::slurmctld().stop().await?;
    accounting::stop().await?;
    Daemon::sssd().stop().await?;
    // SSSD's cache is of other users, and slurmctld's state of another cluster: it would refuse the database.
    ["/var/lib/sss/db", SLURM_STATE].into_iter().try_for_each(empty)?;
    // The agent writes them anew, once it knows whether the database works.
    [Path::new("/etc/slurm/slurm.conf"), &in_state(accounting::HAS_WORKED)].into_iter().try_for_each(system::remove)?;
    for (name, place) in [(AUTHORITY_FILE, AUTHORITY_FILE), (ENTRIES, server::IMPORT), (ACCOUNTS, database::IMPORT)] {
        if part(name).exists() {
            system::rename(part(name), in_state(place))?;
        }
    }
    SavedFiles::load(&part(USAGE))?.write_under(Path::new("/"), Some("slurm"))?;
    let site_files = SavedFiles::load(&part(SITE_FILES))?;
    make_dir(in_state(REPLACED), PRIVATE_DIR)?;
    site_files.replaced()?.write_under(&in_state(REPLACED), None)?;
    site_files.write_under(Path::new("/"), None)?;
    Accounts::load(&part(LOCAL_USERS))?.install()?;
    let [own_next_id, saved_next_id] =
        [in_state(NEXT_LOCAL_ID), part(NEXT_LOCAL_ID)].map(|path| system::read(path).trim().parse::<u32>().ok());
    if saved_next_id > own_next_id {
        copy(part(NEXT_LOCAL_ID), in_state(NEXT_LOCAL_ID))?;
    }
    if part(COST_RECORD).exists() {
        restore_cost_record(&part(COST_RECORD)).await?;
    }
    if part(KEY).exists() {
        MungeKey::from_file(&part(KEY))?.keep()?;
    }
    if part(CONFIGURATION).exists() {
        if !Path::new("/etc/oneburst").exists() {
            make_dir("/etc/oneburst", PUBLIC_DIR)?;
        }
        if Path::new(LOCAL_CONFIG).exists() && system::read(LOCAL_CONFIG) != system::read(part(CONFIGURATION)) {
            copy(LOCAL_CONFIG, format!("{LOCAL_CONFIG}.before-restore"))?;
        }
        copy(part(CONFIGURATION), LOCAL_CONFIG)?;
    }
    system::remove(in_state(STAGED))
}

/// This controller's own record is kept with the other files that were replaced.
async fn restore_cost_record(packed: &Path) -> Result<()> {
    let folder = Path::new(COST_RECORD_FOLDER);
    let has_begun = packed.with_extension("begun");
    if folder.exists() && !has_begun.exists() {
        system::remove(in_state(REPLACED).join("usage"))?;
        // The state folder may be a mount of its own, so a rename would not do.
        let mut cp = oneburst_model::program::command("cp");
        system::run("keep the usage record", cp.arg("--archive").arg(folder).arg(in_state(REPLACED)), SHORT).await?;
    }
    write(has_begun, "", PRIVATE)?;
    system::remove(folder)?;
    // The agent opens it to everyone, unless Slurm's `PrivateData` covers usage.
    make_dir(folder, PRIVATE_DIR)?;
    archive::unpack_folder(packed, folder)
}

/// The folder itself may be a mount point.
fn empty(folder: &str) -> Result<()> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().try_for_each(|entry| system::remove(entry.path()))
}
