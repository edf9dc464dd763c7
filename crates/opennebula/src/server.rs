//! OpenNebula's two servers, and what a message says of each.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Oned,
    OneFlow,
}

impl Server {
    /// The variable with the server's address, the file that stands in for that, the usual address and the systemd
    /// unit.
    fn facts(self) -> [&'static str; 4] {
        match self {
            Self::Oned => ["ONE_XMLRPC", "one_endpoint", "http://localhost:2633/RPC2", "opennebula"],
            Self::OneFlow => ["ONEFLOW_URL", "oneflow_endpoint", "http://localhost:2474", "opennebula-flow"],
        }
    }

    pub(crate) fn variable(self) -> &'static str {
        self.facts()[0]
    }

    pub(crate) fn endpoint_file(self) -> &'static str {
        self.facts()[1]
    }

    pub(crate) fn default_url(self) -> &'static str {
        self.facts()[2]
    }

    pub(crate) fn unit(self) -> &'static str {
        self.facts()[3]
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Oned { "oned" } else { "OneFlow" })
    }
}
