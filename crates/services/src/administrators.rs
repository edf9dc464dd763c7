//! Finds accounts that could hand the controller to a worker.
//!
//! Root on a worker can write to any home in `/home`, and so log in to the controller as its owner. An owner who can
//! become root there would give away the cloud's token.

use std::path::Path;

use oneburst_appliance::guest::local_users::{self, entries};
use oneburst_appliance::guest::storage::{HOME, mounted_at};
use oneburst_appliance::guest::system;

use crate::export::forbid_set_id_programs;
use crate::{Error, Result};

/// Each lets its members become root, or read the disk.
const GROUPS: [&str; 7] = ["root", "sudo", "admin", "wheel", "disk", "docker", "lxd"];

pub async fn check() -> Result<()> {
    // The site may have mounted a shared one itself.
    if mounted_at(HOME).is_some() {
        forbid_set_id_programs().await?;
    }
    let [users, groups] = local_users::read_files()?;
    let more = std::fs::read_dir("/etc/sudoers.d").into_iter().flatten().flatten().map(|file| file.path());
    let sudoers: String = more.chain(["/etc/sudoers".into()]).map(|path| system::read(path) + "\n").collect();
    exposed(&users, &groups, &sudoers).map_or(Ok(()), |name| {
        Err(Error::Refused(format!(
            "the user {name} can become root on the controller and has a home in {HOME}, where root on any worker can \
             leave a key. That would give the cloud's token away: run `usermod --move-home --home /var/local/{name} {name}`"
        )))
    })
}

fn exposed<'a>(passwd: &'a str, group: &str, sudoers: &str) -> Option<&'a str> {
    let granted: Vec<_> =
        sudoers.lines().filter_map(|line| line.split_whitespace().next()).flat_map(|it| it.split(',')).collect();
    let is_mighty =
        |group: &str| GROUPS.contains(&group) || granted.iter().any(|it| it.strip_prefix('%') == Some(group));
    let mighty: Vec<_> = entries(group).filter(|group| is_mighty(group.name)).collect();
    let is_exposed = |user: &local_users::Entry| {
        let fields: Vec<_> = user.rest.split(':').collect();
        let is_in = |group: &local_users::Entry| {
            fields[0] == group.id.to_string() || group.rest.split(',').any(|it| it == user.name)
        };
        fields.get(2).is_some_and(|home| Path::new(home).starts_with(HOME))
            && (user.id == 0 || granted.contains(&user.name) || mighty.iter().any(is_in))
    };
    entries(passwd).find(is_exposed).map(|user| user.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_who_has_both_a_way_to_root_and_a_shared_home_is_named() {
        let passwd = "root:x:0:0::/root:/bin/sh\nada:x:1000:1000::/home/ada:\nops:x:1001:1001::/var/local/ops:\n";
        assert_eq!(exposed(passwd, "sudo:x:27:ops\nstaff:x:50:ada\n", "%sudo ALL=(ALL) ALL\n# ada ALL=ALL"), None);
        for (group, sudoers) in [("sudo:x:27:ops,ada", ""), ("", "ops,ada ALL=ALL"), ("ada:x:1000:", "%ada ALL=ALL")] {
            assert_eq!(exposed(passwd, group, sudoers), Some("ada"), "{group} {sudoers}");
        }
    }
}
