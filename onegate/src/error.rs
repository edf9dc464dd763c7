//! The three ways a request fails, and which of OneGate's answers means which.

use oneburst_model::VmId;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// OneFlow answered, and does not list the VM that was asked about.
    #[error("VM {vm} is no longer part of the service")]
    Gone { vm: VmId },
    /// Nothing was learned. A request that changes something may or may not have been carried out.
    #[error("no usable answer from OneGate to {request}: {cause}")]
    Unknown { request: String, cause: String },
    /// The answer was no, and asking again at once will not change it.
    #[error("OneGate refuses {request}: {cause}")]
    Refused { request: String, cause: String },
}

impl Error {
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::Gone { .. })
    }

    pub fn is_unknown(&self) -> bool {
        matches!(self, Self::Unknown { .. })
    }

    pub fn is_refused(&self) -> bool {
        matches!(self, Self::Refused { .. })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    Write,
    Scale,
    Action,
}

/// What a request was for, which decides what its answer means.
pub(crate) struct Purpose {
    pub kind: Kind,
    pub caller: VmId,
    pub subject: Option<VmId>,
    /// Names the request in a message, as in "a read of VM 7".
    pub phrase: String,
}

impl Purpose {
    pub fn unknown(&self, cause: impl Into<String>) -> Error {
        Error::Unknown { request: self.phrase.clone(), cause: cause.into() }
    }

    pub fn refused(&self, cause: impl Into<String>) -> Error {
        Error::Refused { request: self.phrase.clone(), cause: cause.into() }
    }

    /// The meaning of any answer but the expected one.
    pub fn failure(&self, status: u16, body: &[u8]) -> Error {
        let said = excerpt(&String::from_utf8_lossy(body));
        let because = |likely: &str| format!("{likely} (HTTP {status} {said:?})");
        match (status, unlisted_vm(&said)) {
            (400, Some(vm)) if vm == self.caller => {
                self.unknown(because("OneFlow does not list this VM, as happens until the scale that made it returns"))
            }
            (400, Some(vm)) if Some(vm) == self.subject => Error::Gone { vm },
            (400, Some(_)) => self.unknown(because("the answer is about another VM")),
            // OneGate says this when it fails to read any one member for the extended view.
            (400, _) if said.ends_with(" is empty.") => self.unknown(because("it could not read the service")),
            (400, _) if said.contains("SERVICE_ID") || said.contains("does not belong to any") => {
                self.refused(because("this VM was not started as part of a OneFlow service"))
            }
            (400, _) if self.kind == Kind::Scale => self.refused(because(
                "the service is not RUNNING, the number is outside the role's min_vms and max_vms, \
                 or leases or quota ran out; the cloud's administrator can see which in oneflow.log",
            )),
            (401, _) => self.refused(because("the token is not this VM's, or OneGate cannot reach oned to check it")),
            (403, _) => self.refused(because("onegate-server.conf forbids it")),
            (404, _) => self.unknown(because("OneFlow or oned is probably down")),
            (500, _) if self.kind == Kind::Action => self.refused(because("the VM's state probably does not allow it")),
            (300..400, _) => self.refused(because("ONEGATE_ENDPOINT redirects, and the token is sent nowhere else")),
            (408 | 429 | 500.., _) => self.unknown(because("OneGate, or a proxy before it, is in trouble")),
            (400..500, _) => self.refused(because("it does not take the request")),
            // A successful answer may hold attributes, so it is not quoted.
            _ => self.unknown(format!("HTTP {status} with {} bytes is not how OneGate answers", body.len())),
        }
    }
}

/// The M of "Service N does not contain VM M."
fn unlisted_vm(text: &str) -> Option<VmId> {
    let (service, vm) = text.strip_prefix("Service ")?.strip_suffix('.')?.split_once(" does not contain VM ")?;
    service.parse::<u32>().ok().and(vm.parse().ok())
}

/// A server's words, made fit for a log and a terminal.
pub(crate) fn excerpt(text: &str) -> String {
    const LIMIT: usize = 200;
    let mut chars = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut excerpt: String = chars.by_ref().take(LIMIT).collect();
    excerpt.extend(chars.next().map(|_| '…'));
    excerpt
}
