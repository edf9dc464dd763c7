//! Asks a guest itself whether it lives, when its cloud has lost sight of it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::join_all;
use oneburst_model::VmId;
use oneburst_slurm::Node;
use tokio::net::TcpStream;

/// Long enough for one lost packet to be sent again.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

/// Probes a guest at the address that its slurmd registered from. On a DHCP network the cloud does not know that.
#[derive(Default)]
pub struct GuestProbe {
    /// `None` until Slurm has been read.
    registered: RefCell<Option<BTreeMap<VmId, Vec<IpAddr>>>>,
}

impl GuestProbe {
    pub fn take_nodes(&self, nodes: &[Node]) {
        let mut registered = BTreeMap::<_, Vec<_>>::new();
        for node in nodes.iter().filter(|node| !node.is_abandoned()) {
            if let (Some(tag), Ok(address)) = (node.tag(), node.address.parse()) {
                registered.entry(tag.vm).or_default().push(address);
            }
        }
        self.registered.replace(Some(registered));
    }

    /// Whether the VM's slurmd takes connections. `leases` are the cloud's addresses for it, which are tried only if it
    /// has no node. Before Slurm has been read every guest counts as alive, since a wrong address must cost no job.
    pub async fn slurmd_answers(&self, vm: VmId, leases: impl IntoIterator<Item = IpAddr>, port: u16) -> bool {
        let addresses = match &*self.registered.borrow() {
            Some(registered) => registered.get(&vm).cloned().unwrap_or_else(|| leases.into_iter().collect()),
            None => return true,
        };
        let connect = |address| tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect((address, port)));
        join_all(addresses.into_iter().map(connect)).await.iter().any(|outcome| matches!(outcome, Ok(Ok(_))))
    }
}

#[cfg(test)]
mod tests {
    use oneburst_slurm::Shape;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_guest_is_probed_where_its_node_registered_and_not_at_its_lease() {
        let guest: IpAddr = [127, 0, 0, 2].into();
        let unused: IpAddr = [127, 0, 0, 3].into();
        let slurmd = TcpListener::bind((guest, 0)).await.unwrap();
        let port = slurmd.local_addr().unwrap().port();
        let shape = Shape {
            sockets: 1,
            cores_per_socket: 1,
            threads_per_core: 1,
            memory_mib: 1,
            gpus: Default::default(),
            tmp_disk_mib: 0,
        };
        let node = |vm: u32, address: IpAddr| {
            let tag = format!("oneburst/9/{vm}/worker");
            let node = oneburst_simulation::slurm::node(&format!("worker-{vm}"), tag, shape.clone(), 0);
            Node { address: address.to_string(), ..node }
        };

        let probe = GuestProbe::default();
        assert!(probe.slurmd_answers(VmId(1), [unused], port).await, "nothing is known yet");
        probe.take_nodes(&[node(1, guest), node(2, unused)]);
        assert!(probe.slurmd_answers(VmId(1), [unused], port).await);
        assert!(!probe.slurmd_answers(VmId(2), [guest], port).await, "another guest has its lease");
        assert!(probe.slurmd_answers(VmId(3), [guest], port).await, "a VM with no node has only its lease");
    }
}
