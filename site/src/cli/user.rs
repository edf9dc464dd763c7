//! `oneburst user`.

use std::path::PathBuf;

use clap::Subcommand;
use comfy_table::{Table, presets};
use oneburst_model::printable;

use super::{home, input, warn};
use crate::directory::Schema;
use crate::directory::people::{Name, People, User};
use crate::notice::Notice;
use crate::{Error, Result, accounting, local_users};

#[derive(Subcommand)]
pub enum Command {
    /// Add a user, with a home directory and a group of their own. They can log in and run jobs at once
    #[command(after_help = "Example:\n  sudo oneburst user add ada --ssh-key ada.pub --group physics")]
    Add {
        name: Name,
        /// A file of public keys, or - for standard input. May be repeated
        #[arg(long, value_name = "FILE")]
        ssh_key: Vec<PathBuf>,
        /// A further group, which is made if it is new. May be repeated
        #[arg(long, value_name = "GROUP", value_delimiter = ',')]
        group: Vec<Name>,
    },
    /// List the directory's users
    #[command(after_help = "Example:\n  sudo oneburst user list --json")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a user. Their id is never given out again
    #[command(after_help = "Example:\n  sudo oneburst user remove ada --delete-home")]
    Remove {
        name: Name,
        /// Delete the home directory too
        #[arg(long)]
        delete_home: bool,
    },
    /// Set a user's password. It is asked for, or else read from standard input
    #[command(after_help = "Example:\n  sudo oneburst user passwd ada")]
    Passwd { name: Name },
    /// Replace a user's SSH keys
    #[command(after_help = "Example:\n  sudo oneburst user keys ada laptop.pub desk.pub")]
    Keys {
        name: Name,
        /// Files of public keys, or - for standard input
        #[arg(value_name = "FILE", required_unless_present = "none")]
        files: Vec<PathBuf>,
        /// Leave the user with no key in the directory
        #[arg(long, conflicts_with = "files")]
        none: bool,
    },
}

impl Command {
    pub async fn run(self) -> Result<String> {
        let notice = Notice::load()?;
        let mut people = match (&notice.directory, &self) {
            (Some(source), _) if source.own => People::open(&source.base).await?,
            (Some(source), Self::List { .. }) if source.rules.schema == Schema::ActiveDirectory => {
                return Err(Error::Refused(
                    "the users are in an Active Directory: look one up with `id NAME`".to_owned(),
                ));
            }
            (Some(source), Self::List { .. }) => People::read_only(source).await?,
            (Some(source), _) => {
                let urls = source.urls.join(", ");
                return Err(Error::Refused(format!("the users are in an outside directory: change them at {urls}")));
            }
            (None, _) => {
                let advice = match notice.settled {
                    true => {
                        "this cluster has no directory: set ONEAPP_LDAP_ENABLE=YES, or use `adduser` on the \
                             controller, whose users the workers follow"
                    }
                    false => "the controller has not finished starting: see `oneburst status`",
                };
                return Err(Error::Refused(advice.to_owned()));
            }
        };
        match self {
            Self::Add { name, ssh_key, group } => {
                add(&mut people, &name, &input::ssh_keys(&ssh_key)?, &group, notice.accounting).await
            }
            Self::List { json: true } => {
                serde_json::to_string_pretty(&people.list().await?).map_err(Error::failed("write JSON"))
            }
            Self::List { json: false } => Ok(table(&people.list().await?)),
            Self::Remove { name, delete_home } => remove(&mut people, &name, delete_home, notice.accounting).await,
            Self::Passwd { name } => {
                // Asked first, so that a mistyped name is found before a password is typed. slapd drops an idle caller.
                people.require(&name).await?;
                let password = input::password()?;
                people.reopen().await?.set_password(&name, &password).await?;
                Ok(format!("The password of {name} is set."))
            }
            Self::Keys { name, files, .. } => {
                let keys = input::ssh_keys(&files)?;
                people.set_keys(&name, &keys).await?;
                Ok(format!("SSH keys of {name} in the directory: {}.", keys.len()))
            }
        }
    }
}

async fn add(people: &mut People, name: &Name, keys: &[String], groups: &[Name], accounting: bool) -> Result<String> {
    // The local files come first in every lookup, and would hide the entry.
    let [local_users, local_groups] = local_users::read_files()?;
    let is_in = |file: &str, name: &Name| local_users::entries(file).any(|entry| entry.name == name.as_str());
    if is_in(&local_users, name) || is_in(&local_groups, name) {
        return Err(Error::Refused(format!("the controller has a local user or group {name}: choose another name")));
    } else if let Some(group) = groups.iter().find(|group| is_in(&local_groups, group)) {
        let advice = format!("leave it out, and then run `gpasswd --add {name} {group}`");
        return Err(Error::Refused(format!("{group} is a local group of the controller: {advice}")));
    }
    let home = format!("/home/{name}");
    if let Some(owner) = home::owner(&home).await?
        && !people.has_user(name).await?
    {
        let advice = "move it away first, so that the new user does not get another's files";
        return Err(Error::Refused(format!("{home} exists, and belongs to uid {owner}: {advice}")));
    }
    let id = people.add(name, &home, keys).await?;
    for group in groups {
        people.join(name, group).await?;
    }
    // From here on the user exists, and a second `add` would not mend anything.
    if let Err(error) = home::make(&home, id).await {
        warn(format!("{error}. If the NFS server does not trust root, make it there, owned by {id}:{id}"));
    }
    if accounting && let Err(error) = accounting::add_user(name).await {
        warn(format!("{error}. Once accounting works, run `sacctmgr add user {name} account={}`", accounting::ACCOUNT));
    }
    let next =
        if keys.is_empty() { format!(" To log in they need `oneburst user passwd {name}`.") } else { String::new() };
    Ok(format!("Added {name}, with uid {id} and the home {home}.{next}"))
}

async fn remove(people: &mut People, name: &Name, delete_home: bool, accounting: bool) -> Result<String> {
    let (id, home) = people.remove(name).await?;
    if accounting && let Err(error) = accounting::remove_user(name).await {
        warn(format!("{error}. Run `sacctmgr delete user {name}` later"));
    }
    if delete_home {
        home::delete(&home, id).await.map_err(|error| Error::Refused(format!("{name} is removed, but {error}")))?;
    }
    Ok(format!("Removed {name}. {} is {}.", printable(&home), if delete_home { "deleted" } else { "kept" }))
}

fn table(users: &[User]) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(["NAME", "UID", "GROUPS", "HOME", "SSH KEYS"]);
    for User { name, uid, groups, home, ssh_keys, .. } in users {
        table.add_row([name, &uid.to_string(), &groups.join(","), home, &ssh_keys.to_string()].map(|it| printable(it)));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}
