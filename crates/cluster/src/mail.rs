//! `[mail]`: the relay that takes Slurm's mail.

use serde::{Deserialize, Serialize};

use crate::values::{self, Text};

const PLAIN_PORT: u16 = 25;

/// It may hold a password, and so has no `Debug`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mail {
    /// A host, with a port unless that is 25.
    #[serde(deserialize_with = "values::text")]
    pub relay: String,
    #[serde(deserialize_with = "values::text")]
    pub from: String,
    /// For a recipient that is only a user's name. That of `from` unless set.
    #[serde(deserialize_with = "values::some_text", skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    #[serde(deserialize_with = "values::some_text", skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(deserialize_with = "password", skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
}

fn password<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Text::deserialize(input).map(|Text(password)| Some(password))
}

fn is_host(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
}

impl Mail {
    pub fn host_and_port(&self) -> Option<(&str, u16)> {
        let (host, port) = self
            .relay
            .split_once(':')
            .map_or((&*self.relay, Some(PLAIN_PORT)), |(host, port)| (host, port.parse().ok()));
        Some((host, port?)).filter(|(host, port)| is_host(host) && *port > 0)
    }

    pub fn domain(&self) -> &str {
        self.domain.as_deref().unwrap_or_else(|| self.from.split_once('@').unwrap_or_default().1)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let is_mailbox =
            |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "._+-".contains(c));
        let problem = if self.host_and_port().is_none() {
            "`relay` must be a host, with a port unless that is 25, as in \"smtp.example.org:587\""
        } else if !self.from.split_once('@').is_some_and(|(name, domain)| is_mailbox(name) && is_host(domain)) {
            "`from` must be the sender's address, as in \"slurm@example.org\""
        } else if !is_host(self.domain()) {
            "`domain` must be what follows the @ of your users' addresses"
        } else if self.user.is_some() != self.password.is_some() {
            "`user` and `password` go together"
        } else {
            return Ok(());
        };
        Err(format!("`mail`: {problem}"))
    }
}

#[cfg(test)]
mod tests {
    use crate::ClusterFile;

    #[test]
    fn a_relay_needs_a_host_and_a_sender() {
        let read = |keys: &str| ClusterFile::parse(&format!("[mail]\n{keys}")).map(|it| it.config.mail.unwrap());
        let mail = read("relay = ' smtp.example.org '\nfrom = 'slurm@example.org'").unwrap();
        assert_eq!((mail.host_and_port(), mail.domain()), (Some(("smtp.example.org", 25)), "example.org"));
        for (keys, cause) in [
            ("relay = 'smtp://a:25'", "`relay`"),
            ("relay = 'a'", "`from`"),
            ("relay = 'a'\nfrom = \"b@c\\nBcc: d\"", "`from`"),
            ("relay = 'a:587'\nfrom = 'b@c'\nuser = 'b'", "together"),
        ] {
            assert!(read(keys).err().unwrap().to_string().contains(cause), "{keys}");
        }
    }
}
