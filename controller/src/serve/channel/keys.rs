//! The channel's certificate, and the secret from which join tokens are made.

use std::path::Path;

use anyhow::Context;
use aws_lc_rs::{digest, hmac};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use oneburst_appliance::files::{self, PRIVATE};
use oneburst_model::{CONTROLLER_HOST, VmId};
use oneburst_opennebula::direct::names::random_text;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};

const FILE: &str = "channel.json";

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// Both in PEM. Workers pin the certificate, so its dates and names do not matter.
    certificate: String,
    key: String,
    secret: String,
}

pub struct Keys {
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
    secret: hmac::Key,
}

impl Keys {
    pub fn kept_or_new(dir: &Path) -> anyhow::Result<Self> {
        let path = dir.join(FILE);
        if let Ok(json) = std::fs::read(&path) {
            match serde_json::from_slice(&json).ok().and_then(|stored| Self::of(&stored)) {
                Some(keys) => return Ok(keys),
                None => tracing::warn!(
                    "{} is damaged, and is made anew; a worker that has to join again is then replaced",
                    path.display()
                ),
            }
        }
        // Each request has a handshake, and P-384, which is rcgen's default, takes ten times as long.
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let certificate = rcgen::CertificateParams::new([CONTROLLER_HOST.to_owned()])?.self_signed(&key)?;
        let stored =
            Stored { version: 1, certificate: certificate.pem(), key: key.serialize_pem(), secret: random_text() };
        files::write(path, serde_json::to_vec(&stored)?, PRIVATE)?;
        Self::of(&stored).context("cannot read the channel's new certificate")
    }

    fn of(stored: &Stored) -> Option<Self> {
        Some(Self {
            certificate: CertificateDer::from_pem_slice(stored.certificate.as_bytes()).ok()?,
            key: PrivateKeyDer::from_pem_slice(stored.key.as_bytes()).ok()?,
            secret: hmac::Key::new(hmac::HMAC_SHA256, stored.secret.as_bytes()),
        })
    }

    pub fn tls(&self) -> anyhow::Result<ServerConfig> {
        let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth();
        Ok(builder.with_single_cert(vec![self.certificate.clone()], self.key.clone_key())?)
    }

    pub fn fingerprint(&self) -> String {
        URL_SAFE_NO_PAD.encode(digest::digest(&digest::SHA256, &self.certificate))
    }

    /// No VM's number is given out twice, so neither is a token. None need be stored.
    pub fn join_token(&self, vm: VmId) -> String {
        URL_SAFE_NO_PAD.encode(hmac::sign(&self.secret, &vm.0.to_be_bytes()))
    }

    pub fn is_join_token(&self, vm: VmId, token: &[u8]) -> bool {
        URL_SAFE_NO_PAD.decode(token).is_ok_and(|tag| hmac::verify(&self.secret, &vm.0.to_be_bytes(), &tag).is_ok())
    }
}
