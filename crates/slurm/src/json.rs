//! What all of Slurm's JSON replies share.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Reads a JSON reply. One that carries errors has an empty list, which must not pass for a true one.
pub(crate) fn from_json<T: DeserializeOwned>(what: &'static str, text: &str, errors: fn(&T) -> &Errors) -> Result<T> {
    let reply = serde_json::from_str(text).map_err(|error| Error::unreadable(what, error))?;
    match errors(&reply).first() {
        Some(error) => Err(Error::unreadable(what, error)),
        None => Ok(reply),
    }
}

pub(crate) type Errors = Vec<serde_json::Value>;

/// A number in Slurm's JSON that may be unset or infinite.
#[derive(Clone, Copy, Default, Deserialize)]
pub(crate) struct Number {
    set: bool,
    infinite: bool,
    number: u64,
}

impl Number {
    pub fn finite(self) -> Option<u64> {
        (self.set && !self.infinite).then_some(self.number)
    }
}
