//! Controllers with several NICs, and with addresses that OpenNebula does not know.

use oneburst_tests::{Lab, wait_for_words};

use crate::fixed;

/// The controller's first NIC leads nowhere, though its address is on the workers' subnet. Its second is the cluster's,
/// and the context has no address for it, as with DHCP.
#[test]
fn workers_find_the_one_of_the_controllers_nics_that_they_can_reach() {
    let lab = Lab::on_oneflow(&fixed(0), &[]);
    let reachable = lab.run(&["attribute", "controller", "ONEBURST_ADDRESSES"]);
    lab.root(
        "ip link add public address 02:00:00:00:00:99 up type veth
         ip address add 10.77.0.200/32 dev public
         cd /var/lib/one-context
         sed -i 's/^ETH0_/ETH1_/; /^ETH1_IP=/d' context.sh
         printf '%s\n' ETH0_MAC=02:00:00:00:00:99 ETH0_IP=10.77.0.200 ETH1_METHOD=dhcp >>context.sh",
    );
    lab.signal("controller", "TERM", "oneburst controller");
    let published = || lab.run(&["attribute", "controller", "ONEBURST_ADDRESSES"]);
    wait_for_words(&format!("10.77.0.200 {reachable}"), published);

    lab.run(&["scale", "worker", "2"]);
    let nodes = lab.wait_for_idle(2);
    assert_eq!(lab.user("srun -N2 getent hosts slurm-one-controller | cut -d' ' -f1 | uniq"), reachable);
    assert_eq!(lab.user("srun -N2 hostname | sort"), nodes.join("\n"));
    wait_for_words("No check failed.", || lab.root("oneburst doctor || true"));
}
