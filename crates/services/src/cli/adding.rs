//! Adds one user or many. All are checked before any is made, and a call that is cut off is finished by the next.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use oneburst_appliance::guest::error::warn;
use oneburst_appliance::guest::local_users;
use oneburst_appliance::guest::storage::{self, HOME};
use serde::Serialize;

use super::home;
use super::journal::{Adding, Journal, fingerprint};
use super::progress::Progress;
use crate::directory::new_user::{Name, NewUser, Uid};
use crate::directory::people::{Holders, People};
use crate::used_ids::{self, HomeOwners};
use crate::{Error, Result, accounting};

pub const NO_ACCOUNTING: &str = "an account needs `accounting = true`, and this cluster keeps none";
const ASSOCIATIONS_AT_ONCE: usize = 100;
const ROOT: u32 = 0;

/// A user to add. It holds a password, and so has no `Debug`.
#[derive(Serialize)]
pub struct Request<'a> {
    pub user: &'a NewUser,
    pub password: Option<&'a str>,
}

/// The users' ids, or else what is wrong, with the index of each user that it is wrong with.
pub type Added = std::result::Result<Vec<u32>, Vec<(usize, String)>>;

/// All that a new user could clash with.
struct Surroundings {
    holders: Holders,
    local: LocalAccounts,
    homes: HomeOwners,
    has_accounting: bool,
}

/// Leaves it to the caller to save the journal afterwards, which is what makes the users count as finished.
pub async fn add(
    people: &mut People,
    journal: &mut Journal,
    requests: &[Request<'_>],
    has_accounting: bool,
) -> Result<Added> {
    let mut homes = HomeOwners::read().await?;
    let mut progress = Progress::start();
    // An automounter lists only the homes that are in use, so each is also asked for by name.
    for (done, Request { user, .. }) in requests.iter().enumerate() {
        progress.report("Checking homes", done, requests.len());
        homes.owner_by_path.extend(home::owner(&user.home()).await?.map(|owner| (user.home(), owner)));
    }
    // slapd drops a caller that was idle for as long as the lock or /home may have taken.
    people.reconnect().await?;
    let around =
        Surroundings { holders: people.holders().await?, local: LocalAccounts::read()?, homes, has_accounting };
    let users: Vec<_> = requests.iter().map(|request| request.user).collect();
    let begun: Vec<_> = users.iter().map(|user| around.begun_earlier(user, journal)).collect();
    let problems = around.problems(&users, &begun);
    if !problems.is_empty() {
        return Ok(Err(problems));
    }

    // Every id is settled, and written down, before anything is made.
    let new_groups = around.new_groups(&users);
    let promised = users.iter().filter_map(|user| user.uid.map(Uid::get)).chain(begun.iter().flatten().map(|it| it.id));
    let lacking_an_id = users.iter().zip(&begun).filter(|(user, begun)| user.uid.is_none() && begun.is_none()).count();
    let fresh_ids = people.allocate(lacking_an_id + new_groups.len(), &promised.collect(), &around.homes.ids).await?;
    let mut fresh_ids = fresh_ids.into_iter();
    let mut plans = Vec::new();
    for (user, begun) in users.iter().zip(begun) {
        let plan = begun.unwrap_or_else(|| Adding {
            request: fingerprint(user),
            id: user.uid.map(Uid::get).or_else(|| fresh_ids.next()).expect("an id was allocated for each"),
            makes_home: !around.homes.owner_by_path.contains_key(&user.home()),
        });
        journal.entries.removing.remove(user.name.as_str());
        journal.entries.adding.insert(user.name.to_string(), plan.clone());
        plans.push(plan);
    }
    journal.save()?;

    let new_groups: Vec<_> = new_groups.into_iter().zip(fresh_ids).collect();
    make_all(people, requests, &plans, &new_groups, has_accounting).await.map_err(|error| {
        Error::Refused(format!("{error}. Once that is mended, run the same command again to finish"))
    })?;
    for user in users {
        journal.entries.adding.remove(user.name.as_str());
    }
    Ok(Ok(plans.iter().map(|plan| plan.id).collect()))
}

/// Each step leaves alone what is there already.
async fn make_all(
    people: &mut People,
    requests: &[Request<'_>],
    plans: &[Adding],
    new_groups: &[(&Name, u32)],
    has_accounting: bool,
) -> Result<()> {
    let mut progress = Progress::start();
    for (group, id) in new_groups {
        people.make_group(group, *id).await?;
    }
    let mut members = BTreeMap::<_, Vec<_>>::new();
    for (done, (Request { user, password }, plan)) in requests.iter().zip(plans).enumerate() {
        progress.report("Adding users to the directory", done, requests.len());
        people.make_user(user, plan.id).await?;
        if let Some(password) = password {
            people.set_password(&user.name, password).await?;
        }
        user.groups.iter().for_each(|group| members.entry(group).or_default().push(&user.name));
    }
    for (group, names) in members {
        people.add_members(group, &names).await?;
    }
    used_ids::mark_last_directory_id(people.last_id().await?).await;

    for (done, (request, plan)) in requests.iter().zip(plans).enumerate().filter(|(_, (_, plan))| plan.makes_home) {
        progress.report("Making homes", done, requests.len());
        match home::make(&request.user.home(), plan.id).await {
            Err(error) if storage::is_shared(HOME) => {
                warn(format!(
                    "{error}. If the NFS server does not trust root, make it there, owned by {0}:{0}",
                    plan.id
                ));
            }
            made => made?,
        }
    }
    if has_accounting { associate(requests, &mut progress).await } else { Ok(()) }
}

async fn associate(requests: &[Request<'_>], progress: &mut Progress) -> Result<()> {
    let mut accounts = BTreeMap::<_, Vec<_>>::new();
    for Request { user, .. } in requests {
        accounts.entry(user.account.as_ref().map_or(accounting::ACCOUNT, Name::as_str)).or_default().push(&user.name);
    }
    let mut done = 0;
    for (account, names) in accounts {
        for batch in names.chunks(ASSOCIATIONS_AT_ONCE) {
            progress.report("Adding users to Slurm's accounts", done, requests.len());
            accounting::add_users(batch, account).await?;
            done += batch.len();
        }
    }
    Ok(())
}

impl Surroundings {
    /// What an earlier call with the same request had settled for this user, if that still stands.
    fn begun_earlier(&self, user: &NewUser, journal: &Journal) -> Option<Adding> {
        let name = user.name.as_str();
        let begun = journal.entries.adding.get(name).filter(|begun| begun.request == fingerprint(user))?;
        let home_owner = self.homes.owner_by_path.get(&user.home());
        // A home is root's for a moment while it is being made.
        let has_own_home = home_owner.is_none_or(|owner| *owner == begun.id || (*owner == ROOT && begun.makes_home));
        (self.holders.users.get(name) == Some(&begun.id) && has_own_home).then(|| begun.clone())
    }

    fn problems(&self, users: &[&NewUser], begun: &[Option<Adding>]) -> Vec<(usize, String)> {
        let mut names = HashSet::new();
        let mut uids = HashSet::new();
        let mut problems = Vec::new();
        for (index, (user, begun)) in users.iter().zip(begun).enumerate() {
            let is_new_name = names.insert(&user.name);
            let repeated_uid = user.uid.map(Uid::get).filter(|uid| !uids.insert(*uid));
            let problem = if !is_new_name {
                Some(format!("{} is there twice", user.name))
            } else if let Some(uid) = repeated_uid {
                Some(format!("the uid {uid} is there twice"))
            } else if begun.is_none() {
                self.problem(user)
            } else {
                None
            };
            problems.extend(problem.map(|problem| (index, problem)));
        }
        problems
    }

    fn problem(&self, user: &NewUser) -> Option<String> {
        let name = &user.name;
        let uid = user.uid.map(Uid::get);
        let home_owner = self.homes.owner_by_path.get(&user.home()).copied();
        let holder_of = |uid| self.holders.ids.get(&uid).map(String::as_str).or_else(|| self.local.holder_of(uid));
        Some(if self.local.has(name) {
            format!("the controller has a local user or group {name}: choose another name")
        } else if let Some(problem) = self.local.refusal_of_groups(name, &user.groups) {
            problem
        } else if self.holders.users.contains_key(name.as_str()) {
            format!("there already is a user {name}")
        } else if self.holders.groups.contains(name.as_str()) {
            format!("there already is a group {name}")
        } else if let Some((uid, holder)) = uid.zip(uid.and_then(holder_of)) {
            format!("the id {uid} belongs to {holder}")
        } else if let Some(owner) = home_owner.filter(|owner| Some(*owner) != uid) {
            let advice = "move it away first, so that the new user does not get another's files, or give them that uid";
            format!("{} exists, and belongs to uid {owner}: {advice}", user.home())
        } else if home_owner.is_none()
            && let Some((uid, path)) = uid.zip(uid.and_then(|uid| self.homes.first_path_of(uid)))
        {
            let advice = format!("choose another, or if it is the same person, move that to {} first", user.home());
            format!("the id {uid} owns {}: {advice}", oneburst_model::printable(path))
        } else if user.account.is_some() && !self.has_accounting {
            NO_ACCOUNTING.to_owned()
        } else {
            return None;
        })
    }

    /// The further groups that do not exist yet, in the order in which they are first named.
    fn new_groups<'a>(&self, users: &[&'a NewUser]) -> Vec<&'a Name> {
        // Each user's name is also that of their own group.
        let mut known: BTreeSet<_> = users.iter().map(|user| &user.name).collect();
        let named = users.iter().flat_map(|user| &user.groups);
        named.filter(|group| !self.holders.groups.contains(group.as_str()) && known.insert(*group)).collect()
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
