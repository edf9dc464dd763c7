//! What a VM installs before it is used.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// How a worker's problem begins when its software has failed, by which the planner knows that waiting is in vain.
pub const FAILURE: &str = "its software was not installed";

/// The script may hold a licence key, so `Debug` leaves it out.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Software {
    pub packages: Vec<Package>,
    pub script: Option<String>,
    /// The time limit of both together.
    pub seconds: u64,
}

impl fmt::Debug for Software {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Software").field("packages", &self.packages).finish_non_exhaustive()
    }
}

/// A package's name, with a version or an architecture if wanted. A package manager cannot take it for an option.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Package(String);

impl Package {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Package {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // To apt, a last `-` means that the package is to be removed.
        let fits = text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && !text.ends_with('-')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-._:=~/".contains(c));
        if fits { Ok(Self(text)) } else { Err(format!("{text:?} cannot name a package")) }
    }
}

impl FromStr for Package {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim().to_owned().try_into()
    }
}

impl fmt::Display for Package {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
