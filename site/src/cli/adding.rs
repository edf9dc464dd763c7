//! Adds one user or many: checks them all, makes all or none, and then gives each a home and an association.

use std::collections::{BTreeMap, HashSet};

use super::home;
use crate::directory::new_user::{Name, NewUser};
use crate::directory::people::{Holders, People};
use crate::error::warn;
use crate::{Error, Result, accounting, local_users};

/// Each try after the first is for a group that another call has made meanwhile.
const TRIES: usize = 5;

/// The users' ids, or else what is wrong, with the index of each user that it is wrong with.
pub type Added = std::result::Result<Vec<u32>, Vec<(usize, String)>>;

pub async fn add(people: &mut People, users: &[NewUser], has_accounting: bool) -> Result<Added> {
    let local = LocalAccounts::read()?;
    for _ in 0..TRIES {
        let (mut home_owners, mut problems) = (Vec::new(), Vec::new());
        for user in users {
            home_owners.push(home::owner(&user.home()).await?);
        }
        let holders = people.holders().await?;
        let (mut names, mut uids) = (HashSet::new(), HashSet::new());
        for (index, (user, home_owner)) in users.iter().zip(&home_owners).enumerate() {
            let repeated = match (names.insert(&user.name), user.uid.filter(|uid| !uids.insert(uid.get()))) {
                (false, _) => Some(format!("{} is there twice", user.name)),
                (_, uid) => uid.map(|uid| format!("the uid {} is there twice", uid.get())),
            };
            let problem = repeated.or_else(|| problem(user, *home_owner, &holders, &local, has_accounting));
            problems.extend(problem.map(|problem| (index, problem)));
        }
        if !problems.is_empty() {
            return Ok(Err(problems));
        } else if let Some(ids) = people.add_all(users, &holders).await? {
            // From here on the users exist, and adding them again would not mend anything.
            for ((user, id), _) in users.iter().zip(&ids).zip(home_owners).filter(|(_, owner)| owner.is_none()) {
                if let Err(error) = home::make(&user.home(), *id).await {
                    warn(format!("{error}. If the NFS server does not trust root, make it there, owned by {id}:{id}"));
                }
            }
            associate(users.iter().filter(|_| has_accounting)).await;
            return Ok(Ok(ids));
        }
    }
    Err(Error::Refused("the directory kept changing meanwhile, and nobody was added: try again".to_owned()))
}

fn problem(
    user: &NewUser,
    home_owner: Option<u32>,
    holders: &Holders,
    local: &LocalAccounts,
    has_accounting: bool,
) -> Option<String> {
    let (name, uid) = (&user.name, user.uid.map(|uid| uid.get()));
    let holder_of = |uid| holders.ids.get(&uid).map(String::as_str).or_else(|| local.holder_of(uid));
    Some(if local.has(name) {
        format!("the controller has a local user or group {name}: choose another name")
    } else if let Some(problem) = local.refusal_of_groups(name, &user.groups) {
        problem
    } else if holders.users.contains(name.as_str()) {
        format!("there already is a user {name}")
    } else if holders.groups.contains_key(name.as_str()) {
        format!("there already is a group {name}")
    } else if let Some((uid, holder)) = uid.zip(uid.and_then(holder_of)) {
        format!("the id {uid} belongs to {holder}")
    } else if let Some(owner) = home_owner.filter(|owner| Some(*owner) != uid) {
        let advice = "move it away first, so that the new user does not get another's files, or give them that uid";
        format!("{} exists, and belongs to uid {owner}: {advice}", user.home())
    } else if user.account.is_some() && !has_accounting {
        NO_ACCOUNTING.to_owned()
    } else {
        return None;
    })
}

pub const NO_ACCOUNTING: &str = "an account needs `accounting = true`, and this cluster keeps none";

async fn associate(users: impl Iterator<Item = &NewUser>) {
    let mut accounts = BTreeMap::<_, Vec<_>>::new();
    for user in users {
        accounts.entry(user.account.as_ref().map_or(accounting::ACCOUNT, Name::as_str)).or_default().push(&user.name);
    }
    for (account, names) in accounts {
        if let Err(error) = accounting::add_users(&names, account).await {
            let names = names.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(",");
            warn(format!("{error}. Once accounting works, run `sacctmgr add user {names} account={account}`"));
        }
    }
}

/// The controller's own files. They come first in every lookup, and would hide an entry of the directory.
pub struct LocalAccounts {
    users: String,
    groups: String,
}

impl LocalAccounts {
    pub fn read() -> Result<Self> {
        local_users::read_files().map(|[users, groups]| Self { users, groups })
    }

    fn entries(&self) -> impl Iterator<Item = local_users::Entry<'_>> {
        local_users::entries(&self.users).chain(local_users::entries(&self.groups))
    }

    fn has(&self, name: &Name) -> bool {
        self.entries().any(|entry| entry.name == name.as_str())
    }

    fn holder_of(&self, id: u32) -> Option<&str> {
        self.entries().find(|entry| entry.id == id).map(|entry| entry.name)
    }

    pub fn refusal_of_groups(&self, user: &Name, groups: &[Name]) -> Option<String> {
        let group =
            groups.iter().find(|group| local_users::entries(&self.groups).any(|it| it.name == group.as_str()))?;
        Some(format!(
            "{group} is a local group of the controller: leave it out, and then run `gpasswd --add {user} {group}`"
        ))
    }
}
