//! The rules by which two controllers agree on a primary. They have no I/O and no clock, so that a model can try them
//! in every order of events.
//!
//! - A primary that loses its standby freezes its writes. They go on only once oned has an epoch without that standby.
//! - A standby may claim the next epoch only if the current one lists it, and its own disks are sound.
//! - While a standby may be listed, the primary holds a lease, which it renews only while the two are in step. When the
//!   lease ends a watchdog resets it, and a standby waits for longer than that before it claims.

use oneburst_model::VmId;
use oneburst_model::standby::Epoch;
use serde::{Deserialize, Serialize};

use super::drbd::{Link, Mirror};

/// What a controller must remember through a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Duty {
    Standby,
    /// It is the primary, and no other VM can claim an epoch. It may be filling a standby.
    Alone,
    /// It is or was the primary, and may have claimed the epoch `since`, which lists that standby.
    Paired {
        standby: VmId,
        since: u64,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub me: VmId,
    pub duty: Duty,
    pub mirror: Mirror,
    /// The standby that a primary has connected to.
    pub peer: Option<VmId>,
    /// The standby that the agent has made, unless it has been given up.
    pub wanted: Option<VmId>,
    /// Whether it has had no link for long enough that the other side's lease has ended.
    pub has_waited: bool,
    /// The latest that it has heard of. An old one does no harm, since a claim that follows it loses.
    pub epoch: Option<Epoch>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Wait,
    ReadEpoch,
    Claim(Epoch),
    ConnectToPrimary,
    ConnectToStandby(VmId),
    /// Makes sure that the primary cannot renew its lease again.
    Disconnect,
    /// Takes a lease, and then this duty.
    Pair(Duty),
    /// Takes the duty [`Duty::Alone`], lets any standby go, thaws the writes, and gives the lease up.
    GoOnAlone,
    /// Opens the disks for writing.
    Promote,
    /// Another VM has won, and this one's daemons still run.
    Reset,
}

impl Situation {
    pub fn may_renew_lease(&self) -> bool {
        matches!(self.duty, Duty::Paired { .. }) && self.mirror.is_primary && self.mirror.link == Link::InStep
    }

    pub fn next_step(&self) -> Step {
        match self.duty {
            Duty::Standby => self.as_standby(),
            Duty::Alone => self.alone(),
            Duty::Paired { standby, since } => self.paired(standby, since),
        }
    }

    fn as_standby(&self) -> Step {
        match (self.mirror.link, self.mirror.is_sound, self.epoch) {
            (Link::None, false, _) => Step::ConnectToPrimary,
            (Link::Connecting, true, _) => Step::Disconnect,
            (Link::None, true, _) if !self.has_waited => Step::Wait,
            (Link::None, true, Some(epoch)) if epoch.primary == self.me => Step::GoOnAlone,
            (Link::None, true, Some(epoch)) if epoch.standby == Some(self.me) => Step::Claim(epoch.next(self.me, None)),
            (Link::None, true, _) => Step::ReadEpoch,
            _ => Step::Wait,
        }
    }

    fn alone(&self) -> Step {
        let link = self.mirror.link;
        if !self.mirror.is_primary {
            return Step::Promote;
        }
        match (self.peer, self.epoch) {
            _ if link == Link::Frozen => Step::GoOnAlone,
            (None, _) if link != Link::None => Step::GoOnAlone,
            (None, _) => self.wanted.map_or(Step::Wait, Step::ConnectToStandby),
            (Some(_), _) if self.wanted != self.peer || link == Link::None => Step::GoOnAlone,
            (Some(_), _) if link != Link::InStep => Step::Wait,
            (Some(standby), Some(epoch)) if epoch.primary <= self.me && !epoch.is_closed_for(self.me) => {
                Step::Pair(Duty::Paired { standby, since: epoch.number + 1 })
            }
            (Some(_), _) => Step::ReadEpoch,
        }
    }

    fn paired(&self, standby: VmId, since: u64) -> Step {
        let Some(epoch) = self.epoch else { return Step::ReadEpoch };
        // Until that epoch has been won by someone, a claim to it that lists the standby may still be on its way.
        let is_decided = epoch.number >= since;
        if epoch.primary > self.me {
            if self.mirror.is_primary { Step::Reset } else { Step::Wait }
        } else if is_decided && epoch.standby.is_none() {
            Step::GoOnAlone
        } else if self.may_renew_lease() && self.wanted == Some(standby) {
            if is_decided { Step::Wait } else { Step::Claim(epoch.next(self.me, Some(standby))) }
        } else if !self.mirror.is_primary && !self.has_waited {
            // It has rebooted. A standby that takes over is back sooner, and the upgrade relies on that.
            Step::Wait
        } else if self.mirror.is_sound || epoch.standby.is_none() {
            Step::Claim(epoch.next(self.me, None))
        } else {
            Step::ReadEpoch
        }
    }
}
