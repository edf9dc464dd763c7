//! A pool in one of its clouds. With a provider that does not tell clouds apart, each pool has just one subpool.

use std::sync::LazyLock;

use oneburst_cluster::Pool;
use oneburst_model::cloud::{Allowance, Listing, Offer};
use oneburst_model::{Moment, PoolName, Subpool, VmId};

use crate::action::LearnedShape;
use crate::memory::Memory;
use crate::snapshot::{Shapes, Snapshot};

pub(crate) struct SubpoolView<'a> {
    pub name: Subpool,
    /// The name under which the shape is learned. Subpools whose VMs are alike share one.
    pub shape_name: Subpool,
    pub learned: Option<&'a LearnedShape>,
    /// VMs up to this one were made from earlier settings.
    pub changed_after: Option<VmId>,
    /// The same, for all the subpools that share the shape.
    pub shape_changed_after: Option<VmId>,
    /// Why its cloud cannot be read.
    pub error: Option<&'a str>,
    pub allowance: Option<&'a Allowance>,
}

impl<'a> SubpoolView<'a> {
    /// The pool's subpools, the preferred one first.
    pub fn all_of(pool: &PoolName, settings: &Pool, listing: &'a Listing, shapes: &'a Shapes) -> Vec<Self> {
        let names = settings.subpools(pool);
        let cloud = |name: &Subpool| listing.clouds.get(name.cloud.as_ref()?);
        let offer = |name: &Subpool| -> Option<&'a Offer> { cloud(name)?.offers.get(pool) };
        let view = |name: &Subpool| {
            let shape_name = settings.shape_of(name);
            let alike = names.iter().filter(|other| settings.shape_of(other) == shape_name);
            Self {
                name: name.clone(),
                learned: shapes.get(&shape_name),
                changed_after: offer(name).and_then(|offer| offer.changed_after),
                shape_changed_after: alike.filter_map(|other| offer(other)?.changed_after).max(),
                error: cloud(name).and_then(|cloud| cloud.error.as_deref()),
                allowance: offer(name).and_then(|offer| offer.allowance.as_ref()),
                shape_name,
            }
        };
        names.iter().map(view).collect()
    }

    pub fn close(&mut self, closure: Closure) {
        static NO_VMS: LazyLock<[Allowance; 2]> = LazyLock::new(|| {
            let no_vms =
                |closure: Closure| Allowance { vms: 0, cause: closure.cause().to_owned(), shared_with: Vec::new() };
            [Closure::Budget, Closure::Stop].map(no_vms)
        });
        self.allowance = Some(&NO_VMS[closure as usize]);
    }

    /// How many VMs may be asked of the cloud now, whatever the pool's `max`.
    pub fn on_offer(&self, memory: &Memory, now: Moment) -> u32 {
        if self.error.is_some() || memory.is_backing_off(&self.name, now) {
            return 0;
        }
        self.allowance.map_or(u32::MAX, |allowance| allowance.vms)
    }
}

/// Why a pool is to have no VMs for now.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Closure {
    Budget,
    Stop,
}

impl Closure {
    pub fn of(snapshot: &Snapshot) -> Option<Self> {
        if snapshot.is_stopping { Some(Self::Stop) } else { snapshot.over_budget.then_some(Self::Budget) }
    }

    pub fn cause(self) -> &'static str {
        match self {
            Self::Budget => "the cluster's budget for the month is spent",
            Self::Stop => "the cluster is being stopped",
        }
    }
}
