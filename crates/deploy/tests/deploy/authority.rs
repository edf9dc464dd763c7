//! A front-end whose certificates are from a private authority, over real TLS.

use std::sync::Arc;

use oneburst_onegate::{Client, Context};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::rig::{Rig, serve};

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "A private authority");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// Puts TLS before a server on loopback, as a front-end's proxy does, and returns the new URL.
    async fn front(&self, url: &str) -> String {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &self.0).unwrap();
        let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = config.with_single_cert(vec![certificate.der().clone()], key.serialize_der().try_into().unwrap());
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
        let behind = url.split('/').nth(2).unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let front = url.replace(&format!("http://{behind}"), &format!("https://{}", listener.local_addr().unwrap()));
        tokio::spawn(async move {
            while let Ok((caller, _)) = listener.accept().await {
                let (handshake, behind) = (acceptor.accept(caller), behind.clone());
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(behind).await?).await
                });
            }
        });
        front
    }
}

#[tokio::test]
async fn one_option_has_the_workstation_and_the_vms_trust_it_and_no_key_goes_along() {
    let (mut rig, authority) = (Rig::new("pools.worker.min = 1").await, Authority::new());
    (rig.oned, rig.oneflow) = (authority.front(&rig.oned).await, authority.front(&rig.oneflow).await);
    rig.run("deploy").await.fails_with(&["certificate of oned", "--ca"]);

    let key = authority.0.key().serialize_pem();
    rig.write("ca.pem", &format!("\u{feff}{key}  {}", authority.0.pem().replace('\n', " \r\n")));
    rig.run("deploy --ca @/ca.pem").await.ok();

    let (worker, gate) = (rig.guest("worker"), authority.front(&serve(rig.emulator.gate_router()).await).await);
    rig.write("token.txt", worker.token.as_ref().unwrap());
    let client = |without: &str| {
        let variables =
            worker.context.iter().filter(|(name, _)| *name != without).chain([("ONEGATE_ENDPOINT", &*gate)]);
        let context: Context = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        Client::from_context(&context, &rig.path("")).unwrap().with_patience(std::time::Duration::from_secs(60), 0)
    };
    assert_eq!(client("").service().await.unwrap().roles.len(), 2);
    let refusal = client("ONEGATE_CA_BASE64").service().await.unwrap_err().to_string();
    assert!(refusal.contains("authority that this VM does not know; deploy with --ca"), "{refusal}");

    let carried = worker.context.get("ONEGATE_CA_BASE64").unwrap();
    let carried = base64::Engine::decode(&base64::engine::general_purpose::STANDARD, carried).unwrap();
    assert_eq!(String::from_utf8(carried).unwrap().matches("-----BEGIN").count(), 1);
    rig.run("destroy --yes --ca @/ca.pem").await.ok();
}

#[tokio::test]
async fn a_file_that_is_no_certificate_is_refused_before_anything_is_made() {
    let rig = Rig::new("").await;
    let damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    for (text, cause) in [("hello", "give it in PEM"), (damaged, "damaged"), (&"x".repeat(70_000), "64 KiB")] {
        rig.write("ca.pem", text);
        rig.run("deploy --ca @/ca.pem").await.fails_with(&["ca.pem", cause]);
    }
    rig.assert_untouched();
}
