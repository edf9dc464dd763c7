//! Users and groups in the directory.
//!
//! Each change is one LDAP operation that is safe to repeat. LDAP transactions are not used: slapd 2.6.10 answers an
//! operation of one before it has finished with it, and crashes if the transaction's end arrives in between.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ldap3::controls::RawControl;
use ldap3::exop::PasswordModify;
use ldap3::{Ldap, LdapConnSettings, LdapError, Mod, Scope, SearchEntry, ldap_escape};
use oneburst_appliance::guest::directory::client::{self, LIMIT, code};
use oneburst_appliance::guest::directory::{Dn, Source};
use oneburst_appliance::guest::local_users;
use serde::Serialize;

use super::new_user::{Name, NewUser, RESERVED_IDS};
use super::server;
use crate::{Error, Result};

/// Clear of the ids that `adduser` gives.
pub const FIRST_ID: u32 = 10_000;
/// sshd turns this group's members away.
pub const LOCKED_GROUP: &str = "oneburst-locked";
const PERMISSIVE_MODIFY: &str = "1.2.840.113556.1.4.1413";
const NO_SUCH_VALUE: u32 = 16;
const VALUE_EXISTS: u32 = 20;
const ENTRY_EXISTS: u32 = 68;

#[derive(Serialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// The primary one first.
    pub groups: Vec<String>,
    pub home: String,
    pub ssh_keys: usize,
    pub full_name: String,
    pub shell: String,
    pub locked: bool,
}

/// The names and ids that are in use.
#[derive(Default)]
pub struct Holders {
    /// With each one's uid.
    pub users: HashMap<String, u32>,
    pub groups: HashSet<String>,
    /// With the name of a user or a group that has it.
    pub ids: HashMap<u32, String>,
}

pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

pub struct People {
    ldap: Ldap,
    base: Dn,
}

fn text(entry: &SearchEntry, attribute: &str) -> String {
    values(entry, attribute).first().cloned().unwrap_or_default()
}

fn values<'a>(entry: &'a SearchEntry, attribute: &str) -> &'a [String] {
    entry.attrs.get(attribute).map_or(&[], Vec::as_slice)
}

fn number(entry: &SearchEntry, attribute: &str) -> u32 {
    text(entry, attribute).parse().unwrap_or_default()
}

fn one(value: &str) -> HashSet<&str> {
    HashSet::from([value])
}

fn by_attribute<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<(&'a str, HashSet<&'a str>)> {
    let mut attributes = BTreeMap::<_, HashSet<_>>::new();
    pairs.for_each(|(attribute, value)| _ = attributes.entry(attribute).or_default().insert(value));
    attributes.into_iter().collect()
}

/// Whether the change was made. Being refused with the code `harmless` is no error.
fn made(doing: &str, harmless: u32, outcome: Result<ldap3::LdapResult, LdapError>) -> Result<bool> {
    match outcome.and_then(|result| result.success()) {
        Err(error) if code(&error) == Some(harmless) => Ok(false),
        outcome => outcome.map(|_| true).map_err(Error::failed(doing)),
    }
}

/// The ids to give out when the counter stands at `next`. An id that has files and no holder shows that the counter was
/// once further on, as before a restore, so those below it may have been given out too.
fn free_ids(next: u32, held: &HashSet<u32>, of_files: &BTreeSet<u32>) -> impl Iterator<Item = u32> {
    let highest_orphan = of_files.range(FIRST_ID..RESERVED_IDS.start).rfind(|id| !held.contains(id));
    let first = highest_orphan.map_or(next, |orphan| next.max(orphan + 1));
    (first..u32::MAX - 1).filter(|id| !RESERVED_IDS.contains(id) && !held.contains(id) && !of_files.contains(id))
}

impl People {
    /// The controller's own directory, as root.
    pub async fn open(base: &Dn) -> Result<Self> {
        let open = async {
            let mut ldap = client::open(server::SOCKET_URL, LdapConnSettings::new()).await?;
            ldap.with_timeout(LIMIT).sasl_external_bind().await?.success()?;
            Ok(Self { ldap, base: base.clone() })
        };
        open.await.map_err(Error::failed::<LdapError>("reach slapd on the controller"))
    }

    /// slapd drops a caller that has been idle for two minutes.
    pub async fn reconnect(&mut self) -> Result<()> {
        *self = Self::open(&self.base).await?;
        Ok(())
    }

    /// Any directory, as SSSD sees it.
    pub async fn read_only(source: &Source) -> Result<Self> {
        Ok(Self { ldap: client::enter(source).await?, base: source.base.clone() })
    }

    /// Makes whichever of the fixed entries is missing. slapd adds the attribute that names an entry by itself.
    pub async fn lay_out(&mut self) -> Result<()> {
        let (base, unit) = (self.base.clone(), [("objectClass", "organizationalUnit")]);
        let top: &[_] = match base.kind().as_str() {
            "o" => &[("objectClass", "organization")],
            "ou" => &unit,
            "dc" => &[("objectClass", "organization"), ("objectClass", "dcObject"), ("o", "oneburst")],
            _ => &[("objectClass", "organization"), ("objectClass", "extensibleObject"), ("o", "oneburst")],
        };
        self.make(&base, top).await?;
        self.make(&base.child("ou", "People"), &unit).await?;
        self.make(&base.child("ou", "Groups"), &unit).await?;
        let first = FIRST_ID.to_string();
        let counter = [("objectClass", "device"), ("objectClass", "extensibleObject"), ("uidNumber", &first)];
        self.make(&self.counter(), &counter).await.map(drop)
    }

    pub async fn list(&mut self) -> Result<Vec<User>> {
        let groups = self.search("(objectClass=posixGroup)").await?;
        let user = |entry: &SearchEntry| {
            let (name, gid) = (text(entry, "uid"), number(entry, "gidNumber"));
            let is_primary = |group: &SearchEntry| number(group, "gidNumber") == gid;
            let own = groups.iter().filter(|group| is_primary(group) || values(group, "memberUid").contains(&name));
            let mut own: Vec<_> = own.map(|group| (!is_primary(group), text(group, "cn"))).collect();
            own.sort();
            User {
                locked: own.iter().any(|(_, group)| group == LOCKED_GROUP),
                full_name: text(entry, "cn"),
                shell: text(entry, "loginShell"),
                groups: own.into_iter().map(|(_, group)| group).collect(),
                uid: number(entry, "uidNumber"),
                home: text(entry, "homeDirectory"),
                ssh_keys: values(entry, "sshPublicKey").len(),
                name,
                gid,
            }
        };
        let mut users: Vec<_> = self.search("(objectClass=posixAccount)").await?.iter().map(user).collect();
        users.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(users)
    }

    pub async fn require(&mut self, name: &Name) -> Result<()> {
        self.user(name).await.map(drop)
    }

    pub async fn holders(&mut self) -> Result<Holders> {
        let mut holders = Holders::default();
        for user in self.search("(objectClass=posixAccount)").await? {
            holders.ids.extend(["uidNumber", "gidNumber"].map(|id| (number(&user, id), text(&user, "uid"))));
            holders.users.insert(text(&user, "uid"), number(&user, "uidNumber"));
        }
        for group in self.search("(objectClass=posixGroup)").await? {
            holders.ids.entry(number(&group, "gidNumber")).or_insert_with(|| text(&group, "cn"));
            holders.groups.insert(text(&group, "cn"));
        }
        Ok(holders)
    }

    pub async fn look_up(&mut self, name: &Name) -> Result<Option<Account>> {
        let account = |user: SearchEntry| Account {
            uid: number(&user, "uidNumber"),
            gid: number(&user, "gidNumber"),
            home: text(&user, "homeDirectory"),
        };
        Ok(self.find("posixAccount", "uid", name.as_str()).await?.map(account))
    }

    pub fn no_such_user(name: &Name) -> Error {
        Error::Refused(format!("the directory has no user {name}: see `oneburst user list`"))
    }

    /// Makes the user and a group of their own, unless those are there.
    pub async fn make_user(&mut self, user: &NewUser, id: u32) -> Result<()> {
        let dn = self.base.child("ou", "People").child("uid", user.name.as_str());
        let attributes = user.attributes(id);
        let pairs: Vec<_> = attributes.iter().map(|(attribute, value)| (*attribute, value.as_str())).collect();
        if !self.make(&dn, &pairs).await? && self.look_up(&user.name).await?.is_none_or(|found| found.uid != id) {
            return Err(Error::failed(format!("add {dn}"))("another entry has that name"));
        }
        self.make_group(&user.name, id).await.map(drop)
    }

    /// Those who are members already stay so.
    pub async fn add_members(&mut self, group: &Name, users: &[&Name]) -> Result<()> {
        let found = self.find("posixGroup", "cn", group.as_str()).await?;
        let dn = found.ok_or_else(|| Error::Refused(format!("the directory has no group {group}")))?.dn;
        let permissive = RawControl { ctype: PERMISSIVE_MODIFY.to_owned(), crit: true, val: None };
        let change = vec![Mod::Add("memberUid", users.iter().map(|name| name.as_str()).collect())];
        let outcome = self.ldap.with_timeout(LIMIT).with_controls(permissive).modify(&dn, change).await;
        made(&format!("change {dn}"), VALUE_EXISTS, outcome).map(drop)
    }

    /// Says whether the user was a member.
    pub async fn leave(&mut self, user: &Name, group: &Name) -> Result<bool> {
        let Some(entry) = self.find("posixGroup", "cn", group.as_str()).await? else { return Ok(false) };
        self.change(&entry.dn, NO_SUCH_VALUE, vec![Mod::Delete("memberUid", one(user.as_str()))]).await
    }

    pub async fn set(&mut self, name: &Name, attribute: &str, value: &str) -> Result<()> {
        let dn = self.user(name).await?.dn;
        self.change(&dn, NO_SUCH_VALUE, vec![Mod::Replace(attribute, one(value))]).await.map(drop)
    }

    pub async fn has_group(&mut self, group: &Name) -> Result<bool> {
        Ok(self.find("posixGroup", "cn", group.as_str()).await?.is_some())
    }

    /// Removes whatever is left of a user. The entry goes first, or leaving the locked group would unlock it.
    pub async fn remove(&mut self, name: &Name, uid: u32, gid: u32) -> Result<()> {
        // An entry that came by ldapadd may have an id that the counter has yet to reach.
        self.advance(|next| next.max(uid.saturating_add(1))).await?;
        if let Some(user) = self.find("posixAccount", "uid", name.as_str()).await? {
            self.delete(&user.dn).await?;
        }
        let memberships = format!("(&(objectClass=posixGroup)(memberUid={}))", ldap_escape(name.as_str()));
        for group in self.search(&memberships).await? {
            self.change(&group.dn, NO_SUCH_VALUE, vec![Mod::Delete("memberUid", one(name.as_str()))]).await?;
        }
        if let Some(own) = self.find("posixGroup", "cn", name.as_str()).await?
            && number(&own, "gidNumber") == gid
            && values(&own, "memberUid").is_empty()
            && self.find("posixAccount", "gidNumber", &gid.to_string()).await?.is_none()
        {
            self.delete(&own.dn).await?;
        }
        Ok(())
    }

    pub async fn set_password(&mut self, name: &Name, password: &str) -> Result<()> {
        let dn = self.user(name).await?.dn;
        let change = PasswordModify { user_id: Some(&dn), old_pass: None, new_pass: Some(password) };
        let changed = self.ldap.with_timeout(LIMIT).extended(change).await.and_then(|result| result.success());
        changed.map(drop).map_err(Error::failed(format!("set the password of {name}")))
    }

    pub async fn set_keys(&mut self, name: &Name, keys: &[String]) -> Result<()> {
        let dn = self.user(name).await?.dn;
        self.change(&dn, VALUE_EXISTS, vec![Mod::Add("objectClass", one("ldapPublicKey"))]).await?;
        let keys = keys.iter().map(String::as_str).collect();
        self.change(&dn, NO_SUCH_VALUE, vec![Mod::Replace("sshPublicKey", keys)]).await.map(drop)
    }

    async fn user(&mut self, name: &Name) -> Result<SearchEntry> {
        let found = self.find("posixAccount", "uid", name.as_str()).await?;
        found.ok_or_else(|| Self::no_such_user(name))
    }

    /// That many ids that nobody has or ever had from here. None is `promised`, and none has files: `of_files` are the
    /// ids that do.
    pub async fn allocate(
        &mut self,
        count: usize,
        promised: &HashSet<u32>,
        of_files: &BTreeSet<u32>,
    ) -> Result<Vec<u32>> {
        let local = local_users::read_files()?;
        let mut held: HashSet<_> = self.holders().await?.ids.into_keys().collect();
        held.extend(local.iter().flat_map(|file| local_users::entries(file)).map(|entry| entry.id));
        held.extend(promised);
        let ids_from = |next| free_ids(next, &held, of_files).take(count).collect::<Vec<_>>();
        let next = self.advance(|next| ids_from(next).last().map_or(next, |id| id + 1)).await?;
        let ids = ids_from(next);
        if ids.len() == count { Ok(ids) } else { Err(Error::Refused(format!("{} has run out of ids", self.counter()))) }
    }

    /// The highest id that the counter has passed.
    pub async fn last_id(&mut self) -> Result<u32> {
        Ok(self.advance(|next| next).await? - 1)
    }

    /// Moves the counter, and returns what it held. The old value is deleted in the same change that adds the new
    /// one, which fails if another call came first.
    async fn advance(&mut self, step: impl Fn(u32) -> u32) -> Result<u32> {
        let counter = self.counter();
        loop {
            let entry = self.find("device", "cn", "oneburst-next-id").await?;
            let next = entry.map(|entry| number(&entry, "uidNumber")).filter(|next| (1..u32::MAX).contains(next));
            let next =
                next.ok_or_else(|| Error::Refused(format!("{counter} must hold the next id as its uidNumber")))?;
            let (old, new) = (next.to_string(), step(next).to_string());
            let swap = vec![Mod::Delete("uidNumber", one(&old)), Mod::Add("uidNumber", one(&new))];
            if old == new || self.change(counter.as_str(), NO_SUCH_VALUE, swap).await? {
                return Ok(next);
            }
        }
    }

    fn counter(&self) -> Dn {
        self.base.child("cn", "oneburst-next-id")
    }

    fn group(&self, name: &Name) -> Dn {
        self.base.child("ou", "Groups").child("cn", name.as_str())
    }

    /// False if it is there already.
    pub async fn make_group(&mut self, name: &Name, id: u32) -> Result<bool> {
        self.make(&self.group(name), &[("objectClass", "posixGroup"), ("gidNumber", &id.to_string())]).await
    }

    /// False if the entry is there already.
    async fn make(&mut self, dn: &Dn, pairs: &[(&str, &str)]) -> Result<bool> {
        let outcome = self.ldap.with_timeout(LIMIT).add(dn.as_str(), by_attribute(pairs.iter().copied())).await;
        made(&format!("add {dn}"), ENTRY_EXISTS, outcome)
    }

    async fn change(&mut self, dn: &str, harmless: u32, changes: Vec<Mod<&str>>) -> Result<bool> {
        made(&format!("change {dn}"), harmless, self.ldap.with_timeout(LIMIT).modify(dn, changes).await)
    }

    async fn delete(&mut self, dn: &str) -> Result<bool> {
        made(&format!("delete {dn}"), client::NO_SUCH_OBJECT, self.ldap.with_timeout(LIMIT).delete(dn).await)
    }

    async fn find(&mut self, class: &str, attribute: &str, value: &str) -> Result<Option<SearchEntry>> {
        Ok(self.search(&format!("(&(objectClass={class})({attribute}={}))", ldap_escape(value))).await?.pop())
    }

    async fn search(&mut self, filter: &str) -> Result<Vec<SearchEntry>> {
        let wanted =
            ["uid", "cn", "uidNumber", "gidNumber", "memberUid", "homeDirectory", "loginShell", "sshPublicKey"];
        let found = self.ldap.with_timeout(LIMIT).search(self.base.as_str(), Scope::Subtree, filter, wanted).await;
        let (entries, _) = found.and_then(|found| found.success()).map_err(Error::failed("search the directory"))?;
        Ok(entries.into_iter().map(SearchEntry::construct).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_go_on_after_the_highest_that_has_files_and_no_holder() {
        let first_two = |next, held: &[u32], of_files: &[u32]| {
            let (held, of_files) = (held.iter().copied().collect(), of_files.iter().copied().collect());
            free_ids(next, &held, &of_files).take(2).collect::<Vec<_>>()
        };
        assert_eq!(first_two(10_000, &[10_001, 50_000], &[1000, 50_000, 65_534]), [10_000, 10_002]);
        assert_eq!(first_two(10_000, &[], &[10_003, 10_007]), [10_008, 10_009]);
        assert_eq!(first_two(59_999, &[], &[65_536]), [59_999, 65_537]);
    }
}
