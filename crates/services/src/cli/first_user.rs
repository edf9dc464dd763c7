//! Gives a new directory the user that `[first_user]` names.

use oneburst_appliance::files::{self, PUBLIC};
use oneburst_appliance::guest::directory::Dn;
use oneburst_appliance::guest::system::in_state;

use super::adding::{self, Request};
use super::journal::Journal;
use crate::directory::new_user::NewUser;
use crate::directory::people::People;
use crate::{Error, Result};

/// Exists once the directory has had a user, so that one who was removed does not come back.
const DONE: &str = "first-user.done";

pub async fn add_once(user: &NewUser, base: &Dn, has_accounting: bool) -> Result<()> {
    if in_state(DONE).exists() {
        return Ok(());
    }
    let (mut journal, mut people) = (Journal::open().await?, People::open(base).await?);
    if people.holders().await?.users.is_empty() || journal.entries.adding.contains_key(user.name.as_str()) {
        let added = adding::add(&mut people, &mut journal, &[Request { user, password: None }], has_accounting).await?;
        added.map_err(|problems| Error::Refused(format!("cannot add the [first_user]: {}", problems[0].1)))?;
        journal.save()?;
        tracing::info!("added the first user, {}", user.name);
    }
    Ok(files::write(in_state(DONE), "", PUBLIC).map(drop)?)
}
