//! slurmdbd, and the associations in it.

pub mod database;

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{self, PRIVATE, PUBLIC_DIR};
use oneburst_appliance::guest::error::warn;
use oneburst_appliance::guest::system::{self, in_state};
use oneburst_model::CONTROLLER_HOST;
use tokio::net::TcpStream;

use crate::directory::new_user::Name;
use crate::{Error, Result};

const PORT: u16 = 6819;
const CONF: &str = "/etc/slurm/slurmdbd.conf";
const SLURM_CONF: &str = "/etc/slurm/slurm.conf";
const HEADER: &str = "# Written by oneburst.";
/// Where new users go.
pub const ACCOUNT: &str = "users";
/// A file in the state folder, which exists once slurmdbd has answered.
pub const HAS_WORKED: &str = "accounting-has-worked";
/// A first start makes every table, and one after a crash may have a log to replay.
const START_LIMIT: Duration = Duration::from_secs(600);
const USERS_AT_ONCE: usize = 100;
const COMMAND_LIMIT: Duration = Duration::from_secs(30);

/// None until the database has worked: slurmctld does not answer at its first start without it. From then on it has
/// its own copy of the associations, and keeps job records until the database is back.
pub fn slurm_settings() -> Vec<(&'static str, &'static str)> {
    let cgroups = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    let settings = [
        ("AccountingStorageType", "accounting_storage/slurmdbd"),
        ("AccountingStorageHost", CONTROLLER_HOST),
        ("AccountingStorageTRES", "gres/gpu"),
        ("JobAcctGatherType", if cgroups { "jobacct_gather/cgroup" } else { "jobacct_gather/linux" }),
    ];
    settings.into_iter().filter(|_| in_state(HAS_WORKED).exists()).collect()
}

pub async fn reconcile() -> Result<()> {
    let reconcile = async {
        system::find("slurmdbd", "slurmdbd")?;
        database::run().await?;
        run_slurmdbd().await
    };
    reconcile.await.map_err(|error| Error::Refused(format!("accounting is down, and jobs run all the same: {error}")))
}

/// Ends the daemons once accounting is switched off. The database stays.
pub async fn retire() -> Result<()> {
    if system::read(CONF).starts_with(HEADER) {
        stop().await?;
        system::remove(CONF)?;
        system::remove(in_state(HAS_WORKED))?;
    }
    Ok(())
}

pub async fn stop() -> Result<()> {
    Daemon::slurmdbd().stop().await?;
    Ok(database::daemon().stop().await?)
}

async fn run_slurmdbd() -> Result<()> {
    let slurmdbd = Daemon::slurmdbd();
    slurmdbd.make_log_link()?;
    let conf = format!(
        "{HEADER}\nAuthType=auth/munge\nDbdHost={CONTROLLER_HOST}\nSlurmUser=slurm\nLogFile={}\n\
         PidFile=/run/slurmdbd/slurmdbd.pid\nStorageType=accounting_storage/mysql\nStorageHost=localhost\n\
         StorageUser=slurm\nStorageLoc={}\n{}",
        slurmdbd.log_link().display(),
        database::NAME,
        private_data_line(&system::read(SLURM_CONF)).unwrap_or_default()
    );
    if slurmdbd.is_running() && in_state(HAS_WORKED).exists() {
        // If it will not read the new file, it is stopped, and the next call starts it with that.
        if files::write(CONF, conf, PRIVATE.owned_by("slurm"))? && manage(&["reconfigure"]).await.is_err() {
            slurmdbd.stop().await?;
        }
        return Ok(());
    }
    if !slurmdbd.is_running() {
        files::make_dir("/etc/slurm", PUBLIC_DIR)?;
        files::write(CONF, conf, PRIVATE.owned_by("slurm"))?;
        files::make_dir("/run/slurmdbd", PUBLIC_DIR.owned_by("slurm"))?;
        slurmdbd.start().await?;
    }
    await_daemon(&slurmdbd, async || TcpStream::connect((Ipv4Addr::LOCALHOST, PORT)).await.is_ok()).await?;
    Ok(files::write(in_state(HAS_WORKED), "", PRIVATE).map(drop)?)
}

/// slurmdbd has a `PrivateData` of its own, and without it `sacct -a` shows every user's jobs. This is the line of a
/// slurm.conf that oneburst has written, which has each setting once and on a line of its own.
fn private_data_line(slurm_conf: &str) -> Option<String> {
    let mut settings = slurm_conf.lines().filter_map(|line| line.split_once('='));
    let (_, value) = settings.find(|(key, _)| key.eq_ignore_ascii_case("PrivateData"))?;
    Some(format!("PrivateData={value}\n"))
}

/// Waits until a daemon that has just been started `answers`.
async fn await_daemon(daemon: &Daemon, answers: impl AsyncFn() -> bool) -> Result<()> {
    let doing = format!("start {}", daemon.name());
    let wait = async {
        // It may take a moment to have its name.
        let mut absences = 0;
        while !answers().await {
            absences = if daemon.is_running() { 0 } else { absences + 1 };
            if absences > 40 {
                return Err(daemon.last_complaint().unwrap_or_else(|| "it logged no error".to_owned()));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    };
    system::within(&doing, START_LIMIT, wait).await?.map_err(Error::failed(&doing))
}

/// Makes the account if it is new. Users who are in it already are left as they are, since sacctmgr fails for those.
pub async fn add_users(names: &[&Name], account: &str) -> Result<()> {
    let in_account = format!("account={account}");
    let exists = async || Ok::<_, Error>(!manage(&["list", "association", &in_account]).await?.trim().is_empty());
    // Of two calls that both find no account, one fails to make it.
    if !exists().await?
        && let Err(error) = manage(&["add", "account", &format!("name={account}")]).await
        && !exists().await?
    {
        return Err(error);
    }
    let members = manage(&["list", "association", &in_account, "format=User"]).await?;
    let names: Vec<_> = names.iter().filter(|name| !members.lines().any(|member| member == name.as_str())).collect();
    for batch in names.chunks(USERS_AT_ONCE) {
        let names: Vec<_> = batch.iter().map(|name| name.as_str()).collect();
        manage(&["add", "user", &format!("name={}", names.join(",")), &in_account]).await?;
    }
    Ok(())
}

/// Makes it the user's default account, in place of the one that was. Any others stay.
pub async fn move_user(name: &Name, account: &Name) -> Result<()> {
    let user = format!("name={name}");
    let former = manage(&["list", "user", &user, "format=DefaultAccount"]).await?.trim().to_owned();
    if manage(&["list", "association", &format!("user={name}"), &format!("account={account}")]).await?.trim().is_empty()
    {
        add_users(&[name], account.as_str()).await?;
    }
    if !former.is_empty() && former != account.as_str() {
        manage(&["modify", "user", "where", &user, "set", &format!("DefaultAccount={account}")]).await?;
        // Slurm refuses while the user has jobs in it.
        if let Err(error) = manage(&["delete", "user", &user, &format!("account={former}")]).await {
            warn(format!("{name} can still use the account {former}: {error}"));
        }
    }
    Ok(())
}

/// The user's past jobs stay on record.
pub async fn remove_user(name: &Name) -> Result<()> {
    let user = format!("name={name}");
    if !manage(&["list", "user", &user]).await?.trim().is_empty() {
        manage(&["delete", "user", &user]).await?;
    }
    Ok(())
}

async fn manage(args: &[&str]) -> Result<String> {
    let mut sacctmgr = oneburst_model::program::command(system::find("sacctmgr", "slurm-client")?);
    sacctmgr.args(["--immediate", "--noheader", "--parsable2"]).args(args);
    system::run(&format!("run sacctmgr {}", args.join(" ")), &mut sacctmgr, COMMAND_LIMIT).await
}
