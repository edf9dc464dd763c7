//! What a controller says of the settings in its context.

use oneburst_model::encoding::decode;
use oneburst_model::persistent_state::DISKS_VARIABLE;
use oneburst_model::printable;
use oneburst_model::rollout::{ATTRIBUTE, CHANGE_VARIABLE, Rollout};
use oneburst_opennebula::VmRecord;

use crate::Error;

/// The controller's word on its context. One of the first release has none.
pub fn rollout_of(controller: &VmRecord) -> Option<Rollout> {
    decode(controller.attribute(ATTRIBUTE)?)
}

/// What the controller has made of the context that it has now.
pub enum Verdict {
    InForce,
    Awaited,
    Refused(String),
}

impl Verdict {
    pub fn is_in_force(&self) -> Result<bool, Error> {
        match self {
            Self::InForce => Ok(true),
            Self::Awaited => Ok(false),
            Self::Refused(why) => Err(Error::SettingsRefused(printable(why))),
        }
    }
}

pub fn verdict_of(controller: &VmRecord) -> Verdict {
    let change = controller.context_variable(CHANGE_VARIABLE).unwrap_or_default();
    match rollout_of(controller) {
        Some(rollout) if rollout.change == change => rollout.refusal.map_or(Verdict::InForce, Verdict::Refused),
        Some(_) => Verdict::Awaited,
        // With disks it reports READY on the settings that they hold, and judges the context's afterwards.
        None if controller.context_variable(DISKS_VARIABLE).is_some() => Verdict::Awaited,
        None => Verdict::InForce,
    }
}
