//! Values as people type them. Every one can also arrive as text, because context variables are text.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text, a whole number, true, false or a list of these")]
enum Typed {
    Text(String),
    Number(i64),
    Flag(bool),
    List(Vec<Typed>),
}

impl Typed {
    fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Number(number) => number.to_string(),
            Self::Flag(flag) => if flag { "YES" } else { "NO" }.to_owned(),
            Self::List(items) => items.into_iter().map(Self::into_text).collect::<Vec<_>>().join(","),
        }
    }
}

/// Any plain value as text: `true` is `YES`, and a list is joined with commas.
#[derive(Clone, Debug)]
pub(crate) struct Text(pub String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Typed::deserialize(input).map(|typed| Self(typed.into_text()))
    }
}

pub(crate) fn read<'de, D: Deserializer<'de>, T>(
    input: D,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<T, D::Error> {
    parse(Text::deserialize(input)?.0.trim()).map_err(D::Error::custom)
}

pub(crate) fn text<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    read(input, |text| Ok(text.to_owned()))
}

pub(crate) fn some_text<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    text(input).map(|text| Some(text).filter(|text| !text.is_empty()))
}

pub(crate) fn path<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    read(input, |text| text.starts_with('/').then(|| text.into()).ok_or_else(|| format!("{text:?} is no full path")))
}

pub(crate) fn some_path<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
    path(input).map(Some)
}

pub(crate) fn count<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    read(input, |text| text.parse().map_err(|_| format!("{text:?} is not a whole number of 0 or more")))
}

pub(crate) fn some_count<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    count(input).map(Some)
}

pub(crate) fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(input: D) -> Result<T, D::Error> {
    read(input, str::parse)
}

pub(crate) fn some_parsed<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    read(input, str::parse).map(Some)
}

pub(crate) fn flag<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    read(input, |text| match text.to_ascii_lowercase().as_str() {
        "yes" | "true" | "on" | "1" => Ok(true),
        "no" | "false" | "off" | "0" => Ok(false),
        _ => Err(format!("{text:?} is neither yes nor no")),
    })
}

pub(crate) fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);
    // In lower case, or `5M` would be five months.
    read(input, |text| match humantime::parse_duration(&text.to_ascii_lowercase()) {
        Ok(duration) if duration <= YEAR => Ok(duration),
        Ok(_) => Err(format!("{text:?} is longer than a year")),
        Err(_) => Err(format!("{text:?} is not a time with a unit, such as \"90s\", \"5m\" or \"1h 30m\"")),
    })
}

/// A TOML list, or text with commas or spaces between the items.
pub(crate) fn list<'de, D, T>(input: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    read(input, |text| {
        let items = text.split([',', ' ']).filter(|item| !item.is_empty());
        items.map(|item| item.parse().map_err(|error: T::Err| error.to_string())).collect()
    })
}

/// An amount of memory. As in Slurm and OpenNebula, `G`, `GB` and `GiB` all mean 1024 MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(u64);

impl Size {
    pub const fn from_mib(mib: u64) -> Self {
        Self(mib)
    }

    pub const fn mib(self) -> u64 {
        self.0
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("{text:?} is not a size with a unit, such as \"512MiB\" or \"8GiB\"");
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(|c: char| c.is_ascii_alphabetic()).ok_or_else(wrong)?);
        let unit_mib = match unit {
            "m" | "mb" | "mi" | "mib" => 1.0,
            "g" | "gb" | "gi" | "gib" => 1024.0,
            "t" | "tb" | "ti" | "tib" => 1024.0 * 1024.0,
            _ => return Err(wrong()),
        };
        let mib = number.trim().parse::<f64>().map_err(|_| wrong())? * unit_mib;
        if (1.0..1e12).contains(&mib) { Ok(Self(mib.round() as u64)) } else { Err(wrong()) }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_multiple_of(1024) { write!(f, "{}GiB", self.0 / 1024) } else { write!(f, "{}MiB", self.0) }
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        read(input, str::parse)
    }
}
