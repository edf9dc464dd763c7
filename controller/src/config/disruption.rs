//! Changes that are sound in themselves, and would now cost a job or a reservation.

use std::collections::BTreeSet;

use oneburst_cluster::Config;
use oneburst_model::PoolName;
use oneburst_slurm::validate::InUse;
use oneburst_slurm::{Node, Reservation, Slurm};

use super::removal::Removal;
use super::slurm_files::SlurmFiles;

/// The steps of a running job were started under these, and are lost track of under others.
const BOUND_TO_JOBS: [&str; 6] =
    ["ProctrackType", "JobAcctGatherType", "JobContainerType", "NamespaceType", "SlurmdSpoolDir", "SwitchType"];

/// What a change takes away.
#[derive(Debug, Default, PartialEq)]
pub struct Losses {
    partitions: Vec<String>,
    /// Pools whose `max` is lower, or gone.
    pools: Vec<(PoolName, Option<u32>)>,
    keys: Vec<&'static str>,
    removal: Option<Removal>,
}

impl Losses {
    pub fn between(old: (&Config, &SlurmFiles), new: (&Config, &SlurmFiles), pools: &BTreeSet<PoolName>) -> Self {
        let max = |config: &Config, pool: &PoolName| config.pool(pool.as_str())?.max;
        let is_lower = |pool: &&PoolName| match (max(old.0, pool), max(new.0, pool)) {
            (Some(old), Some(new)) => new < old,
            (old, new) => old != new,
        };
        let kept = new.1.values_of("PartitionName");
        Self {
            partitions: old.1.values_of("PartitionName").into_iter().filter(|name| !kept.contains(name)).collect(),
            pools: pools.iter().filter(is_lower).map(|pool| (pool.clone(), max(new.0, pool))).collect(),
            keys: BOUND_TO_JOBS.into_iter().filter(|key| old.1.values_of(key) != new.1.values_of(key)).collect(),
            removal: Removal::between(old, new.0),
        }
    }

    /// Slurm is asked only if something is taken away, so that a change can mend a Slurm that is down.
    pub async fn refusals(&self, slurm: &Slurm) -> Vec<String> {
        if *self == Self::default() {
            return Vec::new();
        }
        let stranding = async {
            match &self.removal {
                Some(removal) => removal.refusal(slurm).await,
                None => Ok(None),
            }
        };
        match tokio::try_join!(slurm.in_use(), slurm.reservations(), slurm.nodes(), stranding) {
            Ok((in_use, reservations, nodes, stranding)) => {
                self.given(&in_use, &reservations, &nodes).into_iter().chain(stranding).collect()
            }
            Err(error) => vec![format!("cannot tell whether jobs or reservations need what this takes away: {error}")],
        }
    }

    fn given(&self, in_use: &InUse, reservations: &[Reservation], nodes: &[Node]) -> Vec<String> {
        let mut refusals = Vec::new();
        for key in self.keys.iter().filter(|_| in_use.started_jobs > 0) {
            refusals.push(format!("{key} cannot change under running jobs: apply it when none runs"));
        }
        for name in &self.partitions {
            if in_use.partitions.contains(name) {
                refusals.push(format!("removing partition {name} would end its jobs: give it State = \"DRAIN\" first"));
            }
            for Reservation { name: holder, .. } in reservations.iter().filter(|other| other.partition == *name) {
                refusals.push(format!("removing partition {name} would purge reservation {holder}: delete that first"));
            }
        }
        for (pool, max) in &self.pools {
            let is_member = |node: &&Node| node.features.iter().any(|feature| feature == pool.as_str());
            let members = nodes.iter().filter(is_member).map(|node| node.name.as_str()).collect();
            refusals.extend(shortfall(pool, *max, reservations, &members));
        }
        refusals
    }
}

/// The first reservation that a pool of this `max` could not keep.
fn shortfall(pool: &PoolName, max: Option<u32>, all: &[Reservation], members: &BTreeSet<&str>) -> Option<String> {
    let spare = |node: &str| pool.placeholder_number(node);
    let named = || all.iter().filter(|other| !other.is_blanket());
    let needs_vms = |other: &&Reservation| !other.has("MAINT");
    let change = max.map_or("cannot be removed".to_owned(), |max| format!("cannot be {max}"));
    named().find_map(|reservation| {
        let at_once =
            named().filter(needs_vms).filter(|other| other.start <= reservation.start && other.meets(reservation));
        let held: BTreeSet<_> = at_once
            .flat_map(|other| &other.nodes)
            .filter(|node| spare(node).is_some() || members.contains(node.as_str()))
            .collect();
        let need = match reservation.nodes.iter().find(|node| spare(node) > max) {
            Some(placeholder) => format!("holds {placeholder}, and would be purged"),
            None if max.is_some_and(|max| held.len() > max as usize) => {
                format!("needs {} of its nodes, with any that overlap it", held.len())
            }
            None => return None,
        };
        Some(format!("pools.{pool}.max {change}: reservation {} {need}; delete or shrink that first", reservation.name))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn booking(start: u64, nodes: &[&str]) -> Reservation {
        let nodes = nodes.iter().map(|node| node.to_string()).collect();
        Reservation { name: format!("at{start}"), start, end: start + 10, nodes, ..Reservation::default() }
    }

    fn fits(max: Option<u32>, all: &[Reservation]) -> bool {
        shortfall(&"w".parse().unwrap(), max, all, &["a", "b", "c"].into()).is_none()
    }

    #[test]
    fn a_placeholder_that_is_booked_stays() {
        let all = [booking(0, &["w-spare-3", "gpu-spare-9"])];
        assert_eq!([Some(3), Some(2), None].map(|max| fits(max, &all)), [true, false, false]);
    }

    #[test]
    fn reservations_count_together_only_while_they_overlap() {
        let first = booking(0, &["a", "b"]);
        assert!(!fits(Some(1), std::slice::from_ref(&first)));
        assert!(!fits(Some(2), &[first.clone(), booking(5, &["w-spare-1"])]));
        assert!(fits(Some(2), &[first, booking(50, &["w-spare-1"])]));
    }

    #[test]
    fn maintenance_of_every_node_holds_no_pool_at_its_size() {
        let flags = ["MAINT", "ALL_NODES"].map(str::to_owned).into();
        assert!(fits(Some(1), &[Reservation { flags, ..booking(0, &["a", "b", "w-spare-4"]) }]));
    }
}
