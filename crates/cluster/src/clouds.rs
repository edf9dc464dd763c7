//! The clouds that the controller talks to itself, and what a pool's VMs are like in each.

use std::fmt;
use std::path::PathBuf;

use oneburst_model::CloudName;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::values::{self, Size};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cloud {
    /// oned's address, as the controller reaches it.
    #[serde(deserialize_with = "endpoint")]
    pub endpoint: Option<String>,
    /// A file that holds `USER:PASSWORD` or `USER:TOKEN`.
    pub auth: Option<PathBuf>,
    /// A PEM file with the authority of oned's certificate.
    pub ca: Option<PathBuf>,
    #[serde(deserialize_with = "values::some_text")]
    pub network: Option<String>,
    #[serde(deserialize_with = "values::some_text")]
    pub image: Option<String>,
    /// Takes the cloud of an earlier layer away. It is never set in a finished configuration.
    #[serde(deserialize_with = "values::flag")]
    pub remove: bool,
}

/// An address shows in messages and in what the controller stores, so it may hold no password.
fn endpoint<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let url = values::some_text(input)?;
    let is_plain = |url: &String| {
        let rest = url.strip_prefix("http://").or_else(|| url.strip_prefix("https://"));
        rest.is_some_and(|rest| !rest.is_empty() && !rest.contains(['@', ' ']))
    };
    match url.as_ref().is_none_or(is_plain) {
        true => Ok(url),
        false => Err(D::Error::custom("give a plain address, such as \"https://one.example.org/RPC2\"")),
    }
}

/// The clouds, in the order of the file. The controller runs in the first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Clouds(pub(crate) Vec<(CloudName, Cloud)>);

impl Clouds {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&CloudName, &Cloud)> {
        self.0.iter().map(|(name, cloud)| (name, cloud))
    }

    pub fn get(&self, name: &CloudName) -> Option<&Cloud> {
        self.iter().find(|(known, _)| *known == name).map(|(_, cloud)| cloud)
    }
}

impl<'de> Deserialize<'de> for Clouds {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Tables;
        impl<'de> Visitor<'de> for Tables {
            type Value = Clouds;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table for each cloud, as in [clouds.home]")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut tables: A) -> Result<Clouds, A::Error> {
                std::iter::from_fn(|| tables.next_entry().transpose()).collect::<Result<_, _>>().map(Clouds)
            }
        }
        input.deserialize_map(Tables)
    }
}

/// What a pool's VMs are made from. In `[pools.NAME.in.CLOUD]`, what is unset is as the pool has it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VmSettings {
    #[serde(deserialize_with = "values::some_count")]
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    #[serde(deserialize_with = "values::some_count")]
    pub gpus: Option<u32>,
    #[serde(deserialize_with = "values::some_text")]
    pub template: Option<String>,
    #[serde(deserialize_with = "values::some_text")]
    pub image: Option<String>,
}
