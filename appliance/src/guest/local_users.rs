//! The controller's own users and groups, copied to the workers so that their jobs run under the right names.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use oneburst_model::Time;
use serde::{Deserialize, Serialize};

use crate::clock;
use crate::files::{self, PRIVATE, PUBLIC};
use crate::guest::{Error, Result, login_rules, system};

pub const PASSWD: &str = "/etc/passwd";
pub const GROUP: &str = "/etc/group";
pub const SHADOW: &str = "/etc/shadow";
const USER_FILES_LOCK: &str = "/etc/.pwd.lock";
const FIRST_REGULAR: u32 = 1000;
/// Debian's and systemd's system accounts, such as `nobody`.
const RESERVED: RangeInclusive<u32> = 60_001..=65_535;
/// The password field of a copied user, where Debian's tools put `x`. It matches no password.
const COPY: &str = "*";

/// Lines of the two files.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LocalUsers {
    users: Vec<String>,
    groups: Vec<String>,
    /// The users who are locked or have expired. The copies have no line in `/etc/shadow` that could say so.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub denied: BTreeSet<String>,
}

/// A line of either file.
pub struct Entry<'a> {
    pub name: &'a str,
    pub id: u32,
    password: &'a str,
    /// The fields after the id.
    pub rest: &'a str,
}

impl<'a> Entry<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(4, ':');
        let (name, password) = (fields.next()?, fields.next()?);
        Some(Self { name, password, id: fields.next()?.parse().ok()?, rest: fields.next()? })
    }

    pub fn is_regular(&self) -> bool {
        self.id >= FIRST_REGULAR && !RESERVED.contains(&self.id)
    }

    fn copy(&self) -> String {
        format!("{}:{COPY}:{}:{}", self.name, self.id, self.rest.replace(char::is_control, ""))
    }
}

pub fn entries(file: &str) -> impl Iterator<Item = Entry<'_>> {
    file.lines().filter_map(Entry::parse)
}

/// The text of the users' file and of the groups'.
pub fn read_files() -> Result<[String; 2]> {
    let read = |path| std::fs::read(path).map_err(Error::on("read", path));
    Ok([read(PASSWD)?, read(GROUP)?].map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
}

impl LocalUsers {
    pub fn read() -> Result<Self> {
        let [users, groups] = read_files()?;
        let (shadow, today) = (system::read(SHADOW), day_of(clock::wall()));
        let closed: BTreeSet<_> = shadow.lines().filter_map(|line| name_if_closed(line, today)).collect();
        let denied = entries(&users).filter(|user| user.is_regular() && closed.contains(user.name));
        let denied = denied.map(|user| user.name.to_owned()).collect();
        let regular = |file: &str| entries(file).filter(Entry::is_regular).map(|entry| entry.copy()).collect();
        Ok(Self { users: regular(&users), groups: regular(&groups), denied })
    }

    pub fn install(&self) -> Result<()> {
        login_rules::deny_users(&self.denied)?;
        let [users, groups] = read_files()?;
        for (path, old, copies) in [(GROUP, groups, &self.groups), (PASSWD, users, &self.users)] {
            let new = merged(&old, copies);
            if new != old {
                files::write(path, new, PUBLIC)?;
            }
        }
        Ok(())
    }
}

/// Gives each user who has no password `*` in place of `!`. Neither matches any password, but `usermod --lock` leaves a
/// `!` as it is, and so a user who logs in by key could not be told from one who is locked.
pub fn make_locks_visible() -> Result<()> {
    let rewritten = || {
        let (passwd, shadow) = (system::read(PASSWD), std::fs::read_to_string(SHADOW).ok()?);
        Some(with_stars(&passwd, &shadow)).filter(|new| *new != shadow)
    };
    if rewritten().is_some() {
        let _lock = lock_user_files()?;
        rewritten().map(|new| system::rewrite(Path::new(SHADOW), &new)).transpose()?;
    }
    Ok(())
}

fn with_stars(passwd: &str, shadow: &str) -> String {
    let regular: BTreeSet<_> = entries(passwd).filter(Entry::is_regular).map(|user| user.name).collect();
    let starred = |line: &str| match line.split_once(':') {
        Some((name, rest)) if rest.starts_with("!:") && regular.contains(name) => line.replacen(":!:", ":*:", 1),
        _ => line.to_owned(),
    };
    shadow.split_inclusive('\n').map(starred).collect()
}

/// The lock of `lckpwdf(3)`, which `useradd` and `passwd` take too. It is held until the file is closed.
fn lock_user_files() -> Result<std::fs::File> {
    let file = files::append(USER_FILES_LOCK, PRIVATE)?;
    let whole_file =
        libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(&file, FcntlArg::F_SETLK(&whole_file)).map_err(Error::on("lock", USER_FILES_LOCK))?;
    Ok(file)
}

/// Days since 1970, in which `/etc/shadow` and a directory's `shadowExpire` count.
pub fn day_of(time: Time) -> i64 {
    (time.secs() / 86_400) as i64
}

/// The name in a line of `/etc/shadow`, if that account is locked, has expired, or has been inactive for too long.
fn name_if_closed(line: &str, today: i64) -> Option<&str> {
    let fields: Vec<_> = line.split(':').collect();
    let days = |index: usize| fields.get(index)?.parse::<i64>().ok().filter(|days| *days >= 0);
    // A bare `!` is what a user has who was never given a password, and who logs in by key.
    let is_locked = fields.get(1)?.starts_with('!') && fields[1].contains(|c| c != '!');
    let has_expired = days(7).is_some_and(|expiry| today >= expiry);
    let last_active_day = || days(2).filter(|changed| *changed > 0)?.checked_add(days(4)?)?.checked_add(days(6)?);
    (is_locked || has_expired || last_active_day().is_some_and(|day| today > day)).then_some(fields[0])
}

/// Copies go before the worker's own regular accounts, so that they win a clash. System accounts are never hidden.
fn merged(file: &str, copies: &[String]) -> String {
    let is = |line: &str, test: fn(&Entry) -> bool| Entry::parse(line).is_some_and(|it| it.is_regular() && test(&it));
    let mut lines: Vec<_> = file.lines().filter(|line| !is(line, |it| it.password == COPY)).map(String::from).collect();
    let own: Vec<_> = lines.iter().filter_map(|line| Entry::parse(line)).collect();
    let is_needed = |copy: &Entry| {
        let is_there = own.iter().any(|own| own.name == copy.name && (own.id == copy.id || !own.is_regular()));
        copy.is_regular() && !copy.name.contains(char::is_control) && !is_there
    };
    let copies: Vec<_> =
        copies.iter().filter_map(|line| Entry::parse(line)).filter(is_needed).map(|it| it.copy()).collect();
    let place = lines.iter().position(|line| is(line, |_| true)).unwrap_or(lines.len());
    lines.splice(place..place, copies);
    lines.into_iter().map(|line| line + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const IMAGE: &str = "root:x:0:0::/root:/bin/sh\nslurm:x:64030:64030::/:\ndebian:x:1000:1000::/home/debian:\n";

    #[test]
    fn an_account_is_closed_by_a_lock_by_its_expiry_or_by_inactivity_and_not_for_lacking_a_password() {
        for closed in ["a:!$y$x:50:0:99999:7:::", "a:!*:50::::::", "a:!:50:0:99999:7::100:", "a:$y$x:50:0:30:7:10::"] {
            assert_eq!(name_if_closed(closed, 100), Some("a"), "{closed}");
        }
        for open in
            ["a:!:50::::::", "a:!!:50::::::", "a:*:50:::::101:", "a:$y$x:50:0:30:7::-1:", "a:$y$x:0:0:30:7:1::", "a"]
        {
            assert_eq!(name_if_closed(open, 100), None, "{open}");
        }
    }

    #[test]
    fn only_a_regular_user_without_a_password_gets_a_star() {
        let passwd = format!("{IMAGE}ada:x:1001:1001::/:\n");
        assert_eq!(with_stars(&passwd, "slurm:!:1:\ndebian:!:1:\nada:!*:1:\n"), "slurm:!:1:\ndebian:*:1:\nada:!*:1:\n");
    }

    #[test]
    fn a_copy_wins_a_clash_of_ids_and_goes_when_its_user_does() {
        let with = merged(IMAGE, &["ada:*:1000:1000::/home/ada:".to_owned()]);
        assert_eq!(entries(&with).find(|entry| entry.id == 1000).unwrap().name, "ada");
        assert_eq!(merged(&with, &[]), IMAGE);
    }

    #[test]
    fn neither_a_system_account_nor_one_that_is_there_is_copied() {
        let copies = ["slurm:*:1001:1::/:", "ada:*:0:0::/:", "debian:*:1000:1000::/:", "a\nb:*:1002:1::/:"];
        assert_eq!(merged(IMAGE, &copies.map(String::from)), IMAGE);
    }
}
