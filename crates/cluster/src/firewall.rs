//! `[firewall]`: what may reach the cluster's VMs from outside it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::values;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Firewall {
    #[serde(deserialize_with = "values::list")]
    pub allow: Vec<Allowed>,
}

/// One item of `allow`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Allowed {
    /// These ports of TCP and UDP, from anywhere.
    Ports { first: u16, last: u16 },
    /// Every port, from this network.
    Network { address: IpAddr, prefix: u8 },
    /// Everything, so that the VMs have no firewall.
    All,
}

impl Allowed {
    pub const fn port(port: u16) -> Self {
        Self::Ports { first: port, last: port }
    }

    fn parse_ports(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = (first.parse().ok()?, last.parse().ok()?);
        (1..=last).contains(&first).then_some(Self::Ports { first, last })
    }

    fn parse_network(text: &str) -> Option<Self> {
        let (address, prefix) = text.split_once('/').map_or((text, None), |(address, prefix)| (address, Some(prefix)));
        let address: IpAddr = address.parse().ok()?;
        let bits = if address.is_ipv4() { 32 } else { 128 };
        let prefix = prefix.map_or(Ok(bits), str::parse).ok()?;
        (prefix <= bits).then_some(Self::Network { address, prefix })
    }
}

impl FromStr for Allowed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("all") {
            return Ok(Self::All);
        }
        Self::parse_ports(text).or_else(|| Self::parse_network(text)).ok_or_else(|| {
            format!(
                "{text:?} is not a port such as 8888, a range such as \"60000-61000\", a network such as \
                 \"10.1.0.0/16\", or \"all\""
            )
        })
    }
}

impl fmt::Display for Allowed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ports { first, last } if first == last => write!(f, "{first}"),
            Self::Ports { first, last } => write!(f, "{first}-{last}"),
            Self::Network { address, prefix } => write!(f, "{address}/{prefix}"),
            Self::All => f.write_str("all"),
        }
    }
}

impl TryFrom<String> for Allowed {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Allowed> for String {
    fn from(allowed: Allowed) -> Self {
        allowed.to_string()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{ClusterFile, Config};

    fn read(value: &str) -> Result<Vec<String>, String> {
        let file = ClusterFile::parse(&format!("[firewall]\nallow = {value}")).map_err(|error| error.to_string())?;
        Ok(file.config.firewall.unwrap().allow.iter().map(Allowed::to_string).collect())
    }

    #[test]
    fn ports_and_networks_are_read_as_people_type_them() {
        let expected = ["8888", "60000-61000", "10.1.0.0/16", "fd00::7/128"];
        assert_eq!(read("[8888, '60000-61000', '10.1.0.0/16', 'FD00::7']").unwrap(), expected);
        assert_eq!(read("' 8888, 60000-61000 10.1.0.0/16,fd00::7 '").unwrap(), expected);
        assert_eq!(read("'ALL'").unwrap(), ["all"]);

        let config = Config::layered_with_text([("ONEBURST_FIREWALL_ALLOW", "9100")], Path::new(""), None).unwrap();
        assert_eq!(config.firewall.unwrap().allow, [Allowed::port(9100)]);
    }

    #[test]
    fn anything_else_is_refused_with_the_forms_that_work() {
        for value in
            ["0", "65536", "'9-1'", "'10.0.0.0/33'", "'10.1'", "'nas.example.org'", "'80/tcp'", "'1 - 9'", "true"]
        {
            assert!(read(value).unwrap_err().contains("a range such as"), "{value}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn what_is_read_is_written_so_that_it_reads_the_same(text in r"[0-9]{1,5}(-[0-9]{1,5})?|[0-9a-f.:/]{1,12}|\PC*") {
            if let Ok(allowed) = text.parse::<Allowed>() {
                prop_assert_eq!(allowed.to_string().parse(), Ok(allowed));
            }
        }
    }
}
