//! OpenLDAP on the controller. Its configuration is written anew from the inputs; its entries are kept.

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{self, Access, PRIVATE, PRIVATE_DIR, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::guest::STATE_DIR;
use oneburst_appliance::guest::directory::{Dn, Own, client};
use oneburst_appliance::guest::system::{self, LONG, SHORT, in_state};
use oneburst_appliance::store::Store;
use serde::{Deserialize, Serialize};

use super::authority::Authority;
use crate::{Error, Result};

pub const SOCKET_URL: &str = "ldapi://%2Frun%2Fslapd%2Fldapi";
/// The file, in the state folder, of entries that replace the directory at its next start.
pub const IMPORT: &str = "import.ldif";
const CONF: &str = "/run/slapd/oneburst.conf";
const KEY: &str = "/run/slapd/oneburst.key";
const CERTIFICATE: &str = "/run/slapd/oneburst.pem";
const USER: &str = "openldap";
const SECRET: Access = PRIVATE.owned_by(USER);
const DATA: &str = "directory";
const LAYOUT_VERSION: u32 = 1;

/// Kept with the entries.
#[derive(Serialize, Deserialize)]
struct Layout {
    base: Dn,
}

/// Has slapd run with these settings, and says whether that took a start.
pub async fn run(own: &Own, addresses: &[Ipv4Addr]) -> Result<bool> {
    system::find("slapd", "slapd")?;
    let (authority, slapd) = (Authority::kept_or_new()?, Daemon::slapd(CONF));
    let conf = configuration(own, &authority, addresses);
    if slapd.is_running() && system::read(CONF) == conf && !in_state(IMPORT).exists() {
        return Ok(false);
    }
    slapd.stop().await?;
    files::make_dir("/run/slapd", PUBLIC_DIR.owned_by(USER))?;
    let (certificate, key) = authority.issue(addresses)?;
    files::write(KEY, key, SECRET)?;
    files::write(CERTIFICATE, certificate, PUBLIC)?;
    files::write(CONF, conf, SECRET)?;
    prepare_data(&own.base).await?;
    if let Err(error) = slapd.start().await {
        // slapd tells only syslog what is wrong with its configuration.
        system::run("start slapd", tool("slaptest")?.arg("-u"), SHORT).await?;
        return Err(error.into());
    }
    // It goes into the background a moment before it listens.
    let listens = async {
        while slapd.is_running() && client::open(SOCKET_URL, Default::default()).await.is_err() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    system::within("start slapd", SHORT, listens).await.map(|()| true)
}

async fn prepare_data(base: &Dn) -> Result<()> {
    let (data, import) = (in_state(DATA), in_state(IMPORT));
    if import.exists() {
        system::remove(&data)?;
    }
    files::make_dir(&data, PRIVATE_DIR.owned_by(USER))?;
    let store = Store::<Layout>::new(data.join("layout.json"), LAYOUT_VERSION, PRIVATE);
    match store.load_or_set_aside()? {
        Some(layout) if !layout.base.is_same(base) => {
            let advice = format!("set it back, or move {} away to start an empty one", data.display());
            let problem = format!("gives {base}, and the directory was set up as {}: {advice}", layout.base);
            return Err(Error::input("ONEAPP_LDAP_DOMAIN", problem));
        }
        Some(_) => {}
        None => store.save(&Layout { base: base.clone() })?,
    }
    if import.exists() {
        let entries = std::fs::File::open(&import).map_err(Error::on("read", &import))?;
        system::run("restore the directory", tool("slapadd")?.stdin(entries), LONG).await?;
        system::remove(import)?;
    }
    Ok(())
}

/// Writes every entry, password hashes included. slapd may run meanwhile.
pub async fn dump(to: &Path) -> Result<()> {
    let file = files::append(to, PRIVATE)?;
    system::run("copy the directory", tool("slapcat")?.stdout(file), LONG).await.map(drop)
}

/// As slapd's user, so that it leaves no file that slapd cannot open.
fn tool(name: &'static str) -> Result<tokio::process::Command> {
    let (user, mut command) = (files::user(USER)?, oneburst_model::program::command(system::find(name, "slapd")?));
    command.args(["-f", CONF]).uid(user.uid.as_raw()).gid(user.gid.as_raw());
    Ok(command)
}

fn configuration(own: &Own, authority: &Authority, addresses: &[Ipv4Addr]) -> String {
    let quoted = |dn: &Dn| format!("\"{}\"", dn.as_str().replace('\\', r"\\").replace('"', "\\\""));
    let (base, admin) = (quoted(&own.base), quoted(&own.admin));
    // A salt that stays the same keeps the text the same, so that a restart of the agent leaves slapd running.
    let salt = digest(&SHA256, authority.certificate.as_bytes());
    let password = own.password.as_ref().map_or_else(String::new, |password| {
        let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[password.as_bytes(), salt.as_ref()].concat());
        format!("rootpw {{SSHA}}{}", STANDARD.encode([hash.as_ref(), salt.as_ref()].concat()))
    });
    let (issuer, log) = (STANDARD.encode(salt), Daemon::slapd(CONF).log_file());
    format!(
        "# Written by oneburst for {addresses:?}, under the authority {issuer}.
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/nis.schema
include /etc/ldap/schema/inetorgperson.schema
attributetype ( 1.3.6.1.4.1.24552.500.1.1.1.13 NAME 'sshPublicKey'
  EQUALITY octetStringMatch SYNTAX 1.3.6.1.4.1.1466.115.121.1.40 )
objectclass ( 1.3.6.1.4.1.24552.500.1.1.2.0 NAME 'ldapPublicKey' SUP top AUXILIARY MAY ( sshPublicKey $ uid ) )
modulepath /usr/lib/ldap
moduleload back_mdb
moduleload argon2
password-hash {{ARGON2}}
pidfile /run/slapd/slapd.pid
logfile {log}
logfile-only on
loglevel none
TLSCertificateFile {CERTIFICATE}
TLSCertificateKeyFile {KEY}
security simple_bind=64 update_ssf=64
sizelimit unlimited
idletimeout 120

database mdb
directory {STATE_DIR}/{DATA}
maxsize 1073741824
suffix {base}
rootdn {admin}
{password}
index objectClass,uid,cn,uidNumber,gidNumber,memberUid eq
access to * by dn.exact=gidNumber=0+uidNumber=0,cn=peercred,cn=external,cn=auth manage by * break
access to attrs=userPassword by self =xw by anonymous auth by * none
access to attrs=shadowLastChange,sshPublicKey by self write by * read
access to * by * read
",
        log = log.display()
    )
}
