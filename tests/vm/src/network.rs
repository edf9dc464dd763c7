//! The guests' network: a bridge in a namespace that has no other interface, and so no route out.

use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use nix::sched::{CloneFlags, unshare};
use oneburst_model::VmId;

use crate::program::{self, Owned};

/// The bridge's address, in a /24 that is set aside for documentation.
pub const GATE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const MOST_VMS: u8 = 60;

/// Moves the calling thread there, with every thread and process that it starts from now on.
pub fn enter() {
    unshare(CloneFlags::CLONE_NEWNET).expect("making a network namespace takes root");
    ip("link set lo up");
    // A bridge that has no address of its own changes it as ports come and go.
    ip("link add bridge0 address 02:01:00:00:00:01 up type bridge");
    ip(&format!("address add {GATE}/24 dev bridge0"));
}

/// Gives a VM that asks by DHCP the address that OpenNebula has for it, and is the site's DNS, which knows only `nas.example`.
pub fn serve_dhcp_and_dns() -> Owned {
    let mut dnsmasq = Command::new("dnsmasq");
    dnsmasq.args([
        "--no-daemon",
        "--conf-file=/dev/null",
        "--leasefile-ro",
        "--interface=bridge0",
        "--bind-interfaces",
    ]);
    dnsmasq.args(["--no-resolv", "--no-hosts", "--local=/#/", "--host-record=nas.example,192.0.2.99"]);
    dnsmasq.args(["--dhcp-range=192.0.2.0,static", "--dhcp-option=option:router"]);
    dnsmasq.args((2..=MOST_VMS + 1).map(|host| format!("--dhcp-host=02:00:c0:00:02:{host:02x},192.0.2.{host}")));
    Owned::spawn(dnsmasq.stderr(Stdio::null()))
}

/// Makes a VM's port on the bridge, and returns its name.
pub fn add_port(vm: VmId, address: Ipv4Addr, mac: &str) -> String {
    let tap = format!("tap{vm}");
    ip(&format!("tuntap add {tap} mode tap"));
    ip(&format!("link set {tap} master bridge0 up"));
    // ARP asks once a second, which would blur the moment at which a guest begins to answer.
    ip(&format!("neighbour replace {address} lladdr {mac} dev bridge0"));
    tap
}

/// Takes a VM's port off the bridge, or puts it back. The guest still sees a link.
pub fn set_connected(vm: VmId, is_connected: bool) {
    ip(&format!("link set tap{vm} {}", if is_connected { "master bridge0" } else { "nomaster" }));
}

pub fn remove_port(tap: &str) {
    ip(&format!("link delete {tap}"));
}

fn ip(arguments: &str) {
    program::run(Command::new("ip").args(arguments.split(' ')));
}
