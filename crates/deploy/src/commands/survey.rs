//! Finding what a cluster needs on a cloud, before anything is made.

use std::collections::BTreeMap;

use oneburst_cluster::Config;
use oneburst_model::PoolName;
use oneburst_opennebula::{Cloud, Entry, Reference, choose};

use crate::Error;
use crate::template::{Release, USUAL_IMAGE};

pub async fn image(cloud: &Cloud, user: u32, wanted: &Reference) -> Result<Entry, Error> {
    let (images, advice) = (cloud.images().await?, "run `oneburst image build`, or choose one with --image");
    check_for_the_usual_image(&images, &wanted.as_typed())?;
    Ok(choose(images, Some(wanted), user, "image", advice)?.into_bootable_image(user)?)
}

/// Fails if the image that is `wanted` is missing, and is the one that `image build` makes.
pub fn check_for_the_usual_image(images: &[Entry], wanted: &str) -> Result<(), Error> {
    let is_missing = wanted == USUAL_IMAGE && images.iter().all(|image| image.name != wanted);
    if is_missing { Err(Error::NoImage) } else { Ok(()) }
}

pub async fn network(cloud: &Cloud, user: u32, wanted: Option<&Reference>) -> Result<Entry, Error> {
    let advice = "choose one that reaches OneGate with --network";
    Ok(choose(cloud.networks().await?, wanted, user, "virtual network", advice)?)
}

pub async fn login_network(cloud: &Cloud, user: u32, wanted: Option<&Reference>) -> Result<Option<u32>, Error> {
    let Some(wanted) = wanted else { return Ok(None) };
    Ok(Some(choose(cloud.networks().await?, Some(wanted), user, "virtual network", "correct --login-network")?.id))
}

/// What each pool gives as its `template`.
pub fn named_templates(config: &Config) -> Result<BTreeMap<PoolName, Reference>, Error> {
    let named = config.pools.iter().filter_map(|(name, pool)| Some((name, pool.template.as_ref()?)));
    let parse = |(name, typed): (&PoolName, &String)| match typed.parse() {
        Ok(reference) => Ok((name.clone(), reference)),
        Err(problem) => Err(Error::Pool { pool: name.clone(), problem: format!("has a bad `template`: {problem}") }),
    };
    named.map(parse).collect()
}

pub async fn templates(
    cloud: &Cloud,
    user: u32,
    release: Release,
    named: &BTreeMap<PoolName, Reference>,
) -> Result<BTreeMap<PoolName, u32>, Error> {
    let mut ids = BTreeMap::new();
    for (pool, wanted) in named {
        let advice = format!("correct `template` in pool {pool}");
        let template = choose(cloud.vm_templates().await?, Some(wanted), user, "VM template", &advice)?;
        // Only from 7.0 on can a role add to a template's context.
        if release == Release::Six && !template.asks_for_a_token() {
            let problem =
                format!("could never join: add TOKEN = \"YES\" to the CONTEXT of VM template {}", template.id);
            return Err(Error::Pool { pool: pool.clone(), problem });
        }
        ids.insert(pool.clone(), template.id);
    }
    Ok(ids)
}
