//! MariaDB. It has no port and no password: slurmdbd comes in by its socket, as the user that it runs as.

use std::path::Path;

use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{self, PRIVATE, PRIVATE_DIR, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::guest::STATE_DIR;
use oneburst_appliance::guest::system::{self, LONG, SHORT, in_state};
use tokio::net::UnixStream;
use tokio::process::Command;

use crate::{Error, Result};

pub const NAME: &str = "slurm_acct_db";
/// The file, in the state folder, of a dump that replaces the database at its next start.
pub const IMPORT: &str = "import.sql";
const USER: &str = "mysql";
const DATA: &str = "database";
const CONF: &str = "/run/mysqld/oneburst.cnf";
/// Where the client library looks for it.
const SOCKET: &str = "/run/mysqld/mysqld.sock";
/// A file in the run folder, which exists once this start of the server has been set up for slurmdbd.
const SET_UP: &str = "database-set-up";

pub fn daemon() -> Daemon {
    Daemon::mariadbd(CONF)
}

pub async fn run() -> Result<()> {
    let (server, set_up, import) = (daemon(), system::in_run(SET_UP), in_state(IMPORT));
    if !server.is_running() {
        system::find("mariadbd", "mariadb-server")?;
        system::remove(&set_up)?;
        files::make_dir(STATE_DIR, PUBLIC_DIR)?;
        files::make_dir("/run/mysqld", PUBLIC_DIR.owned_by(USER))?;
        files::write(CONF, configuration(), PUBLIC)?;
        install().await?;
        server.start().await?;
    } else if set_up.exists() && !import.exists() {
        return Ok(());
    }
    super::await_daemon(&server, async || UnixStream::connect(SOCKET).await.is_ok()).await?;
    // slurmdbd would make a missing database itself, and then connect again with the handle that has just failed.
    // A failure clears the handle's options, and libmariadb 11.8.9 then allows 0 columns, so that every query fails.
    let statements = format!(
        "{} CREATE DATABASE IF NOT EXISTS {NAME}; CREATE USER IF NOT EXISTS slurm@localhost IDENTIFIED VIA unix_socket;
         GRANT ALL ON {NAME}.* TO slurm@localhost;",
        if import.exists() { format!("DROP DATABASE IF EXISTS {NAME};") } else { String::new() }
    );
    system::run("set the database up", client("mariadb")?.args(["--execute", &statements]), SHORT).await?;
    if import.exists() {
        let dump = std::fs::File::open(&import).map_err(Error::on("read", &import))?;
        system::run("restore the database", client("mariadb")?.arg(NAME).stdin(dump), LONG).await?;
        system::remove(import)?;
    }
    Ok(files::write(set_up, "", PRIVATE).map(drop)?)
}

/// Makes the data folder. It is built under another name, so that one which exists is whole.
async fn install() -> Result<()> {
    let (data, unfinished) = (in_state(DATA), in_state("database.unfinished"));
    if data.exists() {
        return Ok(());
    }
    system::remove(&unfinished)?;
    files::make_dir(&unfinished, PRIVATE_DIR.owned_by(USER))?;
    let (user, mut install) =
        (files::user(USER)?, oneburst_model::program::command(system::find("mariadb-install-db", "mariadb-server")?));
    install.arg(format!("--defaults-file={CONF}")).arg(format!("--datadir={}", unfinished.display()));
    install.args(["--skip-test-db", "--skip-name-resolve"]).uid(user.uid.as_raw()).gid(user.gid.as_raw());
    system::run("make the database", &mut install, super::START_LIMIT).await?;
    system::rename(unfinished, data)
}

/// Writes one moment's view of the database. slurmdbd may run meanwhile.
pub async fn dump(to: &Path) -> Result<()> {
    let mut dump = client("mariadb-dump")?;
    dump.args(["--single-transaction", "--routines", NAME]).stdout(files::append(to, PRIVATE)?);
    system::run("copy the database", &mut dump, LONG).await.map(drop)
}

/// The highest job id on record, or 0.
pub async fn last_job(cluster: &str) -> Result<u32> {
    let query = format!("SELECT COALESCE(MAX(id_job), 0) FROM `{cluster}_job_table`");
    let mut client = client("mariadb")?;
    let highest = system::run("read the last job id", client.args(["-N", NAME, "--execute", &query]), SHORT).await?;
    highest.trim().parse().map_err(Error::failed("read the last job id"))
}

pub fn ping() -> Result<Command> {
    let mut client = client("mariadb")?;
    client.args(["--execute", "DO 1"]);
    Ok(client)
}

fn client(program: &'static str) -> Result<Command> {
    let mut client = oneburst_model::program::command(system::find(program, "mariadb-client")?);
    client.args(["--no-defaults", "--skip-ssl", "--user=root", &format!("--socket={SOCKET}")]);
    Ok(client)
}

fn configuration() -> String {
    let local = "/etc/oneburst/mariadb.cnf";
    let include = if Path::new(local).exists() { format!("!include {local}\n") } else { String::new() };
    format!(
        "# Written by oneburst. Put settings of your own in {local}.
[mariadbd]
datadir={STATE_DIR}/{DATA}
socket={SOCKET}
pid-file=/run/mysqld/mysqld.pid
log-error={}
skip-networking
skip-ssl
innodb-buffer-pool-size=256M
innodb-log-file-size=64M
innodb-lock-wait-timeout=900
max-allowed-packet=64M
# On from 11.6.2, where it ends slurmdbd when two of its transactions touch one row.
loose-innodb-snapshot-isolation=OFF
{include}",
        daemon().log_file().display()
    )
}
