//! Makes room for the users of the attached site whose ids are among those of system accounts, and gives them names.
//!
//! Such a user's jobs would otherwise run as this VM's account with that id, with its files and its daemon.

use std::collections::BTreeSet;

use oneburst_appliance::daemon::systemd::{self, run_tool};
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_appliance::guest::local_users::{Entry, entries};
use oneburst_appliance::{Error, Result};
use oneburst_model::site_slurm::{SiteId, SiteIds};

/// Where system accounts own files. `find` keeps to the file system of each.
const FOLDERS: [&str; 4] = ["/etc", "/var", "/run", "/dev"];
const FREE_IDS: std::ops::Range<u32> = 100..1000;
/// The field of /etc/passwd and of /etc/group that holds a line's own id.
const ID_FIELD: usize = 2;
const PRIMARY_GROUP_FIELD: usize = 3;

#[derive(Debug, PartialEq)]
struct Move {
    name: String,
    from: u32,
    to: u32,
}

/// To be called only before this VM's first job, while all that has such an id is the account's own. The two files are
/// written last, so an agent that dies here does the same again.
pub async fn make_way_for(site: &SiteIds) -> Result<()> {
    if site.is_empty() {
        return Ok(());
    }
    let (passwd, group) = (read("/etc/passwd")?, read("/etc/group")?);
    let (users, groups) = (moves(&passwd, &site.users), moves(&group, &site.groups));
    for (moves, test, program) in [(&users, "-uid", "chown"), (&groups, "-gid", "chgrp")] {
        for Move { name, from, to } in moves {
            tracing::info!("the site uses the id {from}, so this VM's {name} now has {to}");
            let (from, to) = (from.to_string(), to.to_string());
            let action = ["-ignore_readdir_race", "-xdev", test, &from, "-exec", program, "-h", &to, "{}", "+"];
            run_tool("find", FOLDERS.into_iter().chain(action)).await?;
        }
    }
    files::write("/etc/group", renumbered(&group, ID_FIELD, &groups), PUBLIC)?;
    let passwd = renumbered(&passwd, PRIMARY_GROUP_FIELD, &groups);
    files::write("/etc/passwd", renumbered(&passwd, ID_FIELD, &users), PUBLIC)?;

    let services = services_running_as(&users.iter().map(|user| user.from).collect());
    if systemd::is_present() && !services.is_empty() {
        run_tool("systemctl", ["try-restart".to_owned()].into_iter().chain(services)).await?;
    }
    Ok(())
}

/// Adds the users and groups whose name and id are both free here.
pub fn add_missing(site: &SiteIds) -> Result<()> {
    for (path, lines) in [("/etc/group", &site.group_lines), ("/etc/passwd", &site.passwd_lines)] {
        let old = read(path)?;
        let new = lines.iter().fold(old.clone(), |text, line| with_entry(text, line));
        if new != old {
            files::write(path, new, PUBLIC)?;
        }
    }
    Ok(())
}

fn with_entry(file: String, line: &str) -> String {
    let is_free = |new: Entry| entries(&file).all(|old| old.name != new.name && old.id != new.id);
    if !line.contains(char::is_control) && entries(line).next().is_some_and(is_free) {
        format!("{}\n{line}\n", file.trim_end())
    } else {
        file
    }
}

fn read(path: &str) -> Result<String> {
    std::fs::read_to_string(path).map_err(Error::on("read", path))
}

/// The entries of `file` that have an id of the site's under another name, each with an id that neither uses.
fn moves(file: &str, site: &[SiteId]) -> Vec<Move> {
    let entry = |line: &str| Some((line.split(':').next()?.to_owned(), line.split(':').nth(ID_FIELD)?.parse().ok()?));
    let entries: Vec<(String, u32)> = file.lines().filter_map(entry).collect();
    let used: BTreeSet<u32> = entries.iter().map(|(_, id)| *id).chain(site.iter().map(|theirs| theirs.id)).collect();
    let clashes = |(name, id): &(String, u32)| site.iter().any(|theirs| theirs.id == *id && theirs.name != *name);
    let free = FREE_IDS.rev().filter(|id| !used.contains(id));
    entries.into_iter().filter(clashes).zip(free).map(|((name, from), to)| Move { name, from, to }).collect()
}

fn renumbered(file: &str, field: usize, moves: &[Move]) -> String {
    let mut text = String::new();
    for line in file.lines() {
        let mut fields: Vec<_> = line.split(':').map(str::to_owned).collect();
        if let Some(id) = fields.get_mut(field)
            && let Some(moved) = moves.iter().find(|moved| moved.from.to_string() == *id)
        {
            *id = moved.to.to_string();
        }
        text += &(fields.join(":") + "\n");
    }
    text
}

/// The systemd services that have a process with one of these uids.
fn services_running_as(uids: &BTreeSet<u32>) -> BTreeSet<String> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let theirs = processes.filter(|process| process.uid().is_ok_and(|uid| uids.contains(&uid)));
    let cgroups = theirs.filter_map(|process| process.cgroups().ok()).flatten();
    let service = |path: &str| path.split('/').find(|unit| unit.ends_with(".service")).map(str::to_owned);
    cgroups.filter_map(|cgroup| service(&cgroup.pathname)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_account_with_a_site_users_id_and_another_name_moves_and_to_an_id_that_is_free_on_both() {
        let passwd = "root:x:0:0::/:\nmunge:x:801:801::/:\nslurm:x:450:450::/:\nsshd:x:999:801::/:\n";
        let site = [("ada", 801), ("slurm", 450), ("grace", 998)].map(|(name, id)| SiteId { name: name.into(), id });
        let moves = moves(passwd, &site);
        assert_eq!(moves, [Move { name: "munge".into(), from: 801, to: 997 }]);
        assert_eq!(renumbered(passwd, ID_FIELD, &moves), passwd.replace("munge:x:801", "munge:x:997"));
        assert_eq!(renumbered(passwd, PRIMARY_GROUP_FIELD, &moves), passwd.replace(":801::", ":997::"));
    }
}
