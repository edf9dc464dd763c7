//! Home directories. `/home` may be a mount whose server is gone, so only other programs touch it, within a limit.

use std::path::Path;

use oneburst_appliance::guest::system::{self, LONG, SHORT};
use oneburst_model::program::command;

use crate::{Error, Result};

/// The id of its owner, if it is there.
pub async fn owner(home: &str) -> Result<Option<u32>> {
    let mut stat = command("stat");
    match system::run(&format!("look at {home}"), stat.env("LC_ALL", "C").args(["-c%u", "--", home]), SHORT).await {
        Err(Error::Failed { cause, .. }) if cause.ends_with("No such file or directory") => Ok(None),
        owner => Ok(owner?.trim().parse().ok()),
    }
}

/// Makes a home, or finishes one that an earlier call has begun. No file in it is replaced.
pub async fn make(home: &str, id: u32) -> Result<()> {
    let doing = format!("make {home}");
    system::run(&doing, command("mkdir").args(["--parents", "--mode=700", "--", home]), SHORT).await?;
    let owner = format!("+{id}:+{id}");
    system::run(&doing, command("chown").args(["--from=+0", "--no-dereference", &owner, "--", home]), SHORT).await?;
    if Path::new("/etc/skel").is_dir() {
        // As its owner, who by now can log in and put links there.
        system::run(&doing, command("cp").args(["-RPn", "/etc/skel/.", home]).uid(id).gid(id), SHORT).await?;
    }
    Ok(())
}

/// Deletes a home, if it is the user's own and under `/home`: an entry may name any path as its home. False if it is not,
/// and is kept.
pub async fn delete(home: &str, id: u32) -> Result<bool> {
    let is_in_home =
        home.strip_prefix("/home/").is_some_and(|rest| rest.split('/').all(|it| !["", ".", ".."].contains(&it)));
    match owner(home).await? {
        None => Ok(true),
        Some(owner) if owner == id && is_in_home => {
            let mut rm = command("rm");
            system::run(&format!("delete {home}"), rm.args(["-rf", "--one-file-system", "--", home]), LONG).await?;
            Ok(true)
        }
        Some(_) => Ok(false),
    }
}
