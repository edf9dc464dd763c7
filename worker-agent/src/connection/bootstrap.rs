//! Finds out where the controller is, which certificate authority it has, and this VM's credential.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::str::FromStr;
use std::time::Duration;

use oneburst_appliance::ContextSource;
use oneburst_appliance::guest::system;
use oneburst_model::{CONTROLLER_ROLE, VmId, channel, record};
use oneburst_onegate::{Client, Context};
use oneburst_protocol::ClusterRecord;

use crate::obstacle::Obstacle;

/// The cluster record as last read, so that an agent that restarts needs no OneGate.
const RECORD_FILE: &str = "cluster-record.json";
const CONTEXT_INTERVAL: Duration = Duration::from_secs(1);
const ONEGATE_INTERVAL: Duration = Duration::from_secs(3);
/// Added for each VM of the service, so that all of them together look about ten times a second at most.
const ONEGATE_INTERVAL_PER_VM: Duration = Duration::from_millis(100);

/// All that it takes to call the controller. It has no `Debug`, since it holds the token.
#[derive(Clone, PartialEq)]
pub struct Endpoint {
    pub addresses: Vec<Ipv4Addr>,
    pub port: u16,
    /// The certificate of the cluster's authority, as DER in unpadded base64url.
    pub authority: String,
    pub vm: VmId,
    pub token: String,
}

pub enum Bootstrap {
    /// The direct provider writes all of it into the VM's context, and rewrites that if the controller moves.
    Context(ContextSource),
    /// In a OneFlow service the controller publishes a record, and the VM's OneGate token is its credential.
    OneGate { gate: Client, token: String, service_size: Cell<u32> },
}

impl Bootstrap {
    pub fn of_this_vm(source: &ContextSource) -> oneburst_appliance::Result<Self> {
        if source.context()?.get(channel::ADDRESS).is_some() {
            return Ok(Self::Context(source.clone()));
        }
        Ok(Self::OneGate { gate: source.open()?.gate, token: source.onegate_token()?, service_size: 0.into() })
    }

    /// The endpoint that [`Self::look_up`] last found through OneGate, since this VM booted.
    pub fn remembered(&self) -> Option<Endpoint> {
        let Self::OneGate { gate, token, .. } = self else { return None };
        Some(from_record(system::load(system::in_run(RECORD_FILE))?, gate, token))
    }

    pub async fn look_up(&self) -> Result<Endpoint, Obstacle> {
        let (gate, token, service_size) = match self {
            Self::Context(source) => return from_context(&source.context()?),
            Self::OneGate { gate, token, service_size } => (gate, token, service_size),
        };
        let service = gate.service().await?;
        service_size.set(service.roles.iter().map(|role| role.members.len() as u32).sum());
        let role = service.roles.iter().find(|role| role.name.eq_ignore_ascii_case(CONTROLLER_ROLE));
        let controller = role.and_then(|role| role.members.last()).ok_or(Obstacle::NoController)?.id;
        if controller == gate.vm_id() {
            return Err(Obstacle::IsController);
        }
        // READY proves nothing: one-context may report it before the record is there.
        let published = gate.vm(controller).await?;
        let record = published.attribute(record::CLUSTER).ok_or(Obstacle::NotPublished(controller))?;
        let record = ClusterRecord::from_attribute(record)?;
        system::save(system::in_run(RECORD_FILE), &record)?;
        Ok(from_record(record, gate, token))
    }

    /// How often to look while the controller cannot be reached.
    pub fn interval(&self) -> Duration {
        match self {
            Self::Context(_) => CONTEXT_INTERVAL,
            Self::OneGate { service_size, .. } => ONEGATE_INTERVAL + ONEGATE_INTERVAL_PER_VM * service_size.get(),
        }
    }
}

fn from_record(record: ClusterRecord, gate: &Client, token: &str) -> Endpoint {
    let ClusterRecord { addresses, authority, .. } = record;
    Endpoint { addresses, port: channel::PORT, authority, vm: gate.vm_id(), token: token.to_owned() }
}

fn from_context(context: &Context) -> Result<Endpoint, Obstacle> {
    let has_other_port = context.get(channel::OTHER_PORT).is_some();
    Ok(Endpoint {
        addresses: vec![variable(context, channel::ADDRESS)?],
        port: if has_other_port { variable(context, channel::OTHER_PORT)? } else { channel::PORT },
        token: variable(context, channel::TOKEN)?,
        authority: variable(context, channel::AUTHORITY)?,
        vm: variable(context, channel::VM)?,
    })
}

pub fn variable<T: FromStr>(context: &Context, name: &'static str) -> Result<T, Obstacle> {
    context.get(name).and_then(|text| text.trim().parse().ok()).ok_or(Obstacle::MissingVariable(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_without_the_authority_gives_no_endpoint_and_names_what_is_missing() {
        let earlier = "CHANNEL_ADDRESS='10.0.0.2'\nCHANNEL_VM='7'\nCHANNEL_TOKEN='t'\n";
        let endpoint = |text: &str| from_context(&Context::parse(text).unwrap());
        assert!(matches!(endpoint(earlier), Err(Obstacle::MissingVariable(channel::AUTHORITY))));
        let whole = endpoint(&format!("{earlier}CHANNEL_AUTHORITY='a'")).unwrap();
        assert_eq!((whole.addresses, whole.port, whole.vm), (vec![Ipv4Addr::new(10, 0, 0, 2)], 6815, VmId(7)));
    }
}
