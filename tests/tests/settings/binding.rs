//! The four levels of CPU binding, told apart by the CPUs that tasks really get.
//!
//! A VM here has one socket of two cores. The levels alternate between the two, so each result can only be that
//! level's doing.

use oneburst_tests::Lab;

const BY_CORE: &str = "0 1";
const BY_SOCKET: &str = "0-1 0-1";

const CLUSTER: &str = r#"
[pools.plain]
min = 1

[pools.bound]
max = 1
idle_timeout = "1s"
cpu_bind = "socket"

[slurm]
TaskPluginParam = "Sockets"

[partitions.plain_by_core]
pools = ["plain"]
CpuBind = "core"

[partitions.bound_by_core]
pools = ["bound"]
CpuBind = "core"
"#;

/// The CPUs that each of two tasks may run on.
fn affinities(lab: &Lab, options: &str) -> String {
    lab.user(&format!("srun -n2 {options} grep Cpus_allowed_list /proc/self/status | cut -f2 | sort | xargs"))
}

#[test]
fn each_level_of_binding_beats_the_next() {
    let lab = Lab::up(CLUSTER);
    assert_eq!(affinities(&lab, "-p plain"), BY_SOCKET, "TaskPluginParam");
    assert_eq!(affinities(&lab, "-p plain_by_core"), BY_CORE, "the partition over TaskPluginParam");

    // The job waits for a VM, and so is the very first on its node.
    lab.wait_for_idle(1);
    assert_eq!(affinities(&lab, "-p bound_by_core"), BY_SOCKET, "the node over the partition");
    assert_eq!(affinities(&lab, "-p bound_by_core --cpu-bind=cores"), BY_CORE, "srun over the node");
}

#[test]
fn a_worker_reports_its_topology_and_keeps_its_binding_through_a_reconfigure() {
    let lab = Lab::up("[pools.worker]\nmin = 1\ncpu_bind = \"socket\"\n[pools.plain]\nmin = 1\n");
    let probe =
        lab.on(lab.workers().into_iter().find(|vm| vm.role == "worker").unwrap().id, "oneburst-worker probe --json");
    let probe: serde_json::Value = serde_json::from_str(&probe).unwrap();
    assert_eq!(["sockets", "cores_per_socket", "threads_per_core"].map(|key| probe[key].as_u64().unwrap()), [1, 2, 1]);
    assert_eq!(probe["numa_nodes"][0]["cpus"][0], 0);

    lab.root("scontrol reconfigure");
    assert_eq!(affinities(&lab, "-p plain"), BY_CORE, "with no level set");
    assert_eq!(affinities(&lab, "-p worker"), BY_SOCKET);
}
