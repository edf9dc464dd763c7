//! Finds the site's users whom VMs would not know. VMs get the accounts of the head node's /etc/passwd, and those of a
//! directory that the configuration names.

use std::collections::BTreeSet;
use std::path::PathBuf;

use nix::unistd::User;
use oneburst_appliance::guest::{local_users, storage, system};
use oneburst_cluster::{Attach, Config};
use oneburst_model::printable;
use oneburst_slurm::Slurm;

use super::finding::{Finding, Level};
use super::lookup::CachedLookup;
use super::programs::setting_with_paths;
use super::site_conf::SiteConf;

const DIRECTORY_INPUT: &str = "ONEAPP_LDAP_URL";
/// In `in_image`, the administrator's word that the image finds the site's users by itself.
const USERS_IN_IMAGE: &str = "users";
const MAX_NAMED: usize = 3;

pub async fn finding(config: &Config, attach: &Attach, site: &SiteConf, slurm: &Slurm) -> Option<Finding> {
    let has_directory = config.inputs.get(DIRECTORY_INPUT).is_some_and(|url| !url.trim().is_empty());
    if has_directory || attach.in_image.contains(&PathBuf::from(USERS_IN_IMAGE)) {
        return None;
    }
    let local = local_names();
    // A job shows that its owner is real, even if this host cannot look that user up.
    let mut unknown = &slurm.job_owners().await.unwrap_or_default() - &local;
    let in_accounting = slurm.accounting_users().await.unwrap_or_default();
    unknown.extend(CachedLookup::default().get(in_accounting, |names, _| directory_users(names)).await.clone());

    let whom = if !unknown.is_empty() {
        let names: Vec<_> = unknown.iter().take(MAX_NAMED).map(|name| printable(name)).collect();
        format!("users who are not in this host's /etc/passwd, such as {}", names.join(", "))
    } else if site.has_option("AuthInfo", "use_client_ids") {
        "users whom only the login hosts know, as use_client_ids allows".to_owned()
    } else {
        return None;
    };
    let problem = format!("VMs would not know {whom}. Their jobs would run there as a bare uid, with no name or home");
    let advice = format!(
        "Name the site's directory in {DIRECTORY_INPUT}, under [inputs]. If the image finds these users by itself, say so."
    );
    let line = setting_with_paths("in_image", attach.in_image.iter().cloned().chain([USERS_IN_IMAGE.into()]));
    Some(Finding::new(Level::Warning, "users", problem).advising(advice).with_setting(line))
}

fn local_names() -> BTreeSet<String> {
    local_users::entries(&system::read(local_users::PASSWD)).map(|entry| entry.name.to_owned()).collect()
}

/// A few users whom this host has from a directory. That need not list its users, so these `names` are asked for, and
/// those of the folders in /home.
fn directory_users(mut names: BTreeSet<String>) -> BTreeSet<String> {
    let homes = std::fs::read_dir(storage::HOME).into_iter().flatten().flatten();
    names.extend(homes.filter_map(|home| home.file_name().into_string().ok()));
    let others = &names - &local_names();
    others.into_iter().filter(|name| matches!(User::from_name(name), Ok(Some(_)))).take(MAX_NAMED).collect()
}
