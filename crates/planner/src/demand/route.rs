//! Chooses where a job should run: in which partition, and on which pools.

use std::collections::{BTreeSet, HashMap};

use oneburst_slurm::{Constraint, Partition, Request, Reservation};

use super::access::partition_refusal;
use super::accounting::within_limits;
use super::displacement::Displacement;
use super::eligible::blanket_in_the_way;
use super::fit::Fit;
use super::node_group::Pick;
use super::share::{Part, Variant};
use super::supply::Supply;
use super::wait::{Refusal, Wait};
use crate::memory::Memory;
use crate::view::{Phase, PoolView, SubpoolView, View};

pub(super) struct Router<'a> {
    view: &'a View<'a>,
    partitions: HashMap<&'a str, PartitionPools<'a>>,
    classes: HashMap<&'a str, usize>,
    /// Every pool at its `max` and with no job: what a job could ever get.
    at_max: Supply<'a>,
    /// The same if each pool could choose the clouds of all its VMs again. `None` if no pool has several.
    renewed: Option<Supply<'a>>,
}

/// The pools of one partition.
struct PartitionPools<'a> {
    partition: &'a Partition,
    pools: Vec<usize>,
    without_gpus: Vec<usize>,
    /// The pools without GPUs that can get VMs.
    sound_without_gpus: Vec<usize>,
    /// The classes of a site's own nodes.
    site: Vec<usize>,
    /// `pools` and `without_gpus`, each with those classes.
    with_the_site: [Vec<usize>; 2],
    /// A pool whose shape is not known yet, since its first VM is still to come.
    unknown: Option<usize>,
}

/// The nodes that a route may have, where a site has nodes of its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Among {
    Vms,
    SiteNodes,
    Both,
}

impl PartitionPools<'_> {
    fn among(&self, among: Among, spares_gpus: bool) -> &[usize] {
        match among {
            Among::SiteNodes => &self.site,
            Among::Both => &self.with_the_site[usize::from(spares_gpus)],
            Among::Vms if spares_gpus => &self.without_gpus,
            Among::Vms => &self.pools,
        }
    }
}

/// One way to run a job.
pub(super) type Route<'a, 'r> = Vec<(Part<'a>, &'r [usize])>;

impl<'a> Router<'a> {
    pub fn new(view: &'a View<'a>, memory: &Memory) -> Self {
        let gives = |subpool: &SubpoolView| subpool.on_offer(memory, view.now) > 0;
        let is_sound = |index: &usize| view.pools[*index].subpools.iter().any(gives);
        let reach = |partition: &'a Partition| {
            let pools: Vec<_> = (0..view.pools.len()).filter(|index| view.pools[*index].is_in(partition)).collect();
            let has_no_gpus = |index: &usize| {
                view.pools[*index].shapes().map(|it| it.shape.gpus.is_empty()).reduce(|all, it| all && it) == Some(true)
            };
            let without_gpus: Vec<_> = pools.iter().copied().filter(has_no_gpus).collect();
            let is_unknown =
                |index: &usize| view.pools[*index].shapes().next().is_none() && view.pools[*index].is_scaling();
            let classes = view.site.classes.iter().zip(view.pools.len()..);
            let site: Vec<_> =
                classes.filter(|(it, _)| it.partitions.contains(&&*partition.name)).map(|it| it.1).collect();
            let reach = PartitionPools {
                partition,
                with_the_site: [&pools, &without_gpus].map(|pools| [site.as_slice(), pools].concat()),
                site,
                unknown: pools
                    .iter()
                    .copied()
                    .filter(is_unknown)
                    .find(|it| is_sound(it) && view.pools[*it].needs_shape()),
                sound_without_gpus: without_gpus.iter().copied().filter(is_sound).collect(),
                without_gpus,
                pools,
            };
            (partition.name.as_str(), reach)
        };
        let classes = view.site.classes.iter().zip(view.pools.len()..);
        Self {
            view,
            partitions: view.queue.partitions.iter().map(reach).collect(),
            classes: classes
                .flat_map(|(it, index)| it.nodes.iter().map(move |node| (node.name.as_str(), index)))
                .collect(),
            at_max: Supply::emptied(view, room_at_max),
            renewed: view.pools.iter().any(|pool| pool.subpools.len() > 1).then(|| Supply::renewed(view)),
        }
    }

    /// The ways to run a request, in the order to try them, or why there is none.
    pub fn routes<'r>(&'r self, request: &'a Request, among: Among) -> Result<Vec<Route<'a, 'r>>, Wait> {
        let (mut preferred, mut routes, mut refusal) = (Vec::new(), Vec::new(), Wait::Impossible);
        let named_classes: Vec<_> = request.required_nodes.iter().filter_map(|name| self.class_of(name)).collect();
        let is_open = |reach: &&PartitionPools| {
            named_classes.iter().all(|class| reach.site.contains(class))
                && !(self.view.site.is_attached && reach.among(among, false).is_empty())
        };
        for (reach, fit) in self.ways(request, is_open) {
            let fit = match fit {
                Ok(fit) => fit,
                Err(wait) => {
                    refusal = wait;
                    continue;
                }
            };
            let needs_a_switch = fit.needs_a_switch(&self.view.queue.scheduling);
            if needs_a_switch && (among == Among::Vms || reach.site.is_empty()) {
                refusal = Wait::Refused(Refusal::Switches);
                continue;
            }
            let among = if needs_a_switch { Among::SiteNodes } else { among };
            preferred.extend(variants(fit, &request.preference).map(|it| self.route(it, reach.among(among, false))));
            for variant in variants(fit, &request.constraint) {
                // A job with no use for GPUs takes them only if no other pool can serve it.
                let has_choice =
                    among != Among::SiteNodes && !request.gpus.any() && reach.without_gpus.len() < reach.pools.len();
                let spares_gpus = has_choice && self.can_do_without_gpus(reach, variant);
                routes.push((!spares_gpus, self.route(variant, reach.among(among, spares_gpus))));
            }
        }
        if routes.iter().any(|(takes_gpus, _)| !takes_gpus) {
            routes.retain(|(takes_gpus, _)| !takes_gpus);
        }
        preferred.extend(routes.into_iter().map(|(_, route)| route));
        if preferred.is_empty() { Err(refusal) } else { Ok(preferred) }
    }

    /// Each partition of the request that `is_open` picks, under each QOS that it names, or why Slurm would refuse that.
    fn ways(
        &self,
        request: &'a Request,
        is_open: impl Fn(&&PartitionPools) -> bool,
    ) -> impl Iterator<Item = (&PartitionPools<'a>, Result<Fit<'a>, Wait>)> {
        self.partitions_of(request).filter(is_open).flat_map(move |reach| {
            request.owner.qos.split(',').map(move |qos| (reach, self.admit(request, reach.partition, qos)))
        })
    }

    fn admit(&self, request: &'a Request, partition: &'a Partition, qos: &'a str) -> Result<Fit<'a>, Wait> {
        let queue = self.view.queue;
        let fit = Fit::new(request, partition, &queue.scheduling).under(qos, queue);
        let covers = |it: &Reservation| it.has("PART_NODES") && it.partition == partition.name;
        if let Some(wait) = blanket_in_the_way(self.view, request, covers) {
            Err(wait)
        } else if let Some(problem) = partition_refusal(queue, fit) {
            Err(Wait::Refused(Refusal::Partition(partition.name.as_str().into(), problem)))
        } else {
            within_limits(queue, fit).map_err(Wait::Refused)
        }
    }

    fn route<'r>(&self, variant: Variant<'a>, pools: &'r [usize]) -> Route<'a, 'r> {
        Part::of(variant, self.view.wall).into_iter().map(|part| (part, pools)).collect()
    }

    /// A pool whose shape is still to be learned gets the benefit of the doubt.
    fn can_do_without_gpus(&self, reach: &PartitionPools, variant: Variant<'a>) -> bool {
        reach.unknown.is_some() || self.at_max.find(&self.route(variant, &reach.sound_without_gpus)).is_some()
    }

    /// Whether the pools could run the request, but only with VMs that have GPUs.
    pub fn needs_gpu_vms(&self, request: &'a Request) -> bool {
        let admitted = self.ways(request, |_| true).filter_map(|(reach, fit)| Some((reach, fit.ok()?)));
        let choices: Vec<_> =
            admitted.flat_map(|(reach, fit)| variants(fit, &request.constraint).map(move |it| (reach, it))).collect();
        let takes_gpus = |&(reach, variant): &(&PartitionPools, Variant<'a>)| {
            reach.without_gpus.len() < reach.pools.len()
                && self.at_max.find(&self.route(variant, &reach.pools)).is_some()
        };
        !choices.iter().any(|(reach, variant)| self.can_do_without_gpus(reach, *variant))
            && choices.iter().any(takes_gpus)
    }

    /// The class of a node of the site's.
    pub fn class_of(&self, node: &str) -> Option<usize> {
        self.classes.get(node).copied()
    }

    /// The pools of the request's partitions.
    pub fn pools_of(&self, request: &'a Request) -> BTreeSet<usize> {
        self.partitions_of(request).flat_map(|it| &it.pools).copied().collect()
    }

    /// Whether the site's own nodes could run the request if they had no other job.
    pub fn site_could_run(&self, request: &'a Request) -> bool {
        let names_a_vm = request.required_nodes.iter().any(|name| self.class_of(name).is_none());
        !names_a_vm && self.routes(request, Among::SiteNodes).is_ok_and(|routes| self.at_best(&routes).is_some())
    }

    fn partitions_of(&self, request: &'a Request) -> impl Iterator<Item = &PartitionPools<'a>> {
        request.partitions.iter().filter_map(|name| self.partitions.get(name.as_str()))
    }

    /// The pools of a job's partitions that have the features and the kind of GPU that it asks for, the lightest first.
    pub fn pools_open_to(&self, request: &'a Request) -> Vec<usize> {
        let weight_if_open = |index: &usize| {
            let pool = &self.view.pools[*index];
            pool.subpools.iter().find_map(|subpool| {
                let (shape, features) = (&subpool.learned?.shape, subpool.name.features(&pool.settings.features));
                let has_gpus = !request.gpus.any() || shape.gpu_count(request.gpus.kind.as_ref()) > 0;
                (has_gpus && request.constraint.as_ref()?.allows(&features)).then(|| (shape.weight(), *index))
            })
        };
        let open: BTreeSet<_> =
            self.partitions_of(request).flat_map(|it| &it.pools).filter_map(weight_if_open).collect();
        open.into_iter().map(|(_, index)| index).collect()
    }

    /// The nodes that a job would get if it had the cluster to itself.
    pub fn at_best(&self, routes: &[Route]) -> Option<Vec<Pick>> {
        routes.iter().find_map(|route| self.at_max.find(route))
    }

    /// The VMs that are in the way of a job which fits no pool as those are.
    pub fn displacement(&self, routes: &[Route]) -> Option<Displacement> {
        let renewed = self.renewed.as_ref()?;
        routes.iter().find_map(|route| Displacement::of(self.view, &renewed.find(route)?))
    }

    /// Why a request that fits no known pool waits.
    pub fn hopeless(&self, request: &'a Request) -> Wait {
        let pools = self.partitions_of(request).flat_map(|it| &it.pools);
        let is_unknown = |index: &&usize| {
            let pool = &self.view.pools[**index];
            pool.subpools
                .iter()
                .any(|it| pool.needs_shape_in(it) && (it.learned.is_none() || it.changed_after.is_some()))
        };
        pools.into_iter().find(is_unknown).map_or(Wait::Impossible, |pool| Wait::Learning(*pool))
    }
}

/// How many new VMs a pool can come to have. VMs that are on their way out make room, and those that an administrator
/// keeps do not.
pub(super) fn room_at_max(pool: &PoolView) -> u32 {
    use Phase::{Draining, Leaving, NotResponding, Off, Parked, Parking, SlurmDrained};
    let replaceable = pool.count(&[Draining, SlurmDrained, NotResponding, Leaving, Off, Parking, Parked]);
    pool.settings.max.map_or(replaceable, |max| max.saturating_sub(pool.live() - replaceable))
}

/// Each choice that a constraint and the request's node counts leave. There is none without a constraint.
fn variants<'a>(fit: Fit<'a>, constraint: &'a Option<Constraint>) -> impl Iterator<Item = Variant<'a>> {
    fn each_or_none<T>(choices: &[T]) -> impl Iterator<Item = Option<&T>> {
        choices.iter().map(Some).chain(choices.is_empty().then_some(None))
    }
    constraint.iter().flat_map(move |constraint| {
        each_or_none(constraint.matching()).flat_map(move |alternative| {
            let variant = move |nodes: Option<&u32>| Variant { fit, constraint, alternative, nodes: nodes.copied() };
            each_or_none(&fit.request.node_counts).map(variant)
        })
    })
}
