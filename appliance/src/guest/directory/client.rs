//! Connects to a directory as SSSD will, so that each way of failing gets its own message.

use std::sync::Arc;
use std::time::Duration;

use ldap3::{Ldap, LdapConnAsync, LdapConnSettings, LdapError, Scope};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use super::Source;
use crate::guest::{Error, Result};

pub const LIMIT: Duration = Duration::from_secs(10);
pub const NO_SUCH_OBJECT: u32 = 32;
const INVALID_CREDENTIALS: u32 = 49;

/// The code with which the server has refused.
pub fn code(error: &LdapError) -> Option<u32> {
    if let LdapError::LdapResult { result } = error { Some(result.rc) } else { None }
}

pub async fn open(url: &str, settings: LdapConnSettings) -> Result<Ldap, LdapError> {
    let (connection, ldap) = LdapConnAsync::with_settings(settings.set_conn_timeout(LIMIT), url).await?;
    // It ends with its last handle, and whatever else ends it shows in the request that was under way.
    tokio::spawn(connection.drive());
    Ok(ldap)
}

/// To the first server that answers.
pub async fn connect(source: &Source) -> Result<(Ldap, &str)> {
    let (tls, mut first_error) = (tls(source.authority.as_deref()), None);
    for url in &source.urls {
        match open(url, LdapConnSettings::new().set_config(Arc::clone(&tls)).set_starttls(source.start_tls)).await {
            Ok(ldap) => return Ok((ldap, url)),
            Err(error) => first_error = first_error.or(Some(explain(url.clone(), &error))),
        }
    }
    Err(first_error.unwrap_or_else(|| Error::Refused("the cluster record names no directory server".to_owned())))
}

/// Connects, logs in, and reads the base entry.
pub async fn enter(source: &Source) -> Result<Ldap> {
    let (mut ldap, url) = connect(source).await?;
    let url = url.to_owned();
    if let Some(login) = &source.login {
        let bound = ldap.with_timeout(LIMIT).simple_bind(login.user.as_str(), &login.password).await;
        bound.and_then(|result| result.success()).map_err(|error| match code(&error) {
            Some(INVALID_CREDENTIALS) => Error::WrongPassword { url: url.clone(), user: login.user.to_string() },
            _ => Error::failed(format!("log in to the directory at {url} as {}", login.user))(error),
        })?;
    }
    let found = ldap.with_timeout(LIMIT).search(source.base.as_str(), Scope::Base, "(objectClass=*)", ["1.1"]).await;
    match found.and_then(|found| found.success()) {
        Ok((entries, _)) if !entries.is_empty() => Ok(ldap),
        Err(error) if code(&error) != Some(NO_SUCH_OBJECT) => {
            Err(Error::failed(format!("read {} in the directory at {url}", source.base))(error))
        }
        _ => {
            let reader = source.login.as_ref().map_or("an anonymous user".to_owned(), |login| login.user.to_string());
            Err(Error::NoSuchBase { url, base: source.base.to_string(), reader })
        }
    }
}

pub async fn check(source: &Source) -> Result<()> {
    enter(source).await?.with_timeout(LIMIT).unbind().await.ok();
    Ok(())
}

fn explain(url: String, error: &LdapError) -> Error {
    let tls = match error {
        LdapError::LdapResult { .. } => return Error::NoStartTls { url },
        LdapError::Io { source } => source.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    match tls {
        Some(rustls::Error::InvalidCertificate(cause)) => Error::Untrusted { url, cause: cause.to_string() },
        _ => Error::DirectoryDown { url, cause: error.to_string() },
    }
}

fn tls(authority: Option<&str>) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authority {
        Some(pem) => CertificateDer::pem_slice_iter(pem.as_bytes()).filter_map(Result::ok).collect(),
        None => rustls_native_certs::load_native_certs().certs,
    });
    ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the provider speaks TLS 1.2 and 1.3")
        .with_root_certificates(roots)
        .with_no_client_auth()
        .into()
}
