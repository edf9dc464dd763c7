//! Keeps the secrets that an administrator hands to oneburst from other users of the machine and of the network.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use toml::{Table, Value};
use url::{Host, Url};

const READABLE_BY_OTHERS: u32 = 0o044;
const OWNER_ONLY: u32 = 0o700;
/// A key with one of these in its name holds a secret, as `mail.password` and `inputs.ONEAPP_LDAP_BIND_PASSWORD` do.
const SECRET_WORDS: [&str; 3] = ["pass", "token", "secret"];

/// Leaves a file that holds a secret to its owner alone, and says so on standard error if that took a change. The error
/// is a sentence: others can read the file, and this user cannot change that.
pub fn restrict_to_owner(file: &File, path: &Path) -> Result<(), String> {
    let shown = path.display();
    let metadata = file.metadata().map_err(|cause| format!("cannot tell who may read {shown}: {cause}"))?;
    let mode = metadata.permissions().mode() & 0o777;
    // A pipe or a terminal keeps nothing.
    if !metadata.is_file() || mode & READABLE_BY_OTHERS == 0 {
        return Ok(());
    }
    file.set_permissions(Permissions::from_mode(mode & OWNER_ONLY)).ok();
    // Some file systems take the call and keep their mode.
    if !file.metadata().is_ok_and(|now| now.permissions().mode() & READABLE_BY_OTHERS == 0) {
        return Err(format!(
            "{shown} holds a password or a token that other users can read (mode {mode:o}), and its mode cannot be \
             changed from here; have its owner run `chmod 600` on it, or use a copy that only you can read"
        ));
    }
    eprintln!(
        "{shown} holds a password or a token, and other users could read it (mode {mode:o}). Now only its owner can. \
         Change the secret if you do not trust them with it."
    );
    Ok(())
}

/// Whether the text of a cluster file sets a password or a token.
pub(crate) fn holds_secret(text: &str) -> bool {
    fn in_table(table: &Table) -> bool {
        table.iter().any(|(key, value)| match value {
            Value::Table(inner) => in_table(inner),
            Value::String(text) if text.is_empty() => false,
            _ => names_a_secret(&key.to_lowercase()),
        })
    }
    text.parse().is_ok_and(|table| in_table(&table))
}

fn names_a_secret(key: &str) -> bool {
    // `munge_key` is a path.
    let is_private_key = key.contains("key") && !key.contains("public") && key != "munge_key";
    is_private_key || SECRET_WORDS.iter().any(|word| key.contains(word))
}

/// What to say before asking whether to go on, if any of these endpoints is plain HTTP to another machine.
pub fn cleartext_warning<'a>(endpoints: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let mut exposed: Vec<_> = endpoints.into_iter().filter(|endpoint| is_cleartext(endpoint)).collect();
    exposed.sort_unstable();
    exposed.dedup();
    if exposed.is_empty() {
        return None;
    }
    Some(format!(
        "Calls to {} are not encrypted. Each carries a password or a token for the whole OpenNebula account, which \
         anyone on the network in between can read and use. An https:// endpoint prevents that.",
        exposed.join(" and ")
    ))
}

fn is_cleartext(endpoint: &str) -> bool {
    let Ok(url) = Url::parse(endpoint.trim()) else { return false };
    let is_loopback = match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        None => false,
    };
    url.scheme() == "http" && !is_loopback
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ClusterFile;

    #[test]
    fn only_plain_http_to_another_machine_is_warned_of() {
        let safe = ["https://one.example/RPC2", "http://LOCALHOST:2633/RPC2", "http://127.0.1.1:2633", "http://[::1]/"];
        assert_eq!(cleartext_warning(safe), None);
        for exposed in ["http://10.0.0.1:2633/RPC2", "HTTP://one.example", "http://localhost.example/RPC2"] {
            let warning = cleartext_warning([safe[0], exposed, exposed]).unwrap();
            assert!(warning.starts_with(&format!("Calls to {exposed} are not encrypted.")), "{warning}");
        }
    }

    #[test]
    fn a_cluster_file_is_left_to_its_owner_only_if_it_holds_a_secret() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (text, before, after) in [
            ("[inputs]\noneapp_ldap_admin_password = 'hush'", 0o644, 0o600),
            ("inputs.ONEAPP_LDAP_BIND_PASSWORD = 1234", 0o640, 0o600),
            ("dashboard.token = '0123456789abcdef'", 0o444, 0o400),
            ("[mail]\nrelay = 'a'\nfrom = 'b@c'\nuser = 'b'\npassword = 'hush'", 0o664, 0o600),
            ("inputs.ONEAPP_LDAP_BIND_PASSWORD = ''", 0o644, 0o644),
            ("inputs.LICENCE_KEY = 'hush'", 0o644, 0o600),
            ("inputs.SSH_PUBLIC_KEY = 'ssh-ed25519 AAAA'", 0o644, 0o644),
            ("[pools.bypass]\nmax = 2", 0o644, 0o644),
        ] {
            file.as_file().set_permissions(Permissions::from_mode(0o600)).unwrap();
            std::fs::write(&file, text).unwrap();
            file.as_file().set_permissions(Permissions::from_mode(before)).unwrap();
            ClusterFile::load(&file).unwrap();
            assert_eq!(file.path().metadata().unwrap().permissions().mode() & 0o777, after, "{text}");
        }
    }
}
