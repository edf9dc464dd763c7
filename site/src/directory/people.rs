//! Users and groups in the directory.

use std::collections::{BTreeMap, HashMap, HashSet};

use ldap3::controls::{RawControl, TxnSpec};
use ldap3::exop::{EndTxn, PasswordModify, StartTxn};
use ldap3::{Ldap, LdapConnSettings, LdapError, Mod, Scope, SearchEntry, ldap_escape};
use serde::Serialize;

use super::client::{self, LIMIT, code};
use super::new_user::{Name, NewUser, RESERVED_IDS, Uid};
use super::{Dn, Source, server};
use crate::{Error, Result, local_users, system};

/// Clear of the ids that `adduser` gives.
const FIRST_ID: u32 = 10_000;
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
    pub users: HashSet<String>,
    /// With each one's DN.
    pub groups: HashMap<String, String>,
    /// With the name of a user or a group that has it.
    pub ids: HashMap<u32, String>,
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

    pub async fn reopen(self) -> Result<Self> {
        Self::open(&self.base).await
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
            holders.users.insert(text(&user, "uid"));
        }
        for group in self.search("(objectClass=posixGroup)").await? {
            holders.ids.entry(number(&group, "gidNumber")).or_insert_with(|| text(&group, "cn"));
            holders.groups.insert(text(&group, "cn"), group.dn);
        }
        Ok(holders)
    }

    /// Makes the users, each with a group of their own, in one transaction, and returns their ids. `None` if nothing was
    /// made because another call has taken a name since the `holders` were read.
    pub async fn add_all(&mut self, users: &[NewUser], holders: &Holders) -> Result<Option<Vec<u32>>> {
        let asked_for: HashSet<_> = users.iter().filter_map(|user| user.uid).map(Uid::get).collect();
        let mut members = BTreeMap::<_, HashSet<_>>::new();
        let (mut ids, mut entries) = (Vec::new(), Vec::new());
        let of_a_group = |id: u32| vec![("objectClass", "posixGroup".to_owned()), ("gidNumber", id.to_string())];
        for user in users {
            let id = match user.uid {
                Some(uid) => uid.get(),
                None => self.allocate(&asked_for).await?,
            };
            ids.push(id);
            entries.push((self.base.child("ou", "People").child("uid", user.name.as_str()), user.attributes(id)));
            entries.push((self.group(&user.name), of_a_group(id)));
            user.groups.iter().for_each(|group| _ = members.entry(group).or_default().insert(user.name.as_str()));
        }
        let new_names: HashSet<_> = users.iter().map(|user| &user.name).collect();
        let mut named = HashSet::new();
        for group in users.iter().flat_map(|user| &user.groups).filter(|group| named.insert(*group)) {
            if !holders.groups.contains_key(group.as_str()) && !new_names.contains(group) {
                let id = self.allocate(&asked_for).await?;
                entries.push((self.group(group), of_a_group(id)));
            }
        }
        let dn_of = |group: &Name| holders.groups.get(group.as_str()).cloned().unwrap_or(self.group(group).to_string());
        let members = members.into_iter().map(|(group, names)| (dn_of(group), names)).collect();
        Ok(made("add to the directory", ENTRY_EXISTS, self.transact(&entries, members).await)?.then_some(ids))
    }

    /// slapd holds the changes back until the end, and drops them if this program ends before.
    async fn transact(
        &mut self,
        entries: &[(Dn, Vec<(&str, String)>)],
        members: Vec<(String, HashSet<&str>)>,
    ) -> Result<ldap3::LdapResult, LdapError> {
        let (started, _) = self.ldap.with_timeout(LIMIT).extended(StartTxn).await?.success()?;
        let txn_id = &String::from_utf8_lossy(&started.val.unwrap_or_default()).into_owned();
        for (dn, pairs) in entries {
            let attributes = by_attribute(pairs.iter().map(|(attribute, value)| (*attribute, value.as_str())));
            self.ldap
                .with_timeout(LIMIT)
                .with_controls(TxnSpec { txn_id })
                .add(dn.as_str(), attributes)
                .await?
                .success()?;
        }
        for (dn, names) in members {
            // A group may still list the name of a user who was deleted by other means.
            let permissive = RawControl { ctype: PERMISSIVE_MODIFY.to_owned(), crit: false, val: None };
            let ldap = self.ldap.with_timeout(LIMIT).with_controls(vec![TxnSpec { txn_id }.into(), permissive]);
            ldap.modify(&dn, vec![Mod::Add("memberUid", names)]).await?.success()?;
        }
        Ok(self.ldap.with_timeout(system::SHORT).extended(EndTxn { txn_id, commit: true }).await?.1)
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

    /// Makes the group if there is none.
    pub async fn join(&mut self, user: &Name, group: &Name) -> Result<()> {
        let dn = match self.find("posixGroup", "cn", group.as_str()).await? {
            Some(entry) => entry.dn,
            None => {
                let id = self.allocate(&HashSet::new()).await?;
                self.make_group(group, id).await?;
                self.group(group).to_string()
            }
        };
        self.change(&dn, VALUE_EXISTS, vec![Mod::Add("memberUid", one(user.as_str()))]).await.map(drop)
    }

    /// Returns the user's id and home.
    pub async fn remove(&mut self, name: &Name) -> Result<(u32, String)> {
        let user = self.user(name).await?;
        let (uid, gid) = (number(&user, "uidNumber"), text(&user, "gidNumber"));
        // An entry that came by ldapadd may have an id that the counter has yet to reach.
        self.advance(|next| next.max(uid.saturating_add(1))).await?;
        let member = text(&user, "uid");
        for group in self.search(&format!("(&(objectClass=posixGroup)(memberUid={}))", ldap_escape(&member))).await? {
            self.change(&group.dn, NO_SUCH_VALUE, vec![Mod::Delete("memberUid", one(&member))]).await?;
        }
        self.delete(&user.dn).await?;
        if let Some(own) = self.find("posixGroup", "cn", name.as_str()).await?
            && text(&own, "gidNumber") == gid
            && values(&own, "memberUid").is_empty()
            && self.find("posixAccount", "gidNumber", &gid).await?.is_none()
        {
            self.delete(&own.dn).await?;
        }
        Ok((uid, text(&user, "homeDirectory")))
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
        found.ok_or_else(|| Error::Refused(format!("the directory has no user {name}: see `oneburst user list`")))
    }

    /// An id that no user or group has, or ever had from here, and that is not `promised`.
    async fn allocate(&mut self, promised: &HashSet<u32>) -> Result<u32> {
        let local = local_users::read_files()?;
        loop {
            let id =
                self.advance(|next| if RESERVED_IDS.contains(&next) { RESERVED_IDS.end } else { next + 1 }).await?;
            let is_local = local.iter().any(|file| local_users::entries(file).any(|entry| entry.id == id));
            let holders = format!("(|(&(objectClass=posixAccount)(uidNumber={id}))(gidNumber={id}))");
            if !is_local
                && !promised.contains(&id)
                && !RESERVED_IDS.contains(&id)
                && self.search(&holders).await?.is_empty()
            {
                return Ok(id);
            }
        }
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
            if self.change(counter.as_str(), NO_SUCH_VALUE, swap).await? {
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

    async fn make_group(&mut self, name: &Name, id: u32) -> Result<bool> {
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
