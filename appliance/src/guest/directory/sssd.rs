//! SSSD, which gives a VM the directory's users, and sshd's use of it.

use std::path::Path;

use super::{Schema, Source};
use crate::daemon::Daemon;
use crate::files::{self, PRIVATE, PRIVATE_DIR, PUBLIC, PUBLIC_DIR};
use crate::guest::{Result, login_rules, sshd, system};

/// What a VM keeps of the directory.
#[derive(Clone, Copy, PartialEq)]
pub enum Cache {
    /// For a server on the same VM, which costs next to nothing to ask.
    Brief,
    /// The users that it has looked up.
    Usual,
    /// Every user, so that anyone can log in while the directory is away.
    Whole,
}

const HEADER: &str = "# Written by oneburst. Put settings of your own in /etc/sssd/conf.d.";
const CONF: &str = "/etc/sssd/sssd.conf";
const OWN_SETTINGS: &str = "/etc/sssd/conf.d";
const AUTHORITY: &str = "/etc/ldap/oneburst-ca.pem";
/// `DenyGroups` would also turn away a user none of whose groups has a name.
const SSHD_SETTINGS: &str = "AuthorizedKeysCommand /usr/bin/sss_ssh_authorizedkeys %u\nAuthorizedKeysCommandUser nobody\n\
                             Match Group oneburst-locked\n    DenyUsers *\n";
const WORD_LIST: &str = "/var/cache/cracklib/cracklib_dict.pwd";
const NOT_DISABLED: &str = "(!(userAccountControl:1.2.840.113556.1.4.803:=2))";
const PAM_SESSION: &str = "/etc/pam.d/common-session";

pub async fn run(source: &Source, cache: Cache) -> Result<()> {
    system::find("sssd", "sssd-ldap")?;
    login_rules::allow_only_groups(&source.rules.allowed_groups)?;
    let (conf, authority) =
        (configuration(source, cache, has_own_access_filter()), source.authority.as_deref().unwrap_or_default());
    if system::read(CONF) != conf || system::read(AUTHORITY) != authority {
        // Stopped first, so that an agent that dies here never leaves it running with other settings than the files'.
        Daemon::sssd().stop().await?;
        files::make_dir("/etc/ldap", PUBLIC_DIR)?;
        files::write(AUTHORITY, authority, PUBLIC)?;
        files::make_dir("/etc/sssd", PRIVATE_DIR)?;
        files::write(CONF, conf, PRIVATE)?;
    }
    if !Daemon::sssd().is_running() {
        start().await?;
    }
    sshd::configure("oneburst.conf", Some(SSHD_SETTINGS)).await
}

/// Whether the administrator's own settings restrict logins by a filter, which SSSD applies only if it is told to.
fn has_own_access_filter() -> bool {
    let files = std::fs::read_dir(OWN_SETTINGS).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut texts =
        files.filter(|path| path.extension().is_some_and(|extension| extension == "conf")).map(system::read);
    texts.any(|text| text.lines().any(|line| line.trim_start().starts_with("ldap_access_filter")))
}

pub async fn start() -> Result<()> {
    // It takes any process with the id in this file for itself, also after a reboot.
    ["/run/sssd.pid", "/run/sssd/sssd.pid"].into_iter().try_for_each(system::remove)?;
    Ok(Daemon::sssd().start().await?)
}

/// Whether oneburst has set SSSD up on this VM.
pub fn is_configured() -> bool {
    system::read(CONF).starts_with(HEADER)
}

/// Ends an SSSD that oneburst set up for a directory that is no longer wanted.
pub async fn retire() -> Result<()> {
    if is_configured() {
        Daemon::sssd().stop().await?;
        login_rules::allow_only_groups(&[])?;
        system::remove(CONF)?;
    }
    Ok(())
}

/// For users that `oneburst user add` did not make.
pub fn make_homes_at_login() -> Result<()> {
    let session = system::read(PAM_SESSION);
    if !session.is_empty() && !session.contains("pam_mkhomedir") {
        files::write(PAM_SESSION, session + "\nsession optional pam_mkhomedir.so umask=0077\n", PUBLIC)?;
    }
    Ok(())
}

/// SSSD's PAM module brings a check against a word list, and without that list nobody can change their password.
pub fn allow_password_changes() -> Result<()> {
    let exception = Path::new("/etc/security/pwquality.conf.d/oneburst.conf");
    if !Path::new("/etc/security/pwquality.conf").exists() || Path::new(WORD_LIST).exists() {
        return system::remove(exception);
    }
    if !exception.exists() {
        files::make_dir("/etc/security/pwquality.conf.d", PUBLIC_DIR)?;
        files::write(exception, "# Until the package cracklib-runtime is installed.\ndictcheck = 0\n", PUBLIC)?;
    }
    Ok(())
}

/// SSSD takes a value as it stands, to the end of its line.
fn configuration(source: &Source, cache: Cache, has_access_filter: bool) -> String {
    let cache_seconds = if cache == Cache::Brief { 1 } else { 60 };
    let trusted = if source.authority.is_some() { AUTHORITY } else { "/etc/ssl/certs/ca-certificates.crt" };
    let mut domain = vec![
        ("id_provider", "ldap".to_owned()),
        ("ldap_uri", source.urls.join(",")),
        ("ldap_search_base", source.base.to_string()),
        ("ldap_id_use_start_tls", source.start_tls.to_string()),
        ("ldap_tls_reqcert", "demand".to_owned()),
        ("ldap_tls_cacert", trusted.to_owned()),
        ("ldap_referrals", "false".to_owned()),
        ("entry_cache_timeout", cache_seconds.to_string()),
        // How soon it tries a server again that did not answer.
        ("offline_timeout", "5".to_owned()),
        ("offline_timeout_max", "30".to_owned()),
        ("offline_timeout_random_offset", "3".to_owned()),
        ("sudo_provider", "none".to_owned()),
        ("autofs_provider", "none".to_owned()),
    ];
    if cache == Cache::Whole {
        domain.extend([
            ("enumerate", "true".to_owned()),
            // It reads what has changed at the first interval, and forgets those who have gone at the second.
            ("ldap_enumeration_refresh_timeout", "10".to_owned()),
            ("ldap_purge_cache_timeout", "60".to_owned()),
        ]);
    }
    if let Some(login) = &source.login {
        domain.push(("ldap_default_bind_dn", login.user.to_string()));
        domain.push(("ldap_default_authtok", login.password.clone()));
    }
    match source.rules.schema {
        Schema::Rfc2307 => {}
        Schema::Rfc2307bis => domain.push(("ldap_schema", "rfc2307bis".to_owned())),
        Schema::ActiveDirectory => domain.extend([
            ("ldap_schema", "ad".to_owned()),
            ("ldap_id_mapping", source.rules.maps_ids.to_string()),
            ("case_sensitive", "false".to_owned()),
            // An account that is disabled would otherwise still log in with its SSH key.
            ("ldap_user_search_base", format!("{}?subtree?{NOT_DISABLED}", source.base)),
        ]),
    }
    // SSSD has one access provider, and only this one knows of expiry. So the allowed groups are left to PAM.
    let expiry_policy = if source.rules.schema == Schema::ActiveDirectory { "ad" } else { "shadow" };
    domain.extend([
        ("access_provider", "ldap".to_owned()),
        ("ldap_access_order", if has_access_filter { "expire, filter" } else { "expire" }.to_owned()),
        ("ldap_account_expire_policy", expiry_policy.to_owned()),
    ]);
    if source.is_plain() {
        domain.push(("ldap_auth_disable_tls_never_use_in_production", "true".to_owned()));
    }
    let line = |(key, value): &(&str, String)| format!("{key} = {}\n", value.replace(char::is_control, ""));
    let domain: String = domain.iter().map(line).collect();
    format!(
        "{HEADER}
[sssd]
domains = oneburst
services = nss, pam, ssh

[nss]
entry_negative_timeout = 0
memcache_timeout = {cache_seconds}
# In MB. Filling the usual 30 takes a fifth of the time that SSSD needs to start.
memcache_size_passwd = 1
memcache_size_group = 2
memcache_size_initgroups = 1
memcache_size_sid = 0
fallback_homedir = /home/%u
default_shell = /bin/bash

[domain/oneburst]
{domain}"
    )
}
