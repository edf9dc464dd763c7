//! A private certificate authority, which the workstation and the VMs are to trust beside their systems' own.

use std::io::Read;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::Error;

/// Every VM's context holds it, so the system's whole bundle is no fit.
const SIZE_LIMIT: usize = 64 << 10;

/// The certificates of a PEM file and nothing else of it, so that a private key in the same file goes nowhere.
#[derive(Clone)]
pub struct Authority(Vec<CertificateDer<'static>>);

impl Authority {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let blame = |problem: String| Error::Authority { path: path.to_owned(), problem };
        let mut pem = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(SIZE_LIMIT as u64 + 1).read_to_end(&mut pem));
        read.map_err(|cause| blame(cause.to_string()))?;
        Self::parse(&String::from_utf8_lossy(&pem)).map_err(blame)
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > SIZE_LIMIT {
            return Err(format!("it is larger than {} KiB; give only your own authority", SIZE_LIMIT >> 10));
        }
        let pem: String = text.trim_start_matches('\u{feff}').lines().flat_map(|line| [line.trim(), "\n"]).collect();
        let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
        match certificates {
            Ok(all) if all.is_empty() => Err("it has no line `-----BEGIN CERTIFICATE-----`; give it in PEM".to_owned()),
            Ok(all) if all.iter().all(|one| RootCertStore::empty().add(one.clone()).is_ok()) => Ok(Self(all)),
            _ => Err("a certificate in it is damaged".to_owned()),
        }
    }

    pub fn certificates(&self) -> impl Iterator<Item = reqwest::Certificate> {
        self.0.iter().filter_map(|certificate| reqwest::Certificate::from_der(certificate).ok())
    }

    /// The value of the context variable.
    pub fn for_context(&self) -> String {
        STANDARD.encode(self.to_pem())
    }

    pub fn to_pem(&self) -> String {
        let in_pem =
            |der| format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", STANDARD.encode(der));
        self.0.iter().map(in_pem).collect()
    }
}
