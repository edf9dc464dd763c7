//! Where the controller serves its dashboard, and to whom.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Deserializer};

use crate::values;

const SHORTEST_TOKEN: usize = 16;

/// The dashboard's settings. They hold a secret, and so have no `Debug`.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Dashboard {
    /// `None` switches it off.
    #[serde(deserialize_with = "address")]
    pub listen: Option<SocketAddr>,
    #[serde(deserialize_with = "values::some_text")]
    pub token: Option<String>,
}

impl Default for Dashboard {
    fn default() -> Self {
        Self { listen: Some(Self::DEFAULT_ADDRESS), token: None }
    }
}

impl Dashboard {
    pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8817);

    /// `listen` as it would be typed.
    pub fn place(&self) -> String {
        self.listen.map_or_else(|| "off".to_owned(), |address| address.to_string())
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let is_fit = |token: &str| token.len() >= SHORTEST_TOKEN && token.chars().all(|c| c.is_ascii_graphic());
        match (self.listen, &self.token) {
            (_, Some(token)) if !is_fit(token) => Err(format!(
                "`dashboard.token` needs at least {SHORTEST_TOKEN} ASCII characters and no spaces; \
                 `openssl rand -hex 16` makes one"
            )),
            (Some(address), None) if !address.ip().is_loopback() => {
                Err(format!("`dashboard.listen`: other machines can reach {address}, so it needs a `dashboard.token`"))
            }
            _ => Ok(()),
        }
    }
}

fn address<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SocketAddr>, D::Error> {
    values::read(input, |typed| {
        let (text, usual) = (typed.to_ascii_lowercase().replace("localhost", "127.0.0.1"), Dashboard::DEFAULT_ADDRESS);
        if ["off", "no", "false"].contains(&text.as_str()) {
            return Ok(None);
        }
        let whole = text.parse().ok();
        let host_alone = text.parse().ok().map(|host| SocketAddr::new(host, usual.port()));
        let port_alone = text.parse().ok().map(|port| SocketAddr::new(usual.ip(), port));
        let address = whole.or(host_alone).or(port_alone).filter(|address| address.port() != 0);
        address.map(Some).ok_or_else(|| format!("{typed:?} is neither an address such as \"{usual}\" nor \"off\""))
    })
}
