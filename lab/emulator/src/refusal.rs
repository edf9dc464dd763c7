//! Why the emulated cloud says no.

use oneburst_model::{ServiceId, VmId};
use oneburst_onegate::ServiceState;

use crate::{Fault, VmAction};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("there is no VM {0}")]
    NoVm(VmId),
    #[error("there is no service {0}")]
    NoService(ServiceId),
    #[error("there is no role {0}")]
    NoRole(String),
    #[error("OneFlow is down")]
    FlowDown,
    #[error("role {role} {problem}")]
    InvalidTemplate { role: String, problem: &'static str },
    #[error("the service cannot be scaled in state {0}")]
    CannotScale(ServiceState),
    #[error("the service cannot be recovered in state {0}")]
    CannotRecover(ServiceState),
    #[error("the service cannot be undeployed in state {0}")]
    CannotUndeploy(ServiceState),
    #[error("{0}")]
    Defective(String),
    #[error("the role's min_vms is {0}")]
    BelowMin(u32),
    #[error("the role's max_vms is {0}")]
    AboveMax(u32),
    #[error("the role's cardinality is already {0}")]
    SameCardinality(u32),
    #[error("the network has no free lease")]
    NoLease,
    #[error("cannot {action} VM {vm} in state {state}")]
    WrongState { vm: VmId, action: VmAction, state: &'static str },
    #[error("the attributes cannot be parsed, or one of them is for administrators only")]
    BadAttributes,
    #[error("the fault {fault} takes no {what}")]
    BadScope { fault: Fault, what: &'static str },
}
