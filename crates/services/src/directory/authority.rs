//! The controller's certificate authority, and the certificate that it gives slapd.
//!
//! Neither expires: an expiry would lock every user out of a cluster that nobody has touched.

use std::net::Ipv4Addr;

use oneburst_appliance::files::PRIVATE;
use oneburst_appliance::guest::system;
use oneburst_appliance::store::Store;
use oneburst_model::CONTROLLER_HOST;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const VERSION: u32 = 1;
/// The file in the state folder that holds the authority.
pub const KEPT: &str = "authority.json";

/// Both in PEM.
#[derive(Serialize, Deserialize)]
pub struct Authority {
    pub certificate: String,
    key: String,
}

fn description() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "oneburst directory authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl Authority {
    pub fn kept_or_new() -> Result<Self> {
        // A damaged file is an error, since every VM would have to learn of a new authority.
        let store = Store::new(system::in_state(KEPT), VERSION, PRIVATE);
        if let Some(kept) = store.load()? {
            return Ok(kept);
        }
        let make = || {
            let key = KeyPair::generate()?;
            Ok(Self { certificate: description().self_signed(&key)?.pem(), key: key.serialize_pem() })
        };
        let authority = make().map_err(Error::failed::<rcgen::Error>("make a certificate authority"))?;
        store.save(&authority)?;
        Ok(authority)
    }

    /// A new certificate and its key.
    pub fn issue(&self, addresses: &[Ipv4Addr]) -> Result<(String, String)> {
        let issue = || {
            let names = [CONTROLLER_HOST, "localhost"].map(String::from).into_iter();
            let mut params =
                CertificateParams::new(names.chain(addresses.iter().map(Ipv4Addr::to_string)).collect::<Vec<_>>())?;
            params.distinguished_name.push(DnType::CommonName, CONTROLLER_HOST);
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            params.use_authority_key_identifier_extension = true;
            let (key, issuer) = (KeyPair::generate()?, Issuer::new(description(), KeyPair::from_pem(&self.key)?));
            Ok((params.signed_by(&key, &issuer)?.pem(), key.serialize_pem()))
        };
        issue().map_err(Error::failed::<rcgen::Error>("make the directory's certificate"))
    }
}
