//! Who may run in the pools' partitions: nobody whom every one of the site's own partitions turns away.

use std::collections::{BTreeMap, BTreeSet};

use oneburst_cluster::Config;
use oneburst_slurm::ConfLine;

use crate::slurmctld::attached::finding::Finding;
use crate::slurmctld::attached::site_conf::{Line, SiteConf};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A list of those who may run.
    Allow,
    /// A list of those who may not. Slurm ignores it beside the list that is named here.
    Deny { unless: &'static str },
    /// `YES` turns some away.
    Flag,
}

const KEYS: [(&str, Kind); 9] = [
    ("AllowGroups", Kind::Allow),
    ("AllowAccounts", Kind::Allow),
    ("AllowQos", Kind::Allow),
    ("AllocNodes", Kind::Allow),
    ("DenyAccounts", Kind::Deny { unless: "AllowAccounts" }),
    ("DenyQos", Kind::Deny { unless: "AllowQos" }),
    ("RootOnly", Kind::Flag),
    ("ReqResv", Kind::Flag),
    ("DisableRootJobs", Kind::Flag),
];

/// A partition's limits on who may run: the items of each key that limits anything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AccessLimits(BTreeMap<&'static str, BTreeSet<String>>);

impl AccessLimits {
    /// The limits that admit just those whom at least one of the site's partitions admits. `None` if one partition
    /// cannot say that, as when one of the site's asks for a group and another for an account.
    pub fn of_site(site: &SiteConf) -> Option<Self> {
        let all: Vec<_> = site.records("PartitionName").iter().map(Self::of_partition).collect();
        let adds_nobody = |limits: &Self| all.iter().any(|other| other != limits && other.admits_all_of(limits));
        let widest: Vec<_> = all.iter().filter(|limits| !adds_nobody(limits)).collect();
        let Some(&first) = widest.first() else { return Some(Self::default()) };

        let mut differing =
            KEYS.iter().filter(|(key, _)| widest.iter().any(|other| other.0.get(key) != first.0.get(key)));
        let Some(&(key, kind)) = differing.next() else { return Some(first.clone()) };
        if differing.next().is_some() {
            return None;
        }
        let lists = widest.iter().filter_map(|limits| limits.0.get(key)).cloned();
        let items = lists.reduce(|all, next| if kind == Kind::Allow { &all | &next } else { &all & &next })?;
        let mut merged = first.clone();
        merged.0.insert(key, items);
        merged.0.retain(|_, items| !items.is_empty());
        Some(merged)
    }

    fn of_partition(line: &Line) -> Self {
        let list = |key: &str| -> BTreeSet<String> {
            let items = match key {
                "AllocNodes" => line.hosts(key),
                _ => line.get(key).unwrap_or_default().split(',').map(|item| item.trim().to_owned()).collect(),
            };
            items.into_iter().filter(|item| !item.is_empty() && !item.eq_ignore_ascii_case("ALL")).collect()
        };
        let is_yes = |item: &String| ["yes", "true", "up", "1"].contains(&item.to_lowercase().as_str());
        let limit = |(key, kind): (&'static str, Kind)| {
            let items = match kind {
                Kind::Deny { unless } if !list(unless).is_empty() => return None,
                Kind::Allow | Kind::Deny { .. } => list(key),
                Kind::Flag => list(key).iter().filter(|item| is_yes(item)).map(|_| "YES".to_owned()).collect(),
            };
            (!items.is_empty()).then_some((key, items))
        };
        Self(KEYS.into_iter().filter_map(limit).collect())
    }

    fn admits_all_of(&self, other: &Self) -> bool {
        KEYS.iter().all(|(key, kind)| match (self.0.get(key), other.0.get(key)) {
            (None, _) => true,
            (Some(_), None) => false,
            (Some(own), Some(others)) if *kind == Kind::Allow => own.is_superset(others),
            (Some(own), Some(others)) => own.is_subset(others),
        })
    }

    /// Adds the limits to the line of one of oneburst's partitions, but for the keys that the cluster file sets for it.
    pub fn added_to(&self, mut line: ConfLine, partition: &str, config: &Config) -> ConfLine {
        for (key, items) in &self.0 {
            let is_set = |key: &str| is_set_in_file(key, partition, config);
            if !is_set(key) && !is_set(&key.replace("Deny", "Allow")) {
                line = line.with(key, items.iter().map(String::as_str).collect::<Vec<_>>().join(","));
            }
        }
        line
    }
}

pub(super) fn is_set_in_file(key: &str, partition: &str, config: &Config) -> bool {
    let applies = |name: &str| name.eq_ignore_ascii_case(partition) || name.eq_ignore_ascii_case("default");
    config.partitions.iter().any(|(name, table)| applies(name) && table.settings.get(key).is_some())
}

/// Stands where the site's limits cannot be taken over, until the cluster file says who may run in each partition.
pub fn obstacle(config: &Config, site: &SiteConf) -> Option<Finding> {
    if AccessLimits::of_site(site).is_some() {
        return None;
    }
    let tables = config.partitions.keys().map(String::as_str).filter(|name| !name.eq_ignore_ascii_case("default"));
    let mut partitions = config.pools.keys().map(|pool| pool.as_str()).chain(tables);
    let open = partitions.find(|name| !KEYS.iter().any(|(key, _)| is_set_in_file(key, name, config)))?;
    let problem = format!(
        "each of the site's partitions limits who may run, in ways that one partition cannot combine, so partition \
         {open} would let in people whom they all keep out"
    );
    let advice = "Say who may use the VMs, with AllowGroups, AllowAccounts or AllowQos in this table. \
                  `AllowGroups = \"ALL\"` lets everybody.";
    Some(Finding::obstacle("access", problem).advising(advice).with_setting("[partitions.DEFAULT]"))
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::*;
    use crate::slurmctld::attached::site_conf::tests::read;

    /// The keys that the partition `cloud` gets beside site partitions with these keys, or `obstacle`.
    fn outcome(partitions: &[&str], tables: &str) -> String {
        let line = |(number, keys)| format!("PartitionName=p{number} {keys}\n");
        let text: String = partitions.iter().enumerate().map(line).collect();
        let site = read(&[("slurm.conf", &text)]).1.unwrap();
        let config = ClusterFile::parse(&format!("[pools.cloud]\n{tables}")).unwrap().config;
        match obstacle(&config, &site) {
            Some(_) => "obstacle".to_owned(),
            None => AccessLimits::of_site(&site)
                .unwrap_or_default()
                .added_to(ConfLine::default(), "cloud", &config)
                .to_string(),
        }
    }

    #[test]
    fn a_pool_admits_those_whom_some_partition_of_the_site_admits_and_no_others() {
        for (partitions, expected) in [
            (&[][..], ""),
            (&["AllowGroups=a", "AllowGroups=ALL"], ""),
            (&["allowgroups=a rootonly=no", "AllowGroups=b,a"], "AllowGroups=a,b"),
            (
                &["AllowGroups=a DenyQos=x", "AllowGroups=b DenyQos=x", "AllowGroups=a DenyQos=x ReqResv=YES"],
                "AllowGroups=a,b DenyQos=x",
            ),
            (&["DenyAccounts=x,y", "DenyAccounts=y,z"], "DenyAccounts=y"),
            (&["DenyAccounts=x", "DenyAccounts=z"], ""),
            (&["AllowAccounts=x DenyAccounts=y RootOnly=yes"], "AllowAccounts=x RootOnly=YES"),
            (&["AllocNodes=l[1-2]", "AllocNodes=l3"], "AllocNodes=l1,l2,l3"),
            (&["AllowGroups=a", "AllowAccounts=x"], "obstacle"),
            (&["AllowGroups=a AllowQos=x", "AllowGroups=b AllowQos=y"], "obstacle"),
        ] {
            assert_eq!(outcome(partitions, ""), expected, "{partitions:?}");
        }
    }

    #[test]
    fn the_cluster_file_has_the_last_word_on_a_key_and_clears_the_obstacle() {
        assert_eq!(outcome(&["AllowGroups=a AllowQos=x"], "[partitions.cloud]\nAllowGroups = 'b'"), "AllowQos=x");
        let mixed = ["AllowGroups=a", "AllowAccounts=x"];
        assert_eq!(outcome(&mixed, "[partitions.DEFAULT]\nAllowGroups = 'ALL'"), "");
        assert_eq!(outcome(&mixed, "[partitions.cloud]\nAllowGroups = 'a'\n[partitions.long]"), "obstacle");
    }
}
