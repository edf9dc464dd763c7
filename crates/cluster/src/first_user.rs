//! `[first_user]`: the user whom a new directory gets, so that nobody has to begin as root.

use serde::Deserialize;
use serde::de::{Deserializer, Error};

use crate::{SshKey, values};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FirstUser {
    #[serde(deserialize_with = "name")]
    pub name: String,
    pub ssh_key: SshKey,
}

fn name<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let name = values::text(input)?;
    oneburst_model::check_user_name(&name).map_err(D::Error::custom)?;
    Ok(name)
}
