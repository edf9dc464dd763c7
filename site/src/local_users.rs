//! The controller's own users and groups, copied to the workers so that their jobs run under the right names.

use std::ops::RangeInclusive;

use oneburst_appliance::files::{self, PUBLIC};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

pub const PASSWD: &str = "/etc/passwd";
pub const GROUP: &str = "/etc/group";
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
        let regular = |file: String| entries(&file).filter(Entry::is_regular).map(|entry| entry.copy()).collect();
        let [users, groups] = read_files()?.map(regular);
        Ok(Self { users, groups })
    }

    pub fn install(&self) -> Result<()> {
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
