//! Resolves the site's names on the head node, for VMs that have no DNS.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::time::Duration;

use oneburst_appliance::host;
use oneburst_cluster::{Attach, Config};
use oneburst_services::ClusterServices;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::lookup::CachedLookup;
use super::site_conf::SiteConf;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(9);

/// For each name, what is to be resolved for it.
type Questions = BTreeMap<String, String>;
type Answers = BTreeMap<String, Ipv4Addr>;

#[derive(Default)]
pub struct Hosts(CachedLookup<Questions, Answers>);

impl Hosts {
    pub async fn addresses(&mut self, config: &Config, site: &SiteConf) -> Vec<(Ipv4Addr, String)> {
        let answers = self.0.get(questions(config, site), resolve_all).await;
        answers.iter().map(|(name, address)| (*address, name.clone())).collect()
    }
}

/// A name keeps its `earlier` address while that is still among its own, or while it cannot be resolved.
fn resolve_all(questions: Questions, earlier: Answers) -> Answers {
    let answer = |(name, host): (String, String)| {
        let found = resolve(&host);
        let kept = earlier.get(&name).filter(|known| found.is_empty() || found.contains(known));
        Some((name, *kept.or(found.first())?))
    };
    questions.into_iter().filter_map(answer).collect()
}

fn resolve(host: &str) -> Vec<Ipv4Addr> {
    let addresses = (host, 0).to_socket_addrs().into_iter().flatten();
    addresses
        .filter_map(|address| if let IpAddr::V4(address) = address.ip() { Some(address) } else { None })
        .filter(|address| !address.is_loopback())
        .collect()
}

fn questions(config: &Config, site: &SiteConf) -> Questions {
    let mut questions = Questions::new();
    for line in site.records("NodeName") {
        let [names, hosts, addresses] = ["NodeName", "NodeHostname", "NodeAddr"].map(|key| line.hosts(key));
        for (index, name) in names.iter().enumerate() {
            let nth = |all: &[String]| all.get(index).or(all.last()).cloned();
            let host = nth(&hosts).unwrap_or_else(|| name.clone());
            let address = nth(&addresses).unwrap_or_else(|| host.clone());
            questions.extend([(name.clone(), address.clone()), (host, address)]);
        }
    }
    let databases =
        ["AccountingStorageHost", "AccountingStorageBackupHost"].into_iter().filter_map(|key| site.get(key));
    let backups = site.controllers().into_iter().skip(1).map(|(_, address)| address);
    let servers = ClusterServices::servers(config).into_iter().chain(databases.map(str::to_owned)).chain(backups);
    questions.extend(servers.map(|name| (name.clone(), name)));
    questions.retain(|name, _| name.parse::<IpAddr>().is_err());
    questions
}

/// This host's address, as VMs are to reach it.
pub async fn own_address(attach: &Attach, site: &SiteConf) -> anyhow::Result<Ipv4Addr> {
    if let Some(address) = attach.address {
        return Ok(address);
    }
    let slurmctlds = site.controllers().into_iter().take(1).collect();
    let (sender, receiver) = oneshot::channel();
    std::thread::spawn(move || sender.send(resolve_all(slurmctlds, Answers::new())).ok());
    let resolved = timeout(RESOLVE_TIMEOUT, receiver).await?.unwrap_or_default();
    resolved.into_values().next().map_or_else(|| Ok(host::interfaces()?[0].address), Ok)
}
