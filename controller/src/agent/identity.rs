//! The controller's name, addresses and key: what workers need in order to reach and trust it.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use oneburst_appliance::host;
use oneburst_appliance::munge::{self, MungeKey};
use oneburst_model::record::{self, ClusterRecord, PoolRecord, SlurmdPaths};
use oneburst_model::{CONTROLLER_HOST, PoolName};
use oneburst_onegate::{Context, Value};
use oneburst_services::SiteOffer;
use oneburst_slurm::Version;

use crate::config::Setup;
use crate::provider::Attributes;
use crate::slurmctld::attached::{self, Offer};

pub struct Identity {
    pub addresses: Vec<Ipv4Addr>,
    key: MungeKey,
    /// A credential by which a worker can check its copy of the key.
    proof: String,
    slurm_release: Version,
}

impl Identity {
    /// Names the host and keeps munged running with the key. It is safe to call again, and cheap given the `known` one.
    pub async fn establish(context: &Context, known: Option<&Self>) -> anyhow::Result<Self> {
        let addresses = host::nic_addresses(&host::interfaces()?, context);
        if known.is_none_or(|known| known.addresses != addresses) {
            host::set_name(CONTROLLER_HOST)?;
            host::set_addresses(&[(addresses[0], CONTROLLER_HOST)])?;
        }
        let key = MungeKey::kept_or_new()?;
        let known = known.filter(|known| known.key == key);
        if known.is_none() {
            key.adopt().await?;
        }
        munge::keep_running().await?;
        let (proof, slurm_release) = match known {
            Some(known) => (known.proof.clone(), known.slurm_release),
            None => (munge::make_proof().await?, Version::installed("slurmctld").await?),
        };
        Ok(Self { addresses, key, proof, slurm_release })
    }

    /// Takes a site's own address and key, and changes nothing. `None` until there is something to offer workers.
    pub async fn of_a_site(setup: &Setup, offer: Option<&Offer>, known: Option<&Self>) -> anyhow::Result<Option<Self>> {
        let Some((attach, offer)) = setup.config.attach.as_ref().zip(offer) else { return Ok(None) };
        let known = known.map(|known| (known.key.clone(), known.proof.clone()));
        let (key, proof) = attached::key::in_force(&attach.munge_key, known).await?;
        let slurm_release = Version::new(offer.release.0, offer.release.1);
        Ok(Some(Self { addresses: vec![offer.address], key, proof, slurm_release }))
    }

    /// All that workers are told.
    pub fn attributes(
        &self,
        setup: &Setup,
        pools: &BTreeSet<PoolName>,
        site: SiteOffer,
        offer: Option<&Offer>,
        is_closed: bool,
    ) -> Attributes {
        let pool_record = |name: &PoolName| {
            let pool = setup.config.pool(name.as_str())?;
            let record = PoolRecord {
                features: pool.features.clone(),
                cpu_bind: pool.cpu_bind,
                clouds: pool.clouds.clone(),
                software: setup.config.software(&pool.software()),
                is_closed,
                is_login: pool.is_login,
            };
            Some((name.clone(), record))
        };
        let login = setup.config.pools.iter().filter(|(_, pool)| pool.is_login).map(|(name, _)| name);
        let pools = pools.iter().chain(login).filter_map(pool_record).collect();
        let release = self.slurm_release.year_and_month();
        let mut cluster = ClusterRecord::new(self.addresses.clone(), self.proof.clone(), release, pools);
        cluster.site = site.record;
        cluster.slurmd_paths =
            offer.map_or_else(|| SlurmdPaths::from_settings(|key| setup.site().get(key)), |it| it.paths.clone());
        cluster.site_slurm = offer.map(|offer| offer.slurm.clone());
        let addresses: Vec<_> = self.addresses.iter().map(ToString::to_string).collect();
        let mut attributes = vec![
            (record::MUNGE_KEY, self.key.to_attribute()),
            (record::CLUSTER, Value::base64url(&cluster.to_json())),
            (record::ADDRESSES, Value::sentence(&addresses.join(" "))),
        ];
        attributes.extend(site.attributes);
        if let Some(offer) = offer {
            attributes.push((record::REVISION, Value::sentence(&offer.revision(self.key.to_attribute().as_str()))));
            attributes.push((record::SLURMD_PORT, Value::sentence(&offer.slurm.slurmd_port.to_string())));
        }
        attributes
    }
}
