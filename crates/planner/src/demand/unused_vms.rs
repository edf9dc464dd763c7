//! Counts, for each waiting job, the times that VMs have come for it in vain.

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct UnusedVms {}
