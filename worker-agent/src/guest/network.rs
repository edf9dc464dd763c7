//! `oneburst-worker network`: turns the context's NICs into files for systemd-networkd, with one-context's meaning for
//! each variable.
//!
//! cloud-init would make an address up from the MAC of a NIC that is to use DHCP, and adds no route to OneGate.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::str::FromStr;

use oneburst_appliance::files::{self, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::host;
use oneburst_onegate::Context;

pub const FOLDER: &str = "/run/systemd/network";
const DEFAULT_MASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);

pub fn configure(context: &Context, folder: &Path) -> anyhow::Result<()> {
    files::make_dir(folder, PUBLIC_DIR)?;
    let (units, complaints) = units(context);
    // One bad value must not leave a VM with no network, and so with no way to mend it.
    complaints.iter().for_each(|complaint| tracing::warn!("{complaint}, and is left out"));
    for (nic, text) in units {
        files::write(folder.join(format!("10-oneburst-{}.network", nic.to_lowercase())), text, PUBLIC)?;
    }
    Ok(())
}

/// The text of each NIC's unit by the NIC's name, and what was wrong with the values that are not in them.
fn units(context: &Context) -> (Vec<(String, String)>, Vec<String>) {
    let (mut units, mut complaints) = (Vec::new(), Vec::new());
    let mut gate = host::link_local_gate(context);
    for (name, mac) in host::nics(context) {
        let mut nic = Nic { context, prefix: &format!("{name}_"), complaints: &mut complaints };
        if let Some(text) = nic.unit(mac, &mut gate) {
            units.push((name, text));
        }
    }
    (units, complaints)
}

/// Every value is parsed before it is written, so none can add a line to the unit.
struct Nic<'a> {
    context: &'a Context,
    /// What the names of its variables begin with, such as `ETH0_`.
    prefix: &'a str,
    complaints: &'a mut Vec<String>,
}

impl<'a> Nic<'a> {
    fn text(&self, key: &str) -> &'a str {
        self.context.get(&format!("{}{key}", self.prefix)).unwrap_or_default().trim()
    }

    fn complain(&mut self, key: &str, word: &str) {
        self.complaints.push(format!("{}{key} has {word:?}, which is no such value", self.prefix));
    }

    fn list<T: FromStr>(&mut self, key: &str) -> Vec<T> {
        let words = self.text(key).split([' ', ',', '\t', '\r', '\n']).filter(|word| !word.is_empty());
        words.filter_map(|word| word.parse().inspect_err(|_| self.complain(key, word)).ok()).collect()
    }

    /// The values that the context has for the whole VM under the same key, and then the NIC's own.
    fn list_after_the_vms<T: FromStr>(&mut self, key: &str) -> Vec<T> {
        let of_the_vm = Nic { context: self.context, prefix: "", complaints: self.complaints }.list(key);
        of_the_vm.into_iter().chain(self.list(key)).collect()
    }

    fn one<T: FromStr>(&mut self, key: &str) -> Option<T> {
        self.list(key).into_iter().next()
    }

    /// `None` for a NIC that the context leaves alone. The first with IPv4 takes the route to the `gate`.
    fn unit(&mut self, mac: [u8; 6], gate: &mut Option<Ipv4Addr>) -> Option<String> {
        let (method, method6) = (self.text("METHOD").to_lowercase(), self.text("IP6_METHOD").to_lowercase());
        for (key, given, known) in
            [("METHOD", &method, "static dhcp skip"), ("IP6_METHOD", &method6, "static dhcp auto disable skip")]
        {
            if !given.is_empty() && !known.split(' ').any(|name| name == given) {
                self.complain(key, given);
            }
        }
        let is_static = |method: &str| ["", "static"].contains(&method);
        let has_none = self.text("IP").is_empty() && self.text("IP6").is_empty() && method6.is_empty();
        // A network with only MAC addresses gives its NICs no method. one-context leaves those down; a cluster needs
        // them.
        let by_dhcp = method == "dhcp" || (method.is_empty() && has_none);
        let by_dhcp6 = method6 == "dhcp" || (method6.is_empty() && method == "dhcp" && self.text("IP6").is_empty());
        let by_advertisement = by_dhcp6 || method6 == "auto";
        let mut ipv4 = if is_static(&method) { self.ipv4_addresses("") } else { Vec::new() };
        let mut ipv6 = if is_static(&method6) { self.ipv6_addresses("") } else { Vec::new() };
        let (has_static4, has_static6) = (!ipv4.is_empty(), !ipv6.is_empty());
        if !(has_static4 || by_dhcp || has_static6 || by_advertisement) {
            return None;
        }
        for alias in self.aliases() {
            ipv4.extend(self.ipv4_addresses(&alias));
            ipv6.extend(self.ipv6_addresses(&alias));
        }

        let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
        let mut unit = format!("# Written by oneburst from the context, at every boot.\n[Match]\nMACAddress={mac}\n");
        // Not a bridge or a VLAN that the site has made on top of it, which has the same MAC.
        unit += "Kind=!*\n\n[Link]\n";
        line(&mut unit, "MTUBytes", self.one::<u16>("MTU"));
        unit += "\n[Network]\n";
        line(
            &mut unit,
            "DHCP",
            [by_dhcp.then_some("ipv4"), by_dhcp6.then_some("ipv6")].into_iter().flatten().reduce(|_, _| "yes"),
        );
        line(&mut unit, "IPv6AcceptRA", [if by_advertisement { "yes" } else { "no" }]);
        line(&mut unit, "LinkLocalAddressing", (method6 == "disable").then_some("no"));
        line(&mut unit, "Address", ipv4.iter().chain(&ipv6));
        line(&mut unit, "DNS", self.list_after_the_vms::<IpAddr>("DNS"));
        line(&mut unit, "Domains", self.list_after_the_vms::<Domain>("SEARCH_DOMAIN").iter().map(|domain| &domain.0));

        let metric = self.one::<u32>("METRIC");
        if by_dhcp {
            // A DHCP server that knows OpenNebula's leases goes by the MAC.
            unit += "\n[DHCPv4]\nClientIdentifier=mac\nUseHostname=no\nUseDomains=yes\nUseMTU=yes\n";
            line(&mut unit, "RouteMetric", metric);
        }
        if let Some(gateway) = self.one::<Ipv4Addr>("GATEWAY").filter(|_| has_static4) {
            route(&mut unit, "0.0.0.0/0", gateway.into(), metric);
        }
        let gateway6 = self.one::<Ipv6Addr>("IP6_GATEWAY").or_else(|| self.one("GATEWAY6"));
        if let Some(gateway) = gateway6.filter(|_| has_static6) {
            route(&mut unit, "::/0", gateway.into(), self.one("IP6_METRIC").or(metric));
        }
        for typed in self.text("ROUTES").split(',').map(str::trim).filter(|typed| !typed.is_empty()) {
            match static_route(typed) {
                Some((destination, gateway)) => route(&mut unit, &destination, gateway, None),
                None => self.complain("ROUTES", typed),
            }
        }
        if let Some(gate) = gate.take_if(|_| has_static4 || by_dhcp) {
            // The transparent proxy answers ARP for this address on the VM's own link, and no router forwards it.
            unit += &format!("\n[Route]\nDestination={gate}/32\nScope=link\n");
        }
        Some(unit)
    }

    /// `prefix` is empty for the NIC's own, or such as `ALIAS0_`.
    fn ipv4_addresses(&mut self, prefix: &str) -> Vec<String> {
        let mask = self.one(&format!("{prefix}MASK")).unwrap_or(DEFAULT_MASK).to_bits().leading_ones();
        Vec::from_iter(self.one::<Ipv4Addr>(&format!("{prefix}IP")).map(|address| format!("{address}/{mask}")))
    }

    fn ipv6_addresses(&mut self, prefix: &str) -> Vec<String> {
        let length = self.one::<u8>(&format!("{prefix}IP6_PREFIX_LENGTH")).unwrap_or(64);
        let addresses = [("IP6", length), ("IP6_ULA", 64)].into_iter();
        addresses
            .filter_map(|(key, length)| Some(format!("{}/{length}", self.one::<Ipv6Addr>(&format!("{prefix}{key}"))?)))
            .collect()
    }

    /// The prefix of each alias that the guest itself is to have.
    fn aliases(&self) -> Vec<String> {
        let alias = |(key, _): (&str, &str)| {
            let number = key.strip_prefix(self.prefix)?.strip_prefix("ALIAS")?.strip_suffix("_MAC")?;
            Some(format!("ALIAS{}_", number.parse::<u32>().ok()?))
        };
        let is_set = |key: String| ["yes", "true", "1"].contains(&self.text(&key).to_lowercase().as_str());
        let is_ours = |prefix: &String| !is_set(format!("{prefix}EXTERNAL")) && !is_set(format!("{prefix}DETACH"));
        self.context.iter().filter_map(alias).filter(is_ours).collect()
    }
}

fn line(unit: &mut String, key: &str, values: impl IntoIterator<Item = impl std::fmt::Display>) {
    for value in values {
        writeln!(unit, "{key}={value}").expect("a string takes any text");
    }
}

fn route(unit: &mut String, destination: &str, gateway: IpAddr, metric: Option<u32>) {
    *unit += &format!("\n[Route]\nDestination={destination}\nGateway={gateway}\nGatewayOnLink=yes\n");
    line(unit, "Metric", metric);
}

/// From `10.1.0.0/16 via 10.0.0.1`.
fn static_route(typed: &str) -> Option<(String, IpAddr)> {
    let [destination, "via", gateway] = typed.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (network, length) = destination.split_once('/').map_or((destination, None), |(a, b)| (a, Some(b)));
    let length = length.map(str::parse::<u8>).transpose().ok()?.map(|length| format!("/{length}"));
    Some((format!("{}{}", network.parse::<IpAddr>().ok()?, length.unwrap_or_default()), gateway.parse().ok()?))
}

struct Domain(String);

impl FromStr for Domain {
    type Err = ();

    fn from_str(typed: &str) -> Result<Self, ()> {
        typed.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)).then(|| Self(typed.to_owned())).ok_or(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "ETH0_MAC=02:00:0A:00:00:07\n";

    fn written(context: &str) -> Vec<String> {
        let (units, complaints) = units(&Context::parse(context).unwrap());
        assert_eq!(complaints, [""; 0]);
        units.into_iter().map(|(_, text)| text).collect()
    }

    #[test]
    fn a_static_nic_gets_all_that_its_network_has() {
        let context = "ETH0_IP=10.0.0.7\nETH0_MASK=255.255.252.0\nETH0_GATEWAY=10.0.0.1\nETH0_METRIC=5\nETH0_MTU=9000\n\
                       ETH0_DNS='10.0.0.2 10.0.0.3'\nETH0_SEARCH_DOMAIN=example.org\nETH0_IP6=2001:db8::7\n\
                       ETH0_ROUTES='10.1.0.0/16 via 10.0.0.9, '\nETH0_ALIAS0_MAC=x\nETH0_ALIAS0_IP=10.0.0.8\n\
                       ETH0_ALIAS1_MAC=x\nETH0_ALIAS1_IP=192.0.2.8\nETH0_ALIAS1_EXTERNAL=YES\n";
        let expected = "# Written by oneburst from the context, at every boot.\n\
                        [Match]\nMACAddress=02:00:0a:00:00:07\nKind=!*\n\n[Link]\nMTUBytes=9000\n\n\
                        [Network]\nIPv6AcceptRA=no\nAddress=10.0.0.7/22\nAddress=10.0.0.8/24\nAddress=2001:db8::7/64\n\
                        DNS=10.0.0.2\nDNS=10.0.0.3\nDomains=example.org\n\n\
                        [Route]\nDestination=0.0.0.0/0\nGateway=10.0.0.1\nGatewayOnLink=yes\nMetric=5\n\n\
                        [Route]\nDestination=10.1.0.0/16\nGateway=10.0.0.9\nGatewayOnLink=yes\n";
        assert_eq!(written(&format!("{FIRST}{context}")), [expected]);
    }

    #[test]
    fn the_vms_own_name_servers_and_domains_come_before_a_nics() {
        let context = "ETH0_IP=10.0.0.7\nETH0_DNS=10.0.0.2\nDNS=10.9.9.9\nSEARCH_DOMAIN=example.org";
        assert!(
            written(&format!("{FIRST}{context}"))[0].ends_with("DNS=10.9.9.9\nDNS=10.0.0.2\nDomains=example.org\n")
        );
    }

    #[test]
    fn dhcp_is_used_where_it_is_asked_for_or_there_is_no_address_and_none_is_made_up() {
        for context in
            ["ETH0_METHOD=' DHCP'\nETH0_IP=10.0.0.7\nETH0_GATEWAY=10.0.0.1\nETH0_IP6_METHOD=skip", "ETH0_IP=''"]
        {
            let unit = written(&format!("{FIRST}{context}")).remove(0);
            assert!(unit.contains("DHCP=ipv4\n") && !unit.contains("10.0.0."), "{unit}");
        }
        assert_eq!(written(&format!("{FIRST}ETH0_METHOD=skip\nETH0_IP=10.0.0.7")), [""; 0]);
    }

    #[test]
    fn a_link_local_onegate_gets_one_route_on_the_first_nic_that_has_ipv4() {
        let nics = format!("{FIRST}ETH0_METHOD=skip\nETH2_MAC=02:00:00:00:00:02\nETH10_MAC=02:00:00:00:00:10\n");
        let routes = |endpoint: &str| {
            let units = written(&format!("{nics}ONEGATE_ENDPOINT={endpoint}"));
            units.iter().map(|unit| unit.ends_with("Destination=169.254.16.9/32\nScope=link\n")).collect::<Vec<_>>()
        };
        assert_eq!(routes("http://169.254.16.9:5030"), [true, false]);
        assert_eq!(routes("http://10.0.0.1:5030"), [false, false]);
    }

    #[test]
    fn no_value_adds_a_setting_and_a_bad_one_is_named_and_spares_the_rest() {
        let keys =
            ["METHOD", "IP6_METHOD", "MASK", "GATEWAY", "MTU", "DNS", "SEARCH_DOMAIN", "ROUTES", "METRIC", "IP6"];
        let mut random = fastrand::Rng::with_seed(1);
        for key in keys.repeat(30) {
            let noise: String = (0..random.usize(..12))
                .filter_map(|_| random.choice(b"1.:/ ,\nvia[").map(|byte| char::from(*byte)))
                .collect();
            let context = format!("{FIRST}ETH0_IP=10.0.0.7\nETH0_{key}='{noise}\nBridge=x'");
            let (units, complaints) = units(&Context::parse(&context).unwrap());
            assert!(complaints.iter().any(|complaint| complaint.starts_with(&format!("ETH0_{key} has"))), "{context}");
            assert!(units.iter().all(|(_, unit)| !unit.contains("Bridge") && unit.contains("=10.0.0.7/")), "{units:?}");
        }
    }
}
