//! An empty lab's OpenNebula front-end, on which a cluster is deployed as on a real cloud.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result};
use oneburst_onegate::ServiceId;
use oneburst_onegate::emulator::{Account, Emulator, FrontEnd, Inventory};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::files;
use crate::protocol::Instantiation;
use crate::site::Lab;

/// On the loopback of the lab's own namespace, which neither the host nor a VM can reach.
pub const ONED: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 2633);
pub const ONEFLOW: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 2474);

fn administrator() -> Account {
    Account::new(0, "oneadmin", "lab")
}

pub fn start(lab: &Lab, emulator: &Emulator) -> Result<FrontEnd> {
    let account = administrator();
    files::write(lab.credentials(), 0o600, format!("{}:{}\n", account.name, account.password))?;
    let front_end = FrontEnd::new(emulator.clone(), Inventory::new(account));
    for (address, router) in [(ONED, front_end.rpc_router()), (ONEFLOW, front_end.flow_router())] {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        tokio::spawn(axum::serve(TcpListener::from_std(listener)?, router).into_future());
    }
    Ok(front_end)
}

/// Stores the templates and starts a service, with its form filled in as Sunstone would.
pub fn instantiate(front_end: &FrontEnd, request: Instantiation) -> Result<ServiceId> {
    let owner = administrator();
    for (index, text) in request.vm_templates.iter().enumerate() {
        front_end.create_vm_template(&owner, text).with_context(|| format!("oned refuses VM template {index}"))?;
    }
    let form = form(&request.service_template, request.inputs);
    let template = front_end.create_service_template(&owner, request.service_template);
    let started = template.and_then(|template| front_end.instantiate(&owner, template, form));
    started.context("OneFlow refuses the service template")
}

fn form(template: &Value, given: BTreeMap<String, String>) -> Value {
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
