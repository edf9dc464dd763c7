//! What workers need in order to reach slurmctld and be trusted by it.

use std::net::Ipv4Addr;

use oneburst_appliance::guest::slurm_key::SlurmKey;
use oneburst_appliance::host;
use oneburst_appliance::munge::{self, MungeKey};
use oneburst_model::CONTROLLER_HOST;
use oneburst_onegate::{Context, Value};
use oneburst_slurm::Version;

#[derive(Clone)]
pub struct Identity {
    /// The addresses of slurmctld's host, in the order of its NICs.
    pub addresses: Vec<Ipv4Addr>,
    pub key: Key,
    pub slurm_release: Version,
}

/// The key with which Slurm's programs prove who they are.
#[derive(Clone)]
pub enum Key {
    Munge(MungeKey),
    /// That of a site with `AuthType=auth/slurm`.
    Slurm(SlurmKey),
}

impl Key {
    pub fn to_attribute(&self) -> Value {
        match self {
            Self::Munge(key) => key.to_attribute(),
            Self::Slurm(key) => key.to_attribute(),
        }
    }
}

impl Identity {
    /// For a controller VM: names the host, and keeps munged running with the key. It is safe to call again, and cheap
    /// given the `known` identity.
    pub(super) async fn establish(context: &Context, known: Option<&Self>) -> anyhow::Result<Self> {
        let addresses = host::nic_addresses(&host::interfaces()?, context);
        if known.is_none_or(|known| known.addresses != addresses) {
            host::set_name(CONTROLLER_HOST)?;
            host::set_addresses(&[(addresses[0], CONTROLLER_HOST)])?;
        }
        let key = MungeKey::kept_or_new()?;
        let known = known.filter(|known| matches!(&known.key, Key::Munge(old) if *old == key));
        if known.is_none() {
            key.adopt().await?;
        }
        munge::keep_running().await?;
        let slurm_release = match known {
            Some(known) => known.slurm_release,
            None => {
                // No worker is given a key that munged cannot use.
                munge::make_proof().await?;
                Version::installed("slurmctld").await?
            }
        };
        Ok(Self { addresses, key: Key::Munge(key), slurm_release })
    }
}
