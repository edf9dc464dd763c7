//! A simulated world whose loop turns every second, and whose every step is held to the invariants.

use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use oneburst_cluster::{ClusterFile, Config, ProviderKind};
use oneburst_model::{Time, VmId};
use oneburst_planner::{Plan, Step};
use oneburst_simulation::cloud::{Direct, Fault, Provider, SERVICE, Timing};
use oneburst_simulation::slurm::{self, Host};
use oneburst_simulation::{Hardware, World};
use oneburst_slurm::{Node, Partition};

use crate::invariants;
use crate::oneflow::OneFlow;

/// A Friday, at 08:00 UTC.
pub const START: Time = Time(1_800_000_000_000);
const TIMING: Timing =
    Timing { step: Duration::from_secs(1), boot: Duration::from_secs(4), wake: Duration::from_secs(1) };

pub struct Cluster {
    world: World,
    pub last_job: u32,
    /// The controller is to die after that many steps of its next plan that has any, and lose its state file or not.
    pub death: Option<(usize, bool)>,
}

pub fn config(cluster_file: &str) -> Config {
    ClusterFile::parse(cluster_file).unwrap().config
}

impl Cluster {
    pub fn new(cluster_file: &str) -> Self {
        Self::of(config(cluster_file))
    }

    pub fn of(config: Config) -> Self {
        let hardware = Hardware::new(&config, 4).unwrap();
        let provider: Box<dyn Provider> = match config.provider() {
            ProviderKind::OneFlow => Box::new(OneFlow::new(&config)),
            ProviderKind::Direct => Box::new(Direct::new(&config)),
        };
        Self { world: World::new(config, hardware, provider, TIMING, START), last_job: 0, death: None }
    }

    /// One that exports `/home`, and whose first VMs have come up.
    pub fn settled(cluster_file: &str) -> Self {
        let mut cluster = Self::new(cluster_file);
        cluster.snapshot.exports_home = true;
        cluster.run(40);
        cluster
    }

    /// Makes Slurm a site's own, which has two nodes in the partition `batch`.
    pub fn attach(&mut self) {
        self.config.attach = Some(Default::default());
        self.snapshot.slurmctld = None;
        for partition in &mut self.world.slurm.partitions {
            let pools = self.world.config.pools.keys().filter(|pool| partition.node_sets.contains(&pool.node_set()));
            let sets: Vec<_> = pools.map(|pool| pool.vm_set()).collect();
            partition.node_sets.extend(sets);
        }
        let batch = Partition { name: "batch".into(), up: true, nodes: "site[1-2]".into(), ..Partition::default() };
        self.slurm.partitions.push(Partition { node_sets: vec!["site".into()], ..batch });
        for name in ["site1", "site2"] {
            let host = self.host(name, "");
            self.slurm.add_host(Host { is_the_sites: true, node_set: "site".into(), ..host });
        }
    }

    /// A node that is like those of the first pool, and has no VM behind it.
    pub fn host(&self, name: &str, extra: &str) -> Host {
        let shape = self.hardware.shape_of(self.config.pools.keys().next().unwrap()).clone();
        Host::new(slurm::node(name, extra.into(), shape, 0), String::new(), self.now)
    }

    pub fn oneflow(&mut self) -> &mut OneFlow {
        provider_mut(self).expect("the cluster runs under OneFlow")
    }

    pub fn turn(&mut self) -> Plan {
        self.turn_after(1, |_, _| ())
    }

    /// Lets that time pass, and turns the loop once. The plan that it returns has the steps that were carried out in
    /// all that time, each of which `watch` has seen just before.
    pub fn turn_after(&mut self, seconds: u64, mut watch: impl FnMut(&World, &Step)) -> Plan {
        let world = &mut self.world;
        let mut taken = Vec::new();
        let mut observe = |world: &World, step: &Step| {
            invariants::check_step(world, step);
            watch(world, step);
            taken.push(step.clone());
        };
        world.advance_to(world.now + Duration::from_secs(seconds), &mut observe);
        let mut plan = world.plan();
        // Slurm does not wait for the controller: jobs start between its reading and its steps.
        if !world.cloud.has(Fault::SlurmDown) {
            world.slurm.schedule(world.now, |_, _| ());
        }
        let death = self.death.take_if(|_| !plan.steps.is_empty());
        plan.steps.truncate(death.map_or(usize::MAX, |(after, _)| after));
        world.apply(&plan.steps, &mut observe);
        if let Some((_, loses_state)) = death {
            world.restart_controller(loses_state);
        }
        invariants::check_world(world);
        Plan { steps: taken, ..plan }
    }

    /// Every step of that many turns, in words.
    pub fn run(&mut self, seconds: u32) -> Vec<String> {
        (0..seconds).flat_map(|_| self.turn().steps).map(|step| step.what).collect()
    }

    /// The problems of one more turn, a line each.
    pub fn problems(&mut self) -> String {
        self.turn().problems.into_iter().map(|problem| problem.text + "\n").collect()
    }

    pub fn vms(&self, pool: &str) -> u32 {
        self.cloud.live(&pool.parse().unwrap())
    }
}

impl Deref for Cluster {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

/// The world's provider, if it is of that kind.
pub fn provider<P: Provider>(world: &World) -> Option<&P> {
    (&*world.provider as &dyn Any).downcast_ref()
}

pub fn provider_mut<P: Provider>(world: &mut World) -> Option<&mut P> {
    (&mut *world.provider as &mut dyn Any).downcast_mut()
}

/// The VM behind a node of the simulated cluster.
pub fn own_vm(node: &Node) -> Option<VmId> {
    node.tag().filter(|tag| tag.service == SERVICE).map(|tag| tag.vm)
}

pub fn host_of(world: &World, vm: VmId) -> Option<&Host> {
    world.slurm.hosts.values().find(|host| host.machine.is_some_and(|(own, _)| own == vm))
}
