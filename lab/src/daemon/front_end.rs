//! Where a lab's OpenNebula listens, and how a service is started on it.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use serde_json::{Value, json};

/// On the loopback of the lab's own namespace, which neither the host nor a VM can reach.
pub const ONED: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 2633);
pub const ONEFLOW: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 2474);
/// A real OneGate, behind the lab's relay.
pub const ONEGATE: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 5030);

/// Where VMs and the workstation reach the oned of the lab's `nth` cloud, through a relay.
pub fn relay_address(nth: usize) -> SocketAddrV4 {
    SocketAddrV4::new(crate::net::GATE, ONED.port() + nth as u16)
}

pub fn endpoint(nth: usize) -> String {
    format!("http://{}/RPC2", relay_address(nth))
}

/// Clear of the other ports of a real oned.
pub fn oned_address(nth: usize) -> SocketAddrV4 {
    if nth == 0 { ONED } else { SocketAddrV4::new(Ipv4Addr::LOCALHOST, 12_000 + nth as u16) }
}

/// A service template's form, filled in as Sunstone would.
pub fn form(template: &Value, given: BTreeMap<String, String>) -> Value {
    let entries = |key: &str| template[key].as_object().into_iter().flatten();
    let default = |definition: &Value| definition.as_str()?.split('|').nth(4).map(str::to_owned);
    let inputs = entries("user_inputs").chain(entries("custom_attrs"));
    let defaults = inputs.map(|(name, definition)| (name.clone(), default(definition).unwrap_or_default()));
    json!({
        "user_inputs_values": defaults.chain(given).collect::<BTreeMap<_, _>>(),
        "networks_values": entries("networks").map(|(name, _)| json!({ name: { "id": "0" } })).collect::<Value>(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_form_takes_what_is_given_then_the_defaults_and_the_one_network() {
        let template = json!({
            "user_inputs": { "A": "O|text|a| |first", "B": "O|text|b| |second", "C": "O|password|c" },
            "networks": { "Service": "M|network|n| |id:" },
        });
        let expected = json!({
            "user_inputs_values": { "A": "first", "B": "given", "C": "" },
            "networks_values": [{ "Service": { "id": "0" } }],
        });
        assert_eq!(form(&template, [("B".to_owned(), "given".to_owned())].into()), expected);
    }
}
