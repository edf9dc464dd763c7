//! Follows the cluster from one primary to the next, where the controller has a standby.
//!
//! This VM goes on knowing the controller by the address that it began with, so a takeover restarts no slurmd and
//! remounts nothing.

use std::net::Ipv4Addr;

use oneburst_appliance::firewall::Redirect;
use oneburst_appliance::guest::system;
use oneburst_model::standby::Controllers;
use serde::{Deserialize, Serialize};

use crate::obstacle::Obstacle;

/// It lasts for one boot, as the mounts and the jobs do.
const FILE: &str = "succession.json";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Succession {
    pub redirect: Redirect,
    standby: Option<Ipv4Addr>,
}

impl Succession {
    /// `None` until this VM has heard from a controller that can have a standby.
    pub fn load() -> Option<Self> {
        system::load(system::in_run(FILE))
    }

    pub fn save(&self) {
        if let Err(error) = system::save(system::in_run(FILE), self) {
            tracing::warn!("{error}");
        }
    }

    /// Where the primary is, or may be next.
    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        [self.redirect.actual].into_iter().chain(self.standby)
    }

    /// The primary's address, if it has a standby.
    pub fn replaceable_primary(self) -> Option<Ipv4Addr> {
        self.standby.map(|_| self.redirect.actual)
    }

    /// What holds after an assignment from the controller at `actual`, which has `told` of itself.
    pub fn after(earlier: Option<Self>, told: Option<Controllers>, actual: Ipv4Addr) -> Result<Option<Self>, Obstacle> {
        let standby = told.and_then(|told| told.standby);
        let Some(Self { redirect: old, .. }) = earlier else {
            let redirect =
                |told: Controllers| Redirect { known: actual, primary: told.primary, actual, former: actual };
            return Ok(told.map(|told| Self { redirect: redirect(told), standby }));
        };
        // One that says nothing was made by the workstation, after the cluster had dropped its standby.
        let primary = match told {
            Some(told) => told.primary,
            None if actual == old.actual => old.primary,
            None => oneburst_model::VmId(old.primary.0 + 1),
        };
        if primary < old.primary {
            return Err(Obstacle::Refused(format!("VM {} has taken over from it", old.primary)));
        }
        let former = if actual == old.actual { old.former } else { old.actual };
        Ok(Some(Self { redirect: Redirect { known: old.known, primary, actual, former }, standby }))
    }
}

#[cfg(test)]
mod tests {
    use oneburst_model::VmId;

    use super::*;

    #[test]
    fn the_first_address_stays_through_every_takeover_and_a_former_primary_is_refused() {
        let [first, second] = [2, 3].map(|host| Ipv4Addr::new(10, 0, 0, host));
        let told = |vm, standby| Some(Controllers { primary: VmId(vm), standby });
        assert_eq!(Succession::after(None, None, first).unwrap(), None);
        let began = Succession::after(None, told(1, Some(second)), first).unwrap();
        assert_eq!(began.unwrap().addresses().collect::<Vec<_>>(), [first, second]);

        let moved = Succession::after(began, told(4, None), second).unwrap();
        assert_eq!(moved.unwrap().redirect, Redirect { known: first, primary: VmId(4), actual: second, former: first });
        assert!(Succession::after(moved, told(1, Some(second)), first).is_err());
        for told in [told(5, None), None] {
            let back = Succession::after(moved, told, first).unwrap().unwrap();
            assert_eq!(back.redirect, Redirect { known: first, primary: VmId(5), actual: first, former: second });
        }
    }
}
