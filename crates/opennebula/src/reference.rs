//! Finds the image, network or VM template that a user means by a name or an id.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::oned::Entry;

const MOST_CHOICES: usize = 20;

/// A name or a path, with nothing in it that oned or OneFlow would expand or refuse.
pub fn plain_value(typed: &str) -> Result<String, &'static str> {
    let typed = typed.trim();
    if typed.is_empty() || typed.contains(|c: char| c.is_control() || "\"\\$<>".contains(c)) {
        return Err("OpenNebula allows no such name");
    }
    Ok(typed.to_owned())
}

/// An OpenNebula object. As on OpenNebula's own command line, a number is an id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reference {
    Id(u32),
    Name(String),
}

impl Reference {
    pub fn as_typed(&self) -> String {
        match self {
            Self::Id(id) => id.to_string(),
            Self::Name(name) => name.clone(),
        }
    }
}

impl FromStr for Reference {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        let typed = plain_value(typed)?;
        Ok(typed.parse().map_or(Self::Name(typed), Self::Id))
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => write!(f, "with id {id}"),
            Self::Name(name) => write!(f, "called {name:?}"),
        }
    }
}

/// Names are unique only for one owner, so that of `user` goes first. With none `wanted`, there must be just one.
pub fn choose(
    all: Vec<Entry>,
    wanted: Option<&Reference>,
    user: u32,
    kind: &str,
    advice: &str,
) -> Result<Entry, Error> {
    let (mut matching, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|entry| match wanted {
        Some(Reference::Id(id)) => entry.id == *id,
        Some(Reference::Name(name)) => entry.name == *name,
        None => true,
    });
    let own = matching.iter().position(|entry| wanted.is_some() && entry.owner == user);
    if let Some(index) = own.or((matching.len() == 1).then_some(0)) {
        return Ok(matching.swap_remove(index));
    }
    let wanted = wanted.map(|wanted| format!(" {wanted}")).unwrap_or_default();
    let (problem, choices) = match matching.len() {
        0 => (format!("you can use no {kind}{wanted}"), others),
        several => (format!("you can use {several} {kind}s{wanted}"), matching),
    };
    let more = (choices.len() > MOST_CHOICES).then(|| format!("and {} more", choices.len() - MOST_CHOICES));
    let lines =
        choices.iter().take(MOST_CHOICES).map(|entry| format!("{:>4}  {}", entry.id, entry.name.escape_debug()));
    Err(Error::Choice { problem, advice: advice.to_owned(), choices: lines.chain(more).collect() })
}
