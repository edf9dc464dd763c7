//! The parts of `/etc` that make one controller the same machine as the last: its SSH host keys, and its local users.
//!
//! They share their files or their folder with what belongs to the image, so they are copied and not mounted.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use oneburst_appliance::files::{self, PRIVATE, PUBLIC};
use oneburst_appliance::guest::local_users::{self, entries};
use oneburst_appliance::guest::sshd;
use oneburst_appliance::guest::system::{self, SHORT};
use oneburst_appliance::store::Store;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::backup::accounts::Accounts;

const FILE: &str = "identity.json";
const SSH_DIR: &str = "/etc/ssh";
/// On the VM's own disk, once it has taken the identity up.
const RESTORED: &str = "/var/lib/oneburst-identity-restored";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Identity {
    accounts: Accounts,
    /// The members of system groups, such as `sudo`, who are people.
    members: BTreeMap<String, Vec<String>>,
    ssh_files: BTreeMap<String, String>,
    /// Those of `ssh_files` that not everyone could read.
    #[serde(default)]
    private_ssh_files: BTreeSet<String>,
}

fn store(state: &Path) -> Store<Identity> {
    Store::new(state.join(FILE), VERSION, PRIVATE)
}

pub fn save(state: &Path) -> Result<()> {
    let [users, groups] = local_users::read_files()?;
    let is_a_person = |name: &&str| entries(&users).any(|user| user.name == *name && user.is_regular());
    let of_a_group = |group: local_users::Entry| {
        (group.name.to_owned(), group.rest.split(',').filter(is_a_person).map(String::from).collect::<Vec<_>>())
    };
    let members =
        entries(&groups).filter(|group| !group.is_regular()).map(of_a_group).filter(|it| !it.1.is_empty()).collect();
    let names =
        std::fs::read_dir(SSH_DIR).into_iter().flatten().flatten().filter_map(|it| it.file_name().into_string().ok());
    let names = names.filter(|name| name.starts_with("ssh_host_") || name == "ssh_known_hosts");
    let ssh_files: BTreeMap<_, _> =
        names.map(|name| (name.clone(), system::read(Path::new(SSH_DIR).join(name)))).collect();
    let is_public =
        |name: &String| Path::new(SSH_DIR).join(name).metadata().is_ok_and(|about| about.mode() & 0o004 != 0);
    let private_ssh_files = ssh_files.keys().filter(|name| !is_public(name)).cloned().collect();
    let identity = Identity { accounts: Accounts::read()?, members, ssh_files, private_ssh_files };
    Ok(store(state).save(&identity)?)
}

/// Only once for each VM, whose own files are the newer ones from then on.
pub async fn restore(state: &Path) -> Result<()> {
    if !Path::new(RESTORED).exists()
        && let Some(identity) = store(state).load()?
    {
        identity.accounts.check().and_then(|()| identity.accounts.install())?;
        for (group, user) in
            identity.members.iter().flat_map(|(group, users)| users.iter().map(move |user| (group, user)))
        {
            let mut gpasswd = system::unconfined("gpasswd").await;
            // The new image may have no such group.
            if let Err(error) =
                system::run(&format!("add {user} to {group}"), gpasswd.args(["--add", user, group]), SHORT).await
            {
                tracing::warn!("{error}");
            }
        }
        for (name, text) in &identity.ssh_files {
            // An earlier release has not listed the private ones.
            let is_private = identity.private_ssh_files.contains(name) || text.contains("PRIVATE KEY");
            files::write(Path::new(SSH_DIR).join(name), text, if is_private { PRIVATE } else { PUBLIC })?;
        }
        sshd::reload().await?;
    }
    Ok(files::write(RESTORED, "", PUBLIC).map(drop)?)
}
