//! What a configuration may say of the clouds, given how the cluster was deployed.

use oneburst_cluster::Config;
use oneburst_model::encoding::decode;
use oneburst_onegate::Context;
use oneburst_opennebula::direct::{Deployment, check_input};

use crate::mode::{Mode, ProviderKind, SlurmKind};

const MOVING: &str = "a running cluster cannot change its provider; see how to move one in state.md of the manual";

pub fn refusals(config: &Config, context: &Context) -> Vec<String> {
    let mode = Mode::resolve(context);
    if config.slurm_kind() != mode.slurm {
        return vec![match mode.slurm {
            SlurmKind::Managed => "this cluster's Slurm is oneburst's own, and [attach] is for a site's".to_owned(),
            SlurmKind::Attached => {
                "[attach] must stay while oneburst is attached; `oneburst detach` takes it away".to_owned()
            }
        }];
    }
    let deployment: Option<Deployment> = context.get(Deployment::VARIABLE).and_then(decode);
    let Some(Deployment { home, clouds: deployed, .. }) = deployment else {
        return Vec::from_iter(
            (config.provider() == ProviderKind::Direct)
                .then(|| format!("this cluster is a OneFlow service, and {MOVING}")),
        );
    };
    let mut refusals = Vec::new();
    if config.clouds.get(&home).is_none() {
        let use_of_it = if mode.owns_host() { "the controller runs" } else { "the cluster's register is" };
        refusals.push(format!(
            "{use_of_it} in cloud {home}, which cannot be removed; to have no workers there, take it out of each \
             pool's `clouds`"
        ));
    }
    for (name, cloud) in config.clouds.iter().filter(|(name, _)| !deployed.contains_key(name)) {
        if cloud.endpoint.is_none() || cloud.auth.is_none() {
            refusals.push(format!("`clouds.{name}` was not deployed, so here it needs both `endpoint` and `auth`"));
        }
    }
    let unfit =
        |(name, value): (&String, &String)| Some(format!("the input {name} {}", check_input(name, value).err()?));
    refusals.extend(config.inputs.iter().filter_map(unfit));
    refusals
}
