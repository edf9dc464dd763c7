//! The directory of users: OpenLDAP on the controller or an outside server, and SSSD on every VM.

mod authority;
mod client;
mod dn;
pub mod new_user;
pub mod people;
pub mod server;
mod source;
pub mod sssd;

use std::cell::{Cell, RefCell};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

pub use authority::KEPT as AUTHORITY_FILE;
pub use client::check;
pub use dn::Dn;
use oneburst_model::CONTROLLER_HOST;
pub use source::{Login, Outside, Own, Rules, Schema, Source};

use crate::{Error, Result};

const CHECK_EVERY: Duration = Duration::from_secs(20);

pub fn own_source(own: &Own) -> Result<Source> {
    Ok(Source {
        urls: vec![format!("ldap://{CONTROLLER_HOST}")],
        base: own.base.clone(),
        login: None,
        start_tls: true,
        authority: Some(authority::Authority::kept_or_new()?.certificate),
        own: true,
        rules: Rules { allowed_groups: own.allowed_groups.clone(), ..Rules::default() },
    })
}

/// The controller's watch over its directory.
#[derive(Default)]
pub struct Watch {
    sound_at: Cell<Option<Instant>>,
    /// Why StartTLS is not used, or `None` inside if it is. Settled by the first answer, so that no later fault can
    /// switch encryption off.
    plain_because: RefCell<Option<Option<String>>>,
}

pub struct Finding {
    pub source: Source,
    pub outcome: Result<()>,
    pub warning: Option<String>,
}

impl Watch {
    pub async fn own(&self, own: &Own, source: &Source, addresses: &[Ipv4Addr]) -> Result<()> {
        if server::run(own, addresses).await? {
            self.sound_at.set(None);
        }
        self.when_due(async { people::People::open(&own.base).await?.lay_out().await.and(check(source).await) }).await
    }

    pub async fn outside(&self, outside: &Outside) -> Finding {
        let is_our_choice = outside.start_tls.is_none() && outside.authority.is_none();
        let mut source = Source {
            urls: outside.urls.clone(),
            base: outside.base.clone(),
            login: outside.login.clone(),
            start_tls: outside.start_tls != Some(false),
            authority: outside.authority.clone(),
            own: false,
            rules: outside.rules.clone(),
        };
        if is_our_choice && self.plain_because.borrow().is_none() {
            let choice = match client::connect(&source).await {
                Ok(_) => Some(None),
                Err(Error::NoStartTls { .. }) => Some(Some("does not offer StartTLS".to_owned())),
                Err(Error::Untrusted { url, .. }) if url.starts_with("ldap://") => {
                    Some(Some("has a certificate that is not trusted, for want of ONEAPP_LDAP_CA".to_owned()))
                }
                Err(error) => return Finding { source, outcome: Err(error), warning: None },
            };
            self.plain_because.replace(choice);
        }
        let warning = self.plain_because.borrow().clone().flatten().map(|reason| {
            format!(
                "passwords travel unencrypted to the directory at {}, which {reason}. Give it TLS, or accept this \
                 with ONEAPP_LDAP_STARTTLS=NO",
                source.urls.join(", ")
            )
        });
        source.start_tls &= warning.is_none();
        Finding { outcome: self.when_due(check(&source)).await, source, warning }
    }

    async fn when_due(&self, check: impl Future<Output = Result<()>>) -> Result<()> {
        if self.sound_at.get().is_none_or(|at| at.elapsed() > CHECK_EVERY) {
            check.await?;
            self.sound_at.set(Some(Instant::now()));
        }
        Ok(())
    }
}
