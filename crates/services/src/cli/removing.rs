//! Removes a user. Their login goes first, and a call that is cut off after that is finished by the next.

use oneburst_model::printable;

use super::journal::{Journal, Removing};
use super::{home, progress};
use crate::directory::new_user::Name;
use crate::directory::people::People;
use crate::{Error, Result, accounting, used_ids};

pub async fn remove(people: &mut People, name: &Name, delete_home: bool, has_accounting: bool) -> Result<String> {
    let mut journal = Journal::open().await?;
    people.reconnect().await?;
    let begun_earlier = journal.entries.removing.get(name.as_str()).cloned();
    let user = match people.look_up(name).await? {
        Some(user) => Removing { id: user.uid, gid: user.gid, home: user.home },
        None => begun_earlier.ok_or_else(|| People::no_such_user(name))?,
    };
    journal.entries.adding.remove(name.as_str());
    journal.entries.removing.insert(name.to_string(), user.clone());
    journal.save()?;

    people.remove(name, user.id, user.gid).await?;
    used_ids::mark_last_directory_id(people.last_id().await?).await;
    let unfinished =
        |error| Error::Refused(format!("{name} is removed, but {error}. Run the same command again to finish"));
    if has_accounting {
        accounting::remove_user(name).await.map_err(unfinished)?;
    }
    let home = printable(&user.home);
    let mut is_deleted = false;
    if delete_home {
        // Other commands need not wait for what may take an hour.
        drop(journal);
        let deleted = progress::while_waiting(&format!("Deleting {home}"), home::delete(&user.home, user.id)).await;
        is_deleted = deleted.map_err(unfinished)?;
        journal = Journal::open().await?;
    }
    journal.entries.removing.remove(name.as_str());
    journal.save()?;
    if delete_home && !is_deleted {
        let why = "it is not a folder of that user's under /home";
        return Err(Error::Refused(format!("{name} is removed, but {home} is kept: {why}")));
    }
    Ok(format!("Removed {name}. {home} is {}.", if is_deleted { "deleted" } else { "kept" }))
}
