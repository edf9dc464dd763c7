//! The controller's own users and groups, as `adduser` makes them, with their passwords.

use std::path::Path;

use oneburst_appliance::files::PRIVATE;
use oneburst_appliance::guest::local_users::{self, GROUP, PASSWD, SHADOW, entries};
use oneburst_appliance::guest::system;
use oneburst_appliance::store::Store;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const VERSION: u32 = 1;

/// Lines of the three files.
#[derive(Default, Serialize, Deserialize)]
pub struct Accounts {
    users: Vec<String>,
    groups: Vec<String>,
    passwords: Vec<String>,
}

fn name_in(line: &str) -> &str {
    line.split(':').next().unwrap_or_default()
}

impl Accounts {
    pub fn read() -> Result<Self> {
        let regular = |file: String| -> Vec<_> {
            file.lines().filter(|line| entries(line).any(|entry| entry.is_regular())).map(str::to_owned).collect()
        };
        let [users, groups] = local_users::read_files()?.map(regular);
        let is_theirs = |line: &&str| users.iter().any(|user| name_in(user) == name_in(line));
        let passwords = system::read(SHADOW).lines().filter(is_theirs).map(str::to_owned).collect();
        Ok(Self { users, groups, passwords })
    }

    /// A backup of an earlier release has none.
    pub fn load(part: &Path) -> Result<Self> {
        Ok(Store::new(part, VERSION, PRIVATE).load()?.unwrap_or_default())
    }

    pub fn save(&self, part: &Path) -> Result<()> {
        Ok(Store::new(part, VERSION, PRIVATE).save(self)?)
    }

    /// Fails if this machine has given one of the names another id, or one of the ids another name.
    pub fn check(&self) -> Result<()> {
        let [users, groups] = local_users::read_files()?;
        for (kind, file, lines) in [("user", users, &self.users), ("group", groups, &self.groups)] {
            for saved in lines.iter().flat_map(|line| entries(line)) {
                let is_there = entries(&file).any(|own| own.name == saved.name && own.id == saved.id);
                if let Some(own) =
                    entries(&file).find(|own| !is_there && (own.name == saved.name || own.id == saved.id))
                {
                    return Err(Error::Refused(format!(
                        "the backup has the {kind} {} with the id {}, and this controller has {} with {}: remove that one",
                        saved.name, saved.id, own.name, own.id
                    )));
                }
            }
        }
        Ok(())
    }

    /// Each line takes the place of this machine's for the same name. The files keep their owner and mode.
    pub fn install(&self) -> Result<()> {
        for (path, lines) in [(GROUP, &self.groups), (PASSWD, &self.users), (SHADOW, &self.passwords)] {
            let old = std::fs::read_to_string(path).map_err(Error::on("read", path))?;
            let kept = old.lines().filter(|own| lines.iter().all(|line| name_in(line) != name_in(own)));
            let new: String = kept.chain(lines.iter().map(String::as_str)).flat_map(|line| [line, "\n"]).collect();
            system::rewrite(Path::new(path), &new)?;
        }
        Ok(())
    }
}
