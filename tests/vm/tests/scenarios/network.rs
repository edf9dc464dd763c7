//! The networks of real clouds, under systemd-networkd and systemd-resolved.

use oneburst_vm_tests::Cluster;

pub fn the_controller_has_its_address_from_dhcp(cluster: &mut Cluster) {
    let address = cluster.controller.address().to_string();
    let leased = cluster.controller.run("ip -4 -o address show dev eth0 dynamic");
    assert!(leased.contains(&format!("inet {address}/24")), "{leased}");
    assert_eq!(cluster.cloud.controller().attributes["ONEBURST_ADDRESSES"], address);
}

pub fn nodes_resolve_beside_the_sites_dns(cluster: &mut Cluster) {
    let nodes = cluster.workers.iter().map(|worker| (worker.node.as_str(), worker.login.address().to_string()));
    for (name, address) in nodes.chain([("nas.example", "192.0.2.99".to_owned())]) {
        for (vm, login) in cluster.logins() {
            let found = login.run(&format!("getent hosts {name} {address} | xargs"));
            assert_eq!(found, format!("{address} {name} {address} {name}"), "on {vm}");
        }
    }
}

/// Only a copy of the context has that address, and the kernel is only asked for the route: nothing is sent there.
pub fn a_link_local_onegate_gets_an_on_link_route(cluster: &mut Cluster) {
    let login = &cluster.workers[0].login;
    let route = "ip route show 169.254.16.9 | xargs";
    assert_eq!(login.run(route), "");
    login.run(
        "install -d -m 700 /root/proxied
         sed 's|^ONEGATE_ENDPOINT=.*|ONEGATE_ENDPOINT=http://169.254.16.9:5030|' /run/oneburst/context/context.sh \
             >/root/proxied/context.sh
         oneburst-worker network --context-dir /root/proxied && networkctl reload",
    );
    login.until(route, |route| route == "169.254.16.9 dev eth0 proto static scope link");
    login.run("rm -r /root/proxied; oneburst-worker network && networkctl reload");
    login.until(route, str::is_empty);
}
