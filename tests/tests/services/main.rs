//! Users, storage, MPI, accounting and backups, with real slapd, SSSD, sshd, slurmdbd, MariaDB and Open MPI.

mod accounting;
mod backup;
mod closed_accounts;
mod keeping;
mod logins;
mod machines;
mod mail;
mod outside;
mod software;
mod user_commands;
mod users;

const DIRECTORY: &str = "inputs.ONEAPP_LDAP_ENABLE = 'yes'\n";
const ACCOUNTING: &str = "accounting = true\n";
const ASSOCIATION: &str = "sacctmgr -i add account physics; sacctmgr -i add user researcher account=physics";
/// It has all that a shell, a configuration file or an encoding could trip over.
const PASSWORD: &str = r#"pässwörd"ß'$HOME\n `id`;#%s 密\"#;

fn workers(count: u32) -> String {
    format!("pools.worker.min = {count}\n")
}

/// A line of a cluster file. JSON's strings are TOML's too.
fn input(name: &str, value: &str) -> String {
    format!("inputs.ONEAPP_{name} = {}\n", serde_json::json!(value))
}
