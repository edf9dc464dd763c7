//! A provider is all that the agent's loop knows of a cloud.

pub mod direct;
mod executor;
mod lifetime;
pub mod oneflow;
mod placement;

use std::collections::BTreeSet;
use std::rc::Rc;

use oneburst_cluster::Config;
use oneburst_model::cloud::Listing;
use oneburst_model::{CloudName, PoolName, Problem, VmId};
use oneburst_onegate::{Context, Value};
use oneburst_planner::Outcome;

pub use executor::Executor;
pub use lifetime::{CloudVm, Lifetime, Lifetimes};
pub use placement::placement;

/// What the cloud last said.
#[derive(Clone, Default)]
pub struct CloudReading {
    /// The last listing that it gave, however old.
    pub listing: Option<Listing>,
    /// Why the latest attempt to list it failed.
    pub error: Option<String>,
    /// What the provider has to report for itself.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// Adds `to - from` VMs to a pool, provided that it still has `from`.
    Grow {
        pool: PoolName,
        cloud: Option<CloudName>,
        from: u32,
        to: u32,
    },
    MarkReady(VmId),
    Terminate {
        vm: VmId,
        hard: bool,
    },
    PowerOff(VmId),
    PowerOn(VmId),
    /// Tells a worker to stay out of the cluster.
    Park(VmId),
    Suspend(VmId),
    /// Lets a parked worker join again, and resumes its VM if that is off.
    Wake(VmId),
    /// Terminates a VM that is in no role, by the cloud's own id for it.
    Discard {
        cloud: CloudName,
        id: u32,
    },
    /// Makes a VM's context and attributes what the controller would write now.
    UpdateRecord(VmId),
}

/// The keys and values from which workers learn how to join.
pub type Attributes = Vec<(&'static str, Value)>;

/// Only the methods that return futures may wait for the cloud, so that a slow cloud never holds up the loop.
pub trait Provider: 'static {
    /// What is read, as messages name it.
    const SOURCE: &str;

    /// Keeps the reading current and the attributes published. It never returns.
    fn run(&self) -> impl Future<Output = ()>;

    /// Takes the configuration that is in force, and the controller's context, whenever either has changed.
    fn configure(&self, config: &Config, context: &Context);

    fn latest(&self) -> CloudReading;

    /// Whether the reading has changed since [`Self::latest`] was last called, or one that was hurried has come.
    fn has_news(&self) -> bool;

    /// Names the VMs whose own records are worth reading often.
    fn inspect(&self, vms: &BTreeSet<VmId>);

    /// Asks for the next reading as soon as the cloud can bear it.
    fn hurry(&self);

    /// Reads every VM now, apart from [`Self::run`]. It is costly.
    fn read_everything(&self) -> impl Future<Output = anyhow::Result<Listing>>;

    /// The controller's own VM, as oned has it. With OneFlow this is costly.
    fn own_record(&self) -> impl Future<Output = anyhow::Result<serde_json::Value>>;

    /// The account in the cloud that the controller runs in, if it has one and is logged in. Tokens are replaced and
    /// revoked, so it is to be asked for anew before each few calls.
    fn home_login(&self) -> Option<Rc<direct::Login>> {
        None
    }

    /// Only a controller that talks to oned can have one.
    fn standby(&self) -> direct::StandbyView {
        Default::default()
    }

    /// When the clouds made and ended these VMs. OneGate tells nothing of a VM that has left its service.
    fn lifetimes(&self, vms: &BTreeSet<CloudVm>) -> impl Future<Output = Lifetimes> {
        std::future::ready(vms.iter().map(|vm| (vm.clone(), None)).collect::<Lifetimes>())
    }

    /// Sends a request once.
    fn send(&self, request: &Request) -> impl Future<Output = Outcome>;

    /// Sets what `oneburst upgrade` and `stop` are told. They work only where the controller talks to oned.
    fn answer(&self, _: &oneburst_model::persistent_state::Answer) {}

    /// Sets what workers are told.
    fn publish(&self, attributes: Attributes);

    /// Sets the problem that the cloud's own tools show for the controller. `None` clears it.
    fn publish_problem(&self, problem: Option<&str>);

    /// Whether workers can read the attributes yet, or why the cloud has refused them.
    fn publication(&self) -> Publication;
}

#[derive(Clone, Default)]
pub struct Publication {
    pub is_readable: bool,
    pub refusal: Option<String>,
}
