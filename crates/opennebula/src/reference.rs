//! Finds the image, network or VM template that a user means by a name or an id.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest::{SHA256, digest};
use reqwest::Url;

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
    /// An image that oned downloads. It is then known by a name that is made from the address.
    Url(String),
}

impl Reference {
    pub fn as_typed(&self) -> String {
        match self {
            Self::Id(id) => id.to_string(),
            Self::Name(name) => name.clone(),
            Self::Url(url) => {
                let file = url.split(['?', '#']).next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
                let plain: String =
                    file.chars().filter(|c| c.is_ascii_alphanumeric() || "._-".contains(*c)).take(80).collect();
                format!("{plain} ({})", hex::encode(&digest(&SHA256, url.as_bytes()).as_ref()[..6]))
            }
        }
    }
}

impl FromStr for Reference {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        let typed = plain_value(typed)?;
        if !typed.contains("://") {
            return Ok(typed.parse().map_or(Self::Name(typed), Self::Id));
        }
        // oned shows an image's address to all who may use it, and hands it to a shell script.
        let is_fit = |url: &Url| {
            url.scheme() == "https" && !url.authority().contains('@') && !url.as_str().contains(['\'', '`'])
        };
        let url = Url::parse(&typed).ok().filter(is_fit);
        url.map(|url| Self::Url(url.into())).ok_or("give an https address with no password and no quote in it")
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => write!(f, "with id {id}"),
            Self::Name(name) => write!(f, "called {name:?}"),
            Self::Url(url) => write!(f, "from {url}"),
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
        Some(named) => entry.name == named.as_typed(),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_https_address_stands_for_a_name_of_its_own_and_no_other_address_is_taken() {
        let name = |typed: &str| typed.parse::<Reference>().map(|reference| reference.as_typed());
        let [one, other] =
            ["v1", "v2"].map(|folder| name(&format!(" https://example.org/{folder}/my.qcow2?a=b ")).unwrap());
        assert!(one.starts_with("my.qcow2 (") && other.starts_with("my.qcow2 (") && one != other, "{one}");
        for wrong in
            ["http://example.org/a", "file:///etc/passwd", "https://me:secret@example.org/a", "https://example.org/a'b"]
        {
            assert!(name(wrong).is_err(), "{wrong}");
        }
    }
}
