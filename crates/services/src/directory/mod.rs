//! The directory of users: OpenLDAP on the controller, or an outside server.

mod authority;
pub mod denied;
pub mod new_user;
pub mod people;
pub mod server;

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

pub use authority::KEPT as AUTHORITY_FILE;
use oneburst_appliance::guest::directory::{Outside, Own, Rules, Source, check};
use oneburst_model::CONTROLLER_HOST;

use crate::Result;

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

/// Passwords go to it in clear only if the administrator has said so.
pub fn outside_source(outside: &Outside) -> Source {
    Source {
        urls: outside.urls.clone(),
        base: outside.base.clone(),
        login: outside.login.clone(),
        start_tls: outside.start_tls,
        authority: outside.authority.clone(),
        own: false,
        rules: outside.rules.clone(),
    }
}

/// The controller's watch over its directory.
#[derive(Default)]
pub struct Watch {
    sound_at: Cell<Option<Instant>>,
}

impl Watch {
    pub async fn own(&self, own: &Own, source: &Source, addresses: &[Ipv4Addr]) -> Result<()> {
        if server::run(own, addresses).await? {
            self.sound_at.set(None);
        }
        self.when_due(async { people::People::open(&own.base).await?.lay_out().await.and(check(source).await) }).await
    }

    pub async fn outside(&self, source: &Source) -> Result<()> {
        self.when_due(check(source)).await
    }

    async fn when_due(&self, check: impl Future<Output = Result<()>>) -> Result<()> {
        if self.sound_at.get().is_none_or(|at| at.elapsed() > CHECK_EVERY) {
            check.await?;
            self.sound_at.set(Some(Instant::now()));
        }
        Ok(())
    }
}
