//! `oneburst user`.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use comfy_table::{Table, presets};
use oneburst_appliance::guest::directory::Schema;
use oneburst_appliance::guest::error::warn;
use oneburst_appliance::guest::notice::Notice;
use oneburst_model::{count, printable};

use super::adding::{self, LocalAccounts, Request};
use super::class_list::ClassList;
use super::journal::{Journal, fingerprint};
use super::{input, removing};
use crate::directory::new_user::{FullName, Name, NewUser, Shell, Uid};
use crate::directory::people::{LOCKED_GROUP, People, User};
use crate::used_ids::{self, HomeOwners};
use crate::{Error, Result, accounting};

const PROBLEMS_SHOWN: usize = 25;

#[derive(Subcommand)]
pub enum Command {
    /// Add a user, with a home directory and a group of their own. They can log in and run jobs at once
    #[command(after_help = "Example:\n  sudo oneburst user add ada --ssh-key ada.pub --group physics")]
    Add {
        name: Name,
        /// A file of public keys, or - for standard input. May be repeated
        #[arg(long, value_name = "FILE")]
        ssh_key: Vec<PathBuf>,
        /// A further group, which is made if it is new. May be repeated
        #[arg(long, value_name = "GROUP", value_delimiter = ',')]
        group: Vec<Name>,
        /// The person's name, as in "Ada Example"
        #[arg(long, value_name = "TEXT")]
        full_name: Option<FullName>,
        /// The id of the user and of their group. A home that this id owns is kept [default: the next free one]
        #[arg(long)]
        uid: Option<Uid>,
        /// Slurm's account, which is made if it is new [default: users]
        #[arg(long, value_parser = Name::of_account)]
        account: Option<Name>,
        /// A shell of /etc/shells [default: bash]
        #[arg(long)]
        shell: Option<Shell>,
    },
    /// Add the users of a CSV file, unless a row is wrong. If it is cut off, run it again
    #[command(after_help = "Example:\n  sudo oneburst user import class.csv")]
    Import {
        /// A file, or - for standard input. Its headings are user, and any of full_name, uid, groups, account, shell,
        /// ssh_key and password
        file: PathBuf,
    },
    /// Change a user's groups, account, shell or full name, or lock them out
    #[command(after_help = "Example:\n  sudo oneburst user modify ada --group gpu --account physics")]
    #[command(override_usage = "oneburst user modify <NAME> <OPTIONS>")]
    Modify {
        name: Name,
        #[command(flatten)]
        changes: Changes,
    },
    /// List the directory's users
    #[command(after_help = "Example:\n  sudo oneburst user list --json")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a user. Their id is never given out again
    #[command(after_help = "Example:\n  sudo oneburst user remove ada --delete-home")]
    Remove {
        name: Name,
        /// Delete the home directory too
        #[arg(long)]
        delete_home: bool,
    },
    /// Set a user's password. It is asked for, or else read from standard input
    #[command(after_help = "Example:\n  sudo oneburst user passwd ada")]
    Passwd { name: Name },
    /// Replace a user's SSH keys
    #[command(after_help = "Example:\n  sudo oneburst user keys ada laptop.pub desk.pub")]
    Keys {
        name: Name,
        /// Files of public keys, or - for standard input
        #[arg(value_name = "FILE", required_unless_present = "none")]
        files: Vec<PathBuf>,
        /// Leave the user with no key in the directory
        #[arg(long, conflicts_with = "files")]
        none: bool,
    },
}

#[derive(clap::Args)]
#[group(required = true)]
pub struct Changes {
    /// Join a group, which is made if it is new. May be repeated
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    group: Vec<Name>,
    /// Leave a group. May be repeated
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    remove_group: Vec<Name>,
    /// Move to this account of Slurm's, which is made if it is new
    #[arg(long, value_parser = Name::of_account)]
    account: Option<Name>,
    /// A shell of /etc/shells
    #[arg(long)]
    shell: Option<Shell>,
    /// The person's name, as in "Ada Example"
    #[arg(long, value_name = "TEXT")]
    full_name: Option<FullName>,
    /// Refuse the user's logins, by key and by password, and their new jobs
    #[arg(long, conflicts_with = "unlock")]
    lock: bool,
    /// Take them again
    #[arg(long)]
    unlock: bool,
}

impl Command {
    pub async fn run(self) -> Result<String> {
        let notice = Notice::load()?;
        let mut people = match (&notice.directory, &self) {
            (Some(source), _) if source.own => People::open(&source.base).await?,
            (Some(source), Self::List { .. }) if source.rules.schema == Schema::ActiveDirectory => {
                return Err(Error::Refused(
                    "the users are in an Active Directory: look one up with `id NAME`".to_owned(),
                ));
            }
            (Some(source), Self::List { .. }) => People::read_only(source).await?,
            (Some(source), _) => {
                let urls = source.urls.join(", ");
                return Err(Error::Refused(format!("the users are in an outside directory: change them at {urls}")));
            }
            (None, _) => {
                let advice = match notice.settled {
                    true => {
                        "this cluster has no directory: set ONEAPP_LDAP_ENABLE=YES, or use `adduser` on the \
                             controller, whose users the workers follow"
                    }
                    false => "the controller has not finished starting: see `oneburst status`",
                };
                return Err(Error::Refused(advice.to_owned()));
            }
        };
        match self {
            Self::Add { name, ssh_key, group, full_name, uid, account, shell } => {
                let ssh_keys = input::ssh_keys(&ssh_key)?;
                let user = NewUser { name, full_name, uid, shell, groups: group, account, ssh_keys };
                add(&mut people, user, notice.accounting).await
            }
            Self::Import { file } => import(&mut people, &file, notice.accounting).await,
            Self::Modify { name, changes } => modify(&mut people, &name, changes, notice.accounting).await,
            Self::List { json: true } => {
                serde_json::to_string_pretty(&people.list().await?).map_err(Error::failed("write JSON"))
            }
            Self::List { json: false } => Ok(table(&people.list().await?)),
            Self::Remove { name, delete_home } => {
                removing::remove(&mut people, &name, delete_home, notice.accounting).await
            }
            Self::Passwd { name } => {
                // Asked first, so that a mistyped name is found before a password is typed. slapd drops an idle caller.
                people.require(&name).await?;
                let password = input::password()?;
                people.reconnect().await?;
                people.set_password(&name, &password).await?;
                Ok(format!("The password of {name} is set."))
            }
            Self::Keys { name, files, .. } => {
                let keys = input::ssh_keys(&files)?;
                people.set_keys(&name, &keys).await?;
                Ok(format!("SSH keys of {name} in the directory: {}.", keys.len()))
            }
        }
    }
}

async fn add(people: &mut People, user: NewUser, accounting: bool) -> Result<String> {
    let mut journal = Journal::open().await?;
    let added = adding::add(people, &mut journal, &[Request { user: &user, password: None }], accounting).await?;
    let id = added.map_err(|mut problems| Error::Refused(problems.remove(0).1))?[0];
    journal.save()?;
    let (name, home) = (&user.name, user.home());
    let next = user.ssh_keys.is_empty().then(|| format!(" To log in they need `oneburst user passwd {name}`."));
    Ok(format!("Added {name}, with uid {id} and the home {home}.{}", next.unwrap_or_default()))
}

async fn import(people: &mut People, file: &Path, accounting: bool) -> Result<String> {
    let ClassList { users, rows, problems, unread_columns } = ClassList::load(file)?;
    unread_columns.iter().for_each(|heading| warn(format!("the column {heading:?} is not one that is read")));
    let refusal = |problems: &[(usize, String)]| {
        let shown: String =
            problems.iter().take(PROBLEMS_SHOWN).map(|(row, it)| format!("\n  row {row}: {it}")).collect();
        Error::Refused(format!("nobody was added, because of {}:{shown}", count(problems.len(), "row")))
    };
    if !problems.is_empty() {
        return Err(refusal(&problems));
    }
    let requests: Vec<_> =
        users.iter().zip(&rows).map(|(user, row)| Request { user, password: row.password.as_deref() }).collect();
    let this_import = Some(fingerprint(&requests));
    let mut journal = Journal::open().await?;
    if journal.entries.last_import == this_import {
        people.reconnect().await?;
        let present = people.holders().await?.users;
        if users.iter().all(|user| present.contains_key(user.name.as_str())) {
            return Ok(format!("An earlier run has added {}, and nothing was left to do.", count(users.len(), "user")));
        }
    }
    // The journal that is saved before the first change must not call this import finished.
    journal.entries.last_import = None;
    if let Err(clashes) = adding::add(people, &mut journal, &requests, accounting).await? {
        return Err(refusal(&Vec::from_iter(
            clashes.into_iter().map(|(index, problem)| (rows[index].number, problem)),
        )));
    }
    journal.entries.last_import = this_import;
    journal.save()?;
    let shut_out = requests.iter().filter(|it| it.password.is_none() && it.user.ssh_keys.is_empty()).count();
    let next = (shut_out > 0).then(|| format!(" To log in, {shut_out} of them need `oneburst user passwd` or `keys`."));
    Ok(format!("Added {}.{}", count(users.len(), "user"), next.unwrap_or_default()))
}

async fn modify(people: &mut People, name: &Name, changes: Changes, accounting: bool) -> Result<String> {
    people.require(name).await?;
    let no_account = changes.account.as_ref().filter(|_| !accounting).map(|_| adding::NO_ACCOUNTING.to_owned());
    if let Some(refusal) = LocalAccounts::read()?.refusal_of_groups(name, &changes.group).or(no_account) {
        return Err(Error::Refused(refusal));
    }
    let locked: Name = LOCKED_GROUP.parse().expect("it is a name");
    for group in changes.group.iter().chain(changes.lock.then_some(&locked)) {
        if !people.has_group(group).await? {
            make_group(people, group).await?;
        }
        people.add_members(group, &[name]).await?;
    }
    for group in changes.remove_group.iter().chain(changes.unlock.then_some(&locked)) {
        if !people.leave(name, group).await? && *group != locked {
            warn(format!("{name} was in no further group {group}"));
        }
    }
    let values = [
        ("loginShell", changes.shell.as_ref().map(Shell::as_str)),
        ("cn", changes.full_name.as_ref().map(FullName::as_str)),
    ];
    for (attribute, value) in values.into_iter().filter_map(|(attribute, value)| Some((attribute, value?))) {
        people.set(name, attribute, value).await?;
    }
    if let Some(account) = &changes.account {
        accounting::move_user(name, account).await?;
    }
    let goes_on = format!(" Their open logins and their jobs go on: see `pkill -u {name}` and `scancel -u {name}`.");
    Ok(format!("Changed {name}.{}", if changes.lock { &goes_on } else { "" }))
}

async fn make_group(people: &mut People, group: &Name) -> Result<()> {
    let homes = HomeOwners::read().await?;
    let id = people.allocate(1, &Default::default(), &homes.ids).await?[0];
    people.make_group(group, id).await?;
    used_ids::mark_last_directory_id(id).await;
    Ok(())
}

fn table(users: &[User]) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(["NAME", "UID", "GROUPS", "HOME", "SSH KEYS"]);
    for User { name, uid, groups, home, ssh_keys, .. } in users {
        table.add_row([name, &uid.to_string(), &groups.join(","), home, &ssh_keys.to_string()].map(|it| printable(it)));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}
