//! Finding what a cluster needs on a cloud, before anything is made.

use std::collections::BTreeMap;

use oneburst_cluster::{Config, PoolName};
use oneburst_opennebula::{Cloud, Entry, User};

use crate::Error;
use crate::error::listed;
use crate::template::{Reference, Release};

const MOST_CHOICES: usize = 20;

pub async fn image(cloud: &Cloud, user: &User, wanted: &Reference) -> Result<Entry, Error> {
    let advice = "upload the oneburst image with `oneimage create`, or choose one with --image";
    let image = choose(cloud.images().await?, Some(wanted), user, "image", advice)?;
    let id = image.id;
    let who = if image.owner == user.id { "run" } else { "ask its owner to run" };
    let problem = match image.state {
        _ if image.persistent => {
            format!("is persistent, so only one VM can use it; {who} `oneimage nonpersistent {id}`")
        }
        // READY, USED and CLONE, and then the two that are LOCKED: a VM waits for those.
        1 | 2 | 6 | 4 | 9 => return Ok(image),
        3 => format!("is disabled; {who} `oneimage enable {id}`"),
        _ => format!("is not ready for use; see `oneimage show {id}`"),
    };
    Err(Error::Image { name: format!("{:?}", image.name), problem })
}

pub async fn network(cloud: &Cloud, user: &User, wanted: Option<&Reference>) -> Result<Entry, Error> {
    choose(cloud.networks().await?, wanted, user, "virtual network", "choose one that reaches OneGate with --network")
}

pub async fn login_network(cloud: &Cloud, user: &User, wanted: Option<&Reference>) -> Result<Option<u32>, Error> {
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
    user: &User,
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

/// Names are unique only for one owner, so the user's own goes first.
fn choose(all: Vec<Entry>, wanted: Option<&Reference>, user: &User, kind: &str, advice: &str) -> Result<Entry, Error> {
    let (mut matching, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|entry| match wanted {
        Some(Reference::Id(id)) => entry.id == *id,
        Some(Reference::Name(name)) => entry.name == *name,
        None => true,
    });
    let own = matching.iter().position(|entry| wanted.is_some() && entry.owner == user.id);
    if let Some(index) = own.or((matching.len() == 1).then_some(0)) {
        return Ok(matching.swap_remove(index));
    }
    let wanted = wanted.map(|wanted| format!(" {wanted}")).unwrap_or_default();
    let (problem, choices) = match matching.len() {
        0 => (format!("you can use no {kind}{wanted}"), others),
        several => (format!("you can use {several} {kind}s{wanted}"), matching),
    };
    let more = (choices.len() > MOST_CHOICES).then(|| format!("and {} more", choices.len() - MOST_CHOICES));
    let lines =
        choices.iter().take(MOST_CHOICES).map(|entry| format!("{:>4}  {}", entry.id, entry.name.escape_debug()));
    Err(Error::Choice { problem, advice: advice.to_owned(), choices: listed(lines.chain(more)) })
}
