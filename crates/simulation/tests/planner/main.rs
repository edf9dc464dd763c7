//! The planner, run against the simulation.

mod clouds;
mod cost;
mod invariants;
mod placement;
mod rules;
mod scenarios;
mod site;
mod structure;

use oneburst_cluster::ClusterFile;
use oneburst_planner::Plan;
use oneburst_simulation::World;

fn world(cluster_file: &str) -> World {
    World::new(ClusterFile::parse(cluster_file).unwrap().config)
}

/// One turn, with every invariant checked.
fn turn(world: &mut World) -> Plan {
    let plan = world.turn_watched(|world, snapshot, step| invariants::check_step(world, snapshot, &step.action));
    invariants::check_world(world);
    plan
}
