//! What workers need in order to reach slurmctld and be trusted by it.

use std::net::Ipv4Addr;

use oneburst_appliance::host;
use oneburst_appliance::munge::{self, MungeKey};
use oneburst_model::CONTROLLER_HOST;
use oneburst_onegate::Context;
use oneburst_slurm::Version;

#[derive(Clone)]
pub struct Identity {
    /// The addresses of slurmctld's host, in the order of its NICs.
    pub addresses: Vec<Ipv4Addr>,
    pub key: MungeKey,
    /// A Munge credential by which a worker can check its copy of the key.
    pub proof: String,
    pub slurm_release: Version,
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
}
