//! Public SSH keys as people hand them over, and private ones that oneburst makes.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use ssh_key::PrivateKey;
use ssh_key::private::Ed25519Keypair;
use ssh_key::sha2::{Digest, Sha256};

use crate::values;

/// One public key, less its comment, in which oned would expand a `$`.
#[derive(Clone, Debug, PartialEq)]
pub struct SshKey(String);

impl FromStr for SshKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains("PRIVATE KEY") {
            return Err("it is a private key; give the .pub file beside it");
        }
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        // OneFlow puts a comma at each line break of a context value.
        let [line] = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect::<Vec<_>>()[..] else {
            return Err("it must hold exactly one key");
        };
        let mut words = line.split_whitespace();
        let (kind, encoded) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        // A key starts with the length of its type's name, and that name.
        let agrees = STANDARD.decode(encoded).is_ok_and(|key| key.get(4..4 + kind.len()) == Some(kind.as_bytes()));
        if agrees && kind.chars().all(|c| c.is_ascii_alphanumeric() || "-@.".contains(c)) {
            Ok(Self(format!("{kind} {encoded}")))
        } else {
            Err("it is not a public key in OpenSSH's format")
        }
    }
}

impl fmt::Display for SshKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for SshKey {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        values::text(input)?.parse().map_err(D::Error::custom)
    }
}

/// The key that a secret `seed` stands for, such as that in a login node's context.
pub fn key_of_seed(seed: &str) -> PrivateKey {
    Ed25519Keypair::from_seed(&Sha256::digest(seed.trim()).into()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

    #[test]
    fn a_key_loses_its_comment_and_anything_else_is_refused() {
        assert_eq!(format!("\u{feff}{KEY} \"$USER\"@pc\r\n\r\n").parse::<SshKey>().unwrap().to_string(), KEY);
        assert!("-----BEGIN OPENSSH PRIVATE KEY-----".parse::<SshKey>().unwrap_err().contains(".pub"));
        for text in ["", "hello world", "ssh-rsa AAAAC3NzaC1lZDI1NTE5", &format!("{KEY}\n{KEY}")] {
            assert!(text.parse::<SshKey>().is_err(), "{text}");
        }
    }

    /// People have it in their `known_hosts`. This one was made by OpenSSL from the seed's SHA-256.
    #[test]
    fn a_seed_always_gives_the_same_host_key() {
        assert_eq!(
            key_of_seed("seed\n").public_key().to_openssh().unwrap(),
            "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIPFl4eX3wpDlLy7e8/urYMuudL/TJ0+OXuHeM0XJVKFm"
        );
    }
}
