//! The cluster's certificate authority, and the secret from which join tokens are made.
//!
//! VMs trust the authority and not one certificate, so any controller that has its file can issue its own.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use oneburst_appliance::files::PRIVATE;
use oneburst_appliance::store::Store;
use oneburst_model::{CONTROLLER_HOST, VmId};
use oneburst_opennebula::direct::names::random_text;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde::{Deserialize, Serialize};

use crate::store;

pub(super) const FILE: &str = "authority.json";
/// Where earlier releases keep the secret. It is left as it is, so that a failed upgrade can go back.
const EARLIER_FILE: &str = "direct/channel.json";

#[derive(Serialize, Deserialize)]
struct Stored {
    /// DER, in unpadded base64url.
    certificate: String,
    /// PEM.
    key: String,
    secret: String,
}

#[derive(Serialize, Deserialize)]
struct EarlierKeys {
    secret: String,
}

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
    secret: hmac::Key,
}

impl Authority {
    pub fn load_or_create() -> anyhow::Result<Arc<Self>> {
        Self::in_folder(Path::new(store::DIR)).map(Arc::new)
    }

    /// Opens the authority that `dir` keeps, or makes one there.
    pub fn in_folder(dir: &Path) -> anyhow::Result<Self> {
        let store = Store::<Stored>::new(dir.join(FILE), 1, PRIVATE);
        let stored = match store.load_or_set_aside()? {
            Some(stored) => stored,
            None => {
                let earlier = Store::<EarlierKeys>::new(dir.join(EARLIER_FILE), 1, PRIVATE).load_or_set_aside()?;
                let key = new_key()?;
                let stored = Stored {
                    certificate: URL_SAFE_NO_PAD.encode(own_parameters().self_signed(&key)?.der()),
                    key: key.serialize_pem(),
                    secret: earlier.map_or_else(random_text, |earlier| earlier.secret),
                };
                store.save(&stored)?;
                stored
            }
        };
        let key = KeyPair::from_pem(&stored.key).with_context(|| {
            format!("the key in {} is damaged: restore the file, or move it away", store.path().display())
        })?;
        Ok(Self {
            certificate: stored.certificate,
            issuer: Issuer::new(own_parameters(), key),
            secret: hmac::Key::new(hmac::HMAC_SHA256, stored.secret.as_bytes()),
        })
    }

    /// The authority's certificate, as a VM's context and the cluster record have it.
    pub fn certificate(&self) -> String {
        self.certificate.clone()
    }

    /// The credential of a VM of the direct provider. No VM's number is given out twice, so neither is a token.
    pub fn join_token(&self, vm: VmId) -> String {
        URL_SAFE_NO_PAD.encode(hmac::sign(&self.secret, &vm.0.to_be_bytes()))
    }

    pub(super) fn is_join_token(&self, vm: VmId, token: &str) -> bool {
        URL_SAFE_NO_PAD.decode(token).is_ok_and(|tag| hmac::verify(&self.secret, &vm.0.to_be_bytes(), &tag).is_ok())
    }

    /// Issues a certificate for this run of the controller. Its key is never stored.
    ///
    /// rcgen's dates, 1975 to 4096, are kept: a VM that has been suspended connects before it has set its clock.
    pub(super) fn server_config(&self) -> anyhow::Result<ServerConfig> {
        let key = new_key()?;
        let mut parameters = CertificateParams::new([CONTROLLER_HOST.to_owned()])?;
        parameters.distinguished_name.push(DnType::CommonName, CONTROLLER_HOST);
        let certificate = parameters.signed_by(&key, &self.issuer)?;
        let mut config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        // A worker keeps its one connection, and has no use for resuming it.
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

/// The name in here must never change: each certificate that is issued has to repeat the stored authority's.
fn own_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "oneburst cluster authority");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters
}

/// P-256, since every join has a handshake and P-384 takes ten times as long.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_releases_join_tokens_stay_good_and_its_file_is_not_changed() {
        let dir = tempfile::tempdir().unwrap();
        let earlier = r#"{"version":1,"certificate":"c","key":"k","secret":"kept"}"#;
        std::fs::create_dir(dir.path().join("direct")).unwrap();
        std::fs::write(dir.path().join(EARLIER_FILE), earlier).unwrap();
        let token = URL_SAFE_NO_PAD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"kept"), &[0, 0, 0, 7]));

        let first = Authority::in_folder(dir.path()).unwrap();
        let second = Authority::in_folder(dir.path()).unwrap();
        assert!(second.is_join_token(VmId(7), &token));
        assert!(!second.is_join_token(VmId(8), &token));
        assert_eq!(first.certificate(), second.certificate());
        assert_eq!(std::fs::read_to_string(dir.path().join(EARLIER_FILE)).unwrap(), earlier);
    }
}
